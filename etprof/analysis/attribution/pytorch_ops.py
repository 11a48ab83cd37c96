"""Pairs the operators that the PyTorch profiler saw with the calls of the exported graph."""

import difflib
from collections import defaultdict
from collections.abc import Mapping, Sequence

from etprof.analysis import operators
from etprof.records.graph import Call

# The profiler and the export name a few operators differently.
_SPELLINGS = {
    "convolution": "conv", "conv1d": "conv", "conv2d": "conv", "conv3d": "conv", "iand": "and",
    "ior": "or", "bitwise_and": "and", "bitwise_or": "or", "lift_fresh_copy": "lift_fresh",
    "clip": "clamp", "true_divide": "div", "concat": "cat",
    # etprof's build of a language model uses these in place of the operators that PyTorch runs.
    "addmm": "linear", "custom_sdpa": "scaled_dot_product_attention",
}  # fmt: skip


def match(
    seen: Sequence[tuple[str, str]], calls: Sequence[Call], aliases: Mapping[str, str]
) -> list[str]:
    """Return the call id of each (module, operator) in `seen`, or "" where none matches.

    The profiler and the graph both list a module's operators in the order of its `forward`, but
    each has some that the other lacks. `aliases` maps all the names of a shared module to one name,
    because a hook cannot tell which name it was called by.
    """
    expected: dict[str, list[Call]] = defaultdict(list)
    for call in calls:
        expected[aliases.get(call.module, call.module)].append(call)
    observed: dict[str, dict[int, str]] = defaultdict(dict)
    for index, (module, name) in enumerate(seen):
        observed[module][index] = _canonical_name(operators.short_name(name))

    ids = [""] * len(seen)
    for module, ops in observed.items():
        indices, candidates = list(ops), expected[module]
        for left, right in _pairs(
            list(ops.values()), [_canonical_name(call.op) for call in candidates]
        ):
            ids[indices[left]] = candidates[right].id
    return ids


def _canonical_name(op: str) -> str:
    return _SPELLINGS.get(op, op)


def _pairs(left: list[str], right: list[str]) -> list[tuple[int, int]]:
    """Pair operators in order where both lists have equally many, and the rest as a diff would."""
    ours, theirs = _positions(left), _positions(right)
    shared = ours.keys() & theirs.keys()
    uneven = {op for op in shared if len(ours[op]) != len(theirs[op])}
    pairs = [pair for op in shared - uneven for pair in zip(ours[op], theirs[op])]
    if uneven:
        # Keep only the pairs that a diff finds from both ends. Any other would be a guess.
        from_end = _common(left[::-1], right[::-1])
        backward = {(len(left) - 1 - a, len(right) - 1 - b) for a, b in from_end}
        pairs += [(a, b) for a, b in _common(left, right) & backward if left[a] in uneven]
    return pairs


def _positions(ops: list[str]) -> dict[str, list[int]]:
    places = defaultdict(list)
    for index, op in enumerate(ops):
        places[op].append(index)
    return places


def _common(left: list[str], right: list[str]) -> set[tuple[int, int]]:
    blocks = difflib.SequenceMatcher(None, left, right, autojunk=False).get_matching_blocks()
    return {(a + step, b + step) for a, b, size in blocks for step in range(size)}
