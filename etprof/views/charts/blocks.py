"""The error of a model with many blocks: one point a block, and one line a kind of layer."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from etprof.analysis import rollups
from etprof.analysis.accuracy import quality
from etprof.analysis.accuracy.quality import ROUNDING_DB
from etprof.analysis.blocks import ANY, Blocks
from etprof.analysis.tables import Tables
from etprof.views import rows
from etprof.views.charts import accuracy
from etprof.views.charts.shapes import Chart, Dot, Line, named_axis
from etprof.views.rows import Row
from etprof.views.wording import known, shortened, show

CROWD = 250  # layers, of which a dot each is a cloud
_KIND_COLOURS = ("local", "delegate", "torch", "portable", "memory", "peak", "limit")
_OUTSIDE = "#8c6d31"


def error(tables: Tables, table: Sequence[Row], fold: bool | None = None) -> Chart:
    """By block if `fold`, else by layer. None folds where there are too many layers to read."""
    measured = [row for row in table if row.has_error]
    if fold is None:
        fold = len(measured) > CROWD
    if not (fold and any(tables.blocks.holding(row.module) for row in measured)):
        return accuracy.error(tables, table)

    places = _places(measured, tables.blocks)
    drift = [
        Dot("drift", x, row.sqnr_db, f"after {row.name}\nSQNR {show('db', row.sqnr_db)}")
        for x, row in enumerate(map(_last, places.values()))
        if known(row.sqnr_db)
    ]
    kinds = _kinds(places, tables.blocks)
    outside = kinds.pop("", [])
    ranked = sorted(
        kinds, key=lambda kind: np.median([row.local_sqnr_db for _, row in kinds[kind]])
    )
    series = {colour: kinds[kind] for colour, kind in zip(_KIND_COLOURS, ranked)}
    local = {
        colour: [_local_dot(colour, x, row) for x, row in points]
        for colour, points in (series | {_OUTSIDE: outside}).items()
    }
    dots = [dot for each in (*local.values(), drift) for dot in each]
    y, place = accuracy.decibel_axis(dot.y for dot in dots)

    legend = {"drift": "SQNR so far"} | dict(zip(series, _short_names(ranked)))
    if outside:
        legend[_OUTSIDE] = "outside the blocks"
    caption = "Higher is closer to the float model; 6 dB is one bit."
    if not tables.weakest.sqnr_db >= ROUNDING_DB:
        caption += quality.blame(tables.layers)
    if series:
        caption += " The other lines are the local SQNR of each kind of layer, the worst first."
    if hidden := len(ranked) - len(series):
        caption += f" Not shown: the {hidden} with the least error."
    lines = [_line(local[colour], colour, place, dotted=True) for colour in series]
    return Chart(
        "Error along the model, block by block",
        caption=caption,
        legend=legend,
        x=named_axis([_tail(name) for name in places], most=40),
        y=y,
        lines=[*lines, _line(drift, "drift", place, dotted=False)],
        dots=[Dot(dot.colour, dot.x, place(dot.y), dot.tip, scale=dot.scale) for dot in dots],
    )


def _places(measured: Sequence[Row], blocks: Blocks) -> dict[str, list[Row]]:
    """Each block's layers, and those of each other module that adds error, in run order."""
    lossy = {row.module for row in measured if row.local_sqnr_db < ROUNDING_DB}
    places = defaultdict(list)
    for row in measured:
        if block := blocks.holding(row.module):
            places[block].append(row)
        elif row.module in lossy:
            places[row.module or rows.ROOT].append(row)
    return places


def _last(members: list[Row]) -> Row:
    return members[-1]


def _kinds(places: dict[str, list[Row]], blocks: Blocks) -> dict[str, list[tuple[int, Row]]]:
    """By folded module, its worst layer at each place. "" stands for all outside the blocks."""
    kinds = defaultdict(list)
    for x, members in enumerate(places.values()):
        lossy = [row for row in members if row.local_sqnr_db < ROUNDING_DB]
        for module, own in rollups.group(rows.folded(lossy, blocks), "module").items():
            worst = min(own, key=lambda row: row.local_sqnr_db)
            kinds[module if ANY in module.split(".") else ""].append((x, worst))
    return kinds


def _local_dot(colour: str, x: int, row: Row) -> Dot:
    tip = f"{row.name}\nlocal SQNR {show('db', row.local_sqnr_db)}"
    return Dot(colour, x, row.local_sqnr_db, tip, scale=1 if colour == _OUTSIDE else 0.8)


def _line(dots: Sequence[Dot], colour: str, place: Callable[[float], float], dotted: bool) -> Line:
    return Line(colour, [(dot.x, place(dot.y)) for dot in dots if math.isfinite(dot.y)], dotted)


def _short_names(kinds: Sequence[str]) -> list[str]:
    """What follows the block's number, if that tells them apart."""
    short = [kind.partition(f"{ANY}.")[2] or kind for kind in kinds]
    return [shortened(name, 36) for name in (short if len(set(short)) == len(short) else kinds)]


def _tail(module: str) -> str:
    return ".".join(module.split(".")[-2:])
