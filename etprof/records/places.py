"""How a recipe names parts of a model: by module, by layer id, or by a pattern of modules.

A module's name covers its submodules, and "" is the whole model. In a pattern, `*` stands for any
text between two dots, and `[0-3,11]` for those numbers. A pattern may leave out the start of a
name, so `layers.*.mlp` covers `model.layers.7.mlp.down_proj`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache

_NUMBERS = re.compile(r"\[\d+(-\d+)?(,\d+(-\d+)?)*\]")
# How closely one part of a pattern, between two dots, names the same part of a module's name.
_NO_MATCH, _ANY_NAME, _SOME_NAMES, _SAME_NAME = range(4)


def is_layer_id(name: str) -> bool:
    return bool(re.search(r":\w+#\d+$", name))


def is_pattern(place: str) -> bool:
    return "*" in place or bool(_NUMBERS.search(place))


def inside(module: str, ancestor: str) -> bool:
    """Whether `module` is `ancestor` or lies under it. `layer10` is not inside `layer1`."""
    return not ancestor or module == ancestor or module.startswith(ancestor + ".")


def covers(places: Iterable[str], module: str, layer: str = "") -> bool:
    """Whether one of the places names this layer, or a module that contains it."""
    return most_specific(places, module, layer) is not None


def most_specific(places: Iterable[str], module: str, layer: str = "") -> str | None:
    """Of the places that cover a layer, return the one that names it most closely.

    A layer id comes first, then the place that names the innermost module. Between places that
    name the same module, the one with fewer wildcards wins.
    """
    matches = []
    for place in places:
        if layer and place == layer:
            return place
        if closeness := _closeness(place, module):
            matches.append((closeness, place))
    return max(matches)[1] if matches else None


@lru_cache(maxsize=1 << 16)
def _closeness(place: str, module: str) -> tuple[int, int] | None:
    """The depth of the module that `place` names and a score for its parts, if it names one."""
    parts = place.split(".") if place else []
    if inside(module, place):
        return len(parts), _SAME_NAME * len(parts)
    if not is_pattern(place):
        return None
    names = module.split(".") if module else []
    starts = range(len(names) - len(parts) + 1)
    # Any nested Sequential has a "0", so a pattern that begins with a number gives the whole name.
    if parts[0].isdecimal() or _NUMBERS.fullmatch(parts[0]):
        starts = starts[:1]
    for start in starts:
        scores = list(map(_score, parts, names[start:]))
        if _NO_MATCH not in scores:
            return start + len(parts), sum(scores)
    return None


def _score(part: str, name: str) -> int:
    if part == name:
        return _SAME_NAME
    if part == "*":
        return _ANY_NAME
    if _NUMBERS.fullmatch(part):
        is_match = name.isdecimal() and _lists_number(part, int(name))
    else:
        is_match = bool(re.fullmatch(".*".join(map(re.escape, part.split("*"))), name))
    return _SOME_NAMES if is_match else _NO_MATCH


def _lists_number(part: str, number: int) -> bool:
    for span in part.strip("[]").split(","):
        first, _, last = span.partition("-")
        if int(first) <= number <= int(last or first):
            return True
    return False


def count_places(places: Iterable[str]) -> str:
    """Count places for a title, as in "2 modules and 1 layer"."""
    places = list(places)
    if "" in places:
        return "all"
    layers, patterns = sum(map(is_layer_id, places)), sum(map(is_pattern, places))
    counts = {"module": len(places) - layers - patterns, "layer": layers, "pattern": patterns}
    return " and ".join(f"{n} {noun}{'' if n == 1 else 's'}" for noun, n in counts.items() if n)


def shorten(formats: Mapping[str, str], base: str) -> dict[str, str]:
    """Write a format for each module or layer id as a few keys for `Recipe(base, formats=...)`.

    `formats` must also list those that take `base`, so that no pattern covers them by mistake.
    Modules that differ only by their block's number become one pattern for each format.
    """
    short: dict[str, str] = {}
    kinds: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for place, name in formats.items():
        numbered = re.fullmatch(r"(|.*?\.)(\d+)(\..*|)", place)
        if numbered and not is_layer_id(place):
            kinds[numbered[1], numbered[3]][int(numbered[2])] = name
        elif name != base:
            short[place] = name
    for (before, after), by_block in kinds.items():
        for name, count in Counter(by_block.values()).items():
            if name == base:
                continue
            blocks = _write_numbers([block for block in by_block if by_block[block] == name])
            # A bare "layers.*" could also cover modules that `formats` does not list.
            if count == len(by_block) > 1 and before and after:
                blocks = "*"
            short[f"{before}{blocks}{after}"] = name

    # A key may cover more than it was written for, such as a submodule with a format of its own.
    for place in sorted(formats, key=len):
        module = place.rpartition(":")[0] if is_layer_id(place) else place
        key = most_specific(short, module, place)
        if (base if key is None else short[key]) != formats[place]:
            short[place] = formats[place]
    return short


def _write_numbers(numbers: list[int]) -> str:
    """Write 0, 1, 2 and 5 as "[0-2,5]", and a single number as it is."""
    if len(numbers) == 1:
        return str(numbers[0])
    spans: list[list[int]] = []
    for number in sorted(numbers):
        if spans and spans[-1][-1] == number - 1:
            spans[-1].append(number)
        else:
            spans.append([number])
    written = [f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans]
    return f"[{','.join(written)}]"
