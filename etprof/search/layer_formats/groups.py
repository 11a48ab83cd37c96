"""Gathers layers into groups that take one format together, and writes a choice as a recipe."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from etprof.analysis.attribution.calls import lineage
from etprof.records.number_format import FORMATS
from etprof.records.places import is_layer_id, shorten
from etprof.records.recipe import FLOAT32, Recipe
from etprof.search.chooser import Assignment


@dataclass(frozen=True)
class Layer:
    place: str  # its name in a recipe: a module, or a layer's id
    op: str
    weight: str  # the name of its weight, or "" if it has none
    float_bytes: float
    sizes: Mapping[str, float]  # the bytes of its weight in each format that it can take
    # For an operator that is fused into a layer, such as a ReLU, `place` is that layer's name in a
    # recipe, and this is the operator's own.
    own_place: str = ""

    @property
    def is_embedding(self) -> bool:
        return self.op == "embedding"


Groups = dict[str, list[Layer]]  # each group is named after the place of its first layer


def by_weighted_layer(layers: Iterable[Layer]) -> Groups:
    """Make a group of each layer that has a weight, with the weightless layers that follow it.

    An activation or an addition gains nothing from a static format alone. But left in float between
    two static layers, it would cost two conversions.
    """
    groups: Groups = {}
    group_of: dict[str, str] = {}  # by place, since a recipe cannot tell a place's layers apart
    current, leading = None, []
    for layer in layers:
        if layer.weight and layer.place not in group_of:
            group_of[layer.place] = layer.place
            groups[layer.place] = []
            if not layer.is_embedding:
                current = layer.place
        if layer.place in group_of or current is not None:
            groups[group_of.setdefault(layer.place, current or "")].append(layer)
        else:
            leading.append(layer)
    first = next((name for name, group in groups.items() if not group[0].is_embedding), None)
    for layer in leading:
        if first is not None:
            groups[group_of.get(layer.place, first)].append(layer)
    return groups


def merged(groups: Groups, most: int) -> Groups:
    """Reduce the groups to about `most`, by joining the same kind of layer in successive blocks."""
    if len(groups) <= most:
        return groups
    kinds: dict[object, list[str]] = defaultdict(list)
    for name, group in groups.items():
        role = re.sub(r"(^|\.)\d+(?=[.:]|$)", "*", name)
        kinds[role, tuple(group[0].sizes)].append(name)
    for size in range(2, len(groups) + 1):
        if sum(math.ceil(len(names) / size) for names in kinds.values()) <= most:
            break
    joined = {}
    for names in kinds.values():
        for start in range(0, len(names), size):
            members = names[start : start + size]
            joined[members[0]] = [layer for name in members for layer in groups[name]]
    return joined


def formats_of(group: Sequence[Layer]) -> list[str]:
    """The quantized formats that one of the group's weights can take."""
    return list(dict.fromkeys(name for layer in group if layer.weight for name in layer.sizes))


def weight_bytes(group: Sequence[Layer], format_name: str) -> float:
    sizes = {layer.weight: layer.sizes.get(format_name, layer.float_bytes) for layer in group}
    return sum(sizes.values())


def by_place(groups: Groups, assignment: Assignment) -> dict[str, str]:
    return {layer.place: name for group, name in assignment.items() for layer in groups[group]}


def recipe_for(start: Recipe, groups: Groups, assignment: Assignment) -> Recipe:
    """The shortest recipe that adds these formats to `start`, which has none of its own."""
    layers = [layer for group in groups.values() for layer in group]
    formats = by_place(groups, assignment)
    used = list(dict.fromkeys(formats[each.place] for each in layers if not each.is_embedding))
    bases = [name for name in used if name != FLOAT32] or [FLOAT32]
    recipes = [_with_base(start, base, layers, formats) for base in bases]
    return min(recipes, key=lambda each: len(each.layer_formats))


def _with_base(
    start: Recipe, base: str, layers: Sequence[Layer], chosen: Mapping[str, str]
) -> Recipe:
    formats = dict(chosen)
    if not FORMATS[base].calibrates:
        weighted = {layer.place for layer in layers if layer.weight}
        for layer in layers:
            if FORMATS[chosen[layer.place]].calibrates:
                # A static layer is quantized only together with the operators fused into it.
                formats.setdefault(layer.own_place or layer.place, chosen[layer.place])
            elif layer.place not in weighted:
                formats[layer.place] = base  # which leaves it in float

    embeddings = {layer.place: chosen[layer.place] for layer in layers if layer.is_embedding}
    short = shorten(_name_whole_blocks(formats, embeddings), base)
    in_float = [place for place, name in short.items() if name == FLOAT32]
    quantized = {place: name for place, name in short.items() if name != FLOAT32}
    recipe = replace(start, base=base).adding(keep_float=in_float, formats=quantized)
    for place, name in embeddings.items():  # the base does not apply to an embedding
        module = place.rpartition(":")[0] if is_layer_id(place) else place
        if name != FLOAT32 and recipe.embedding_bits_of(module, place) != FORMATS[name].weight_bits:
            recipe = recipe.adding(formats={place: name})
    return recipe


def _name_whole_blocks(formats: Mapping[str, str], embeddings: Mapping[str, str]) -> dict[str, str]:
    """Replace the places of a block by the block's own name, if they all have one format.

    A float embedding is left out, because it stays in float without being named.
    """
    under: dict[str, list[str]] = defaultdict(list)
    for place, name in formats.items():
        for ancestor in lineage(place)[1:]:
            under[ancestor].append(name)
    blocks = {block for block, names in under.items() if len(names) > 1 and len(set(names)) == 1}
    found = {}
    for place, name in formats.items():
        if embeddings.get(place) != FLOAT32:
            found[next((each for each in lineage(place) if each in blocks), place)] = name
    return found
