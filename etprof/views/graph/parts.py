"""Groups the layers into a tree of parts: modules, repeated blocks, and slices of a long level.

A part is always a contiguous range of layers in graph order, so no level has a cycle. A module that
is entered several times, such as a U-Net's list of upsamplers, becomes one part each time.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from etprof.analysis import rollups
from etprof.analysis.blocks import MANY_BLOCKS, Blocks
from etprof.analysis.tables import Tables
from etprof.views import rows
from etprof.views.rows import Row

_MOST_PARTS = 40  # in one level
_MANY_OWN_LAYERS = 4


@dataclass(frozen=True, eq=False)
class Part:
    name: str  # a layer id, a module name, or a description of a range
    module: str  # the innermost module that contains the whole part
    layers: tuple[Row, ...]
    parts: tuple["Part", ...] = ()  # empty for a single layer

    def groups(self) -> Iterator["Part"]:
        """Yield this part and every nested part that has children, outermost first."""
        if self.parts:
            yield self
        for part in self.parts:
            yield from part.groups()


def nest(tables: Tables, table: Sequence[Row]) -> Part | None:
    """Return the part for the whole model, or None if no layers are known."""
    by_id = {row.layer: row for row in table if row.kind == "layer"}
    layers = [by_id[call] for call in tables.calls if call in by_id]
    if not layers:
        return None
    return Part(tables.title, "", tuple(layers), _inside(layers, tables.blocks))


def _common_module(layers: Sequence[Row]) -> str:
    shared = []
    for names in zip(*(row.module.split(".") for row in layers)):
        if len(set(names)) > 1:
            break
        shared.append(names[0])
    return ".".join(shared)


def _inside(layers: Sequence[Row], blocks: Blocks) -> tuple[Part, ...]:
    module = _common_module(layers)
    depth = rows.depth_of(module) + 1 if module else 1
    has_few_own = sum(row.module == module for row in layers) < len(layers) / 2
    parts = []
    for name, run in itertools.groupby(layers, lambda row: rollups.ancestor(row.module, depth)):
        members = tuple(run)
        singles = tuple(Part(row.layer, row.module, (row,)) for row in members)
        if name != module and len(members) > 1:
            inner = _common_module(members)
            parts.append(Part(inner, inner, members, _inside(members, blocks)))
        elif has_few_own and len(members) >= _MANY_OWN_LAYERS:
            parts.append(_group(rows.own_name(module), singles))
        else:
            parts += singles
    return _split_if_long(_fold(parts, blocks))


def _fold(parts: Sequence[Part], blocks: Blocks) -> list[Part]:
    """Merge consecutive repeated blocks into one part, unless they make up the whole level."""
    folded = []
    for name, run in itertools.groupby(parts, lambda part: blocks.fold(part.name)):
        alike = list(run)
        if MANY_BLOCKS <= len(alike) < len(parts):
            folded.append(_group(f"{name} ×{len(alike)}", alike))
        else:
            folded += [_named_after_blocks(part, blocks) for part in alike]
    return folded


def _named_after_blocks(part: Part, blocks: Blocks) -> Part:
    """If a module contains only repeated blocks, put their count in its name."""
    names = {blocks.fold(inner.name) for inner in part.parts}
    if len(part.parts) < MANY_BLOCKS or len(names) > 1:
        return part
    name = f"{part.module}.* ×{len(part.parts)}"
    return Part(name, part.module, part.layers, part.parts)


def _split_if_long(parts: Sequence[Part]) -> tuple[Part, ...]:
    """Split a level that has too many parts to read into groups of consecutive parts."""
    if len(parts) <= _MOST_PARTS:
        return tuple(parts)
    length = max(math.isqrt(len(parts)), math.ceil(len(parts) / _MOST_PARTS))
    stretches = []
    for start in range(0, len(parts), length):
        cut = parts[start : start + length]
        name = f"{cut[0].name} … {cut[-1].name}"
        stretches.append(_group(name, cut) if len(cut) > 1 else cut[0])
    return tuple(stretches)


def _group(name: str, parts: Sequence[Part]) -> Part:
    layers = tuple(row for part in parts for row in part.layers)
    return Part(name, _common_module(layers), layers, _split_if_long(parts))
