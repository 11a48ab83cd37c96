"""Draws a variant's graph, coloured by its changes against the first variant.

Variants fuse calls differently, so a box is a row of `Comparison.layers`: all the calls that either
side fused together.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from etprof.analysis.accuracy.quality import ROUNDING_DB
from etprof.analysis.comparison.tables import ComparisonTables
from etprof.views import markup, rows
from etprof.views.comparison import content
from etprof.views.graph import levels
from etprof.views.graph.boxes import Box, tint
from etprof.views.graph.parts import Part
from etprof.views.grids import Grid
from etprof.views.wording import MISSING, duration, known, layer_label, show

_BETTER, _WORSE = "delegate", "local"  # blue and red
_FULL_TINT_DB = 60

Pair = tuple[float, float]  # in the first variant, and in the one that is drawn


@dataclass(frozen=True)
class Change:
    layer: str  # its name in `Comparison.layers`
    time: float  # the change, or NaN if the two times cannot be subtracted
    time_before: float
    local_sqnr_db: Pair
    sqnr_db: Pair


class ChangeGraph(levels.Graph):
    def __init__(self, comparison: ComparisonTables, variant: str) -> None:
        tables = comparison.succeeded[variant]
        self._unit = tables.unit
        changes = _changes(comparison, variant)
        position = list(comparison.succeeded).index(variant)
        merged_row = comparison.layer_groups.row_of[position]

        # One of the variant's own layers stands for each merged row, preferably its namesake.
        table, members = rows.of(tables), defaultdict(list)
        for row in table:
            if row.layer in tables.calls and merged_row[row.layer] in changes:
                members[merged_row[row.layer]].append(row.layer)
        box_of = {name: name if name in own else own[0] for name, own in members.items()}
        self.changes = {box: changes[name] for name, box in box_of.items()}
        leads = {call: box_of[name] for call, name in merged_row.items() if name in box_of}
        drawn = [
            replace(row, kind="layer") if row.layer in self.changes else row
            for row in table
            if row.layer in self.changes or row.kind != "layer"
        ]
        super().__init__(tables, drawn, leads)

    def paint(self, level: Part) -> list[Box]:
        changes = [[self.changes[row.layer] for row in part.layers] for part in level.parts]
        # Colours are relative to the longest time, so that noise between equal builds stays pale.
        longest = max(max(_times(own)) for own in changes)
        painted = []
        for box, own in zip(super().paint(level), changes):
            before, after = _times(own)
            error_text, error_fill = _error(own)
            time_fill = _fill((after - before) / longest if longest > 0 else 0)
            texts = {"time": _time_text(own, self._unit), "error": error_text}
            fills = {"time": time_fill, "error": error_fill}
            painted.append(replace(box, texts=texts, fills=fills, cost=abs(after - before)))
        return painted


def _changes(comparison: ComparisonTables, variant: str) -> dict[str, Change]:
    """Return the change of each merged row that ran as a layer on either side."""
    unit = comparison.succeeded[variant].unit
    old_rows = content.layers_of(comparison, comparison.baseline).to_dict("index")
    changes = {}
    for layer, new in content.layers_of(comparison, variant).to_dict("index").items():
        old = old_rows[layer]
        if "layer" in (old["kind"], new["kind"]):
            changes[layer] = Change(
                layer,
                new[f"delta_{unit}"],
                old[f"et_{unit}"] if known(old[f"et_{unit}"]) else 0.0,
                (old["local_sqnr_db"], new["local_sqnr_db"]),
                (old["sqnr_db"], new["sqnr_db"]),
            )
    return changes


def _times(changes: Sequence[Change]) -> Pair:
    """Return the total time before and after, of the layers whose change is known."""
    timed = [change for change in changes if known(change.time)]
    before = math.fsum(change.time_before for change in timed)
    return before, before + math.fsum(change.time for change in timed)


def _signed(time: float, unit: str) -> str:
    return f"{'−' if time < 0 else '+'}{duration(abs(time), unit)}"


def _time_text(changes: Sequence[Change], unit: str) -> str:
    timed = sum(known(change.time) for change in changes)
    if not timed:
        return "change in time unknown"
    before, after = _times(changes)
    change = "no change" if math.isclose(before, after) else _signed(after - before, unit)
    if timed < len(changes):
        return f"{change} in {timed} of {len(changes)} layers"
    return f"{change} · {duration(before, unit)} → {duration(after, unit)}"


def _fall(before: float, after: float) -> float:
    """Return how far an SQNR fell. A change among values that are only rounding counts as none."""
    before, after = (min(max(value, -ROUNDING_DB), ROUNDING_DB) for value in (before, after))
    return before - after


def _error(changes: Sequence[Change]) -> tuple[str, str]:
    """Compare the worst local SQNR on each side, or else the worst SQNR so far."""
    figures = {
        "local": [change.local_sqnr_db for change in changes],
        "so far": [change.sqnr_db for change in changes],
    }
    for name, pairs in figures.items():
        if measured := [pair for pair in pairs if all(map(known, pair))]:
            before, after = (min(side) for side in zip(*measured))
            text = f"{name} {show('db', before)} → {show('db', after)}"
            return text, _fill(_fall(before, after) / _FULL_TINT_DB)
    return "change in error unknown", _fill(0)


def _fill(worsening: float) -> str:
    return tint(_WORSE if worsening > 0 else _BETTER, abs(worsening))


def for_page(comparison: ComparisonTables, variant: str, table: Grid, key: str) -> dict[str, Any]:
    """Return the values for graph.html. `table` is `content.differences`, with the id `key`."""
    graph, first = ChangeGraph(comparison, variant), comparison.baseline
    numbers = {cells[0][0]: number for number, cells in enumerate(table.rows)}
    has_times = any(known(change.time) for change in graph.changes.values())
    return levels.all_levels(graph, f"{key}-graph") | {
        "row_prefix": f"{key}-row",
        "numbers": {
            box: numbers[layer_label(change.layer)] for box, change in graph.changes.items()
        },
        "colourings": {
            "time": f"Red is slower than in {first}, and blue is faster.",
            "error": f"Red has more error than in {first}, and blue has less. "
            "A group compares its worst layer on each side.",
        },
        "first": "time" if has_times else "error",
        "caption": _caption(comparison, variant, graph),
    }


def _caption(comparison: ComparisonTables, variant: str, graph: ChangeGraph) -> str:
    tables = comparison.succeeded[variant]
    sentences = [f"Frames, strips and marks are those of {variant}.", levels.LEGEND]
    drawn = [change.layer for change in graph.changes.values()]
    rest = content.layers_of(comparison, variant)[f"delta_{tables.unit}"].drop(drawn)
    if rest.sum() and all(known(change.time) for change in graph.changes.values()):
        sentences.append(
            "Outside the boxes, as in conversions and in layers that the model no longer has, "
            f"the time changed by {_signed(rest.sum(), tables.unit)}."
        )
    both = comparison.succeeded[comparison.baseline], tables
    return " ".join([*sentences, *dict.fromkeys(each.timing_source for each in both)])


def detail(table: Grid, number: int) -> str:
    """Return the explorer's side panel for one row of `content.differences`."""
    (name, _), *cells = table.rows[number]
    pairs = zip(table.columns[1:], cells)
    figures = {column.heading: text for column, (text, _) in pairs if text != MISSING}
    return markup.render("comparison/detail.html", name=name, figures=figures)
