"""The error chart of a model with many repeated blocks, such as a transformer.

It has one x position for each block, and one line for each kind of layer.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from etprof.analysis import rollups
from etprof.analysis.accuracy.quality import ROUNDING_DB
from etprof.analysis.blocks import ANY, Blocks
from etprof.analysis.tables import Tables
from etprof.views import rows
from etprof.views.charts import accuracy
from etprof.views.charts.shapes import Chart, Dot, Line, named_axis
from etprof.views.rows import Row
from etprof.views.wording import known, shortened, show

MAX_UNFOLDED_LAYERS = 250  # with more layers than this, one dot for each is unreadable
_KIND_COLOURS = ("local", "delegate", "torch", "portable", "memory", "peak", "limit")
_OUTSIDE_COLOUR = "#8c6d31"


def error(tables: Tables, table: Sequence[Row], fold: bool | None = None) -> Chart:
    """Chart the error by block if `fold` is true, and otherwise by layer.

    If `fold` is None, blocks are used when there are too many layers to read.
    """
    measured = [row for row in table if row.has_error]
    if fold is None:
        fold = len(measured) > MAX_UNFOLDED_LAYERS
    if not (fold and any(tables.blocks.holding(row.module) for row in measured)):
        return accuracy.error(tables, table)

    places = _layers_by_position(measured, tables.blocks)
    last_layers = [members[-1] for members in places.values()]
    drift = [
        Dot("drift", x, row.sqnr_db, f"after {row.name}\nSQNR {show('db', row.sqnr_db)}")
        for x, row in enumerate(last_layers)
        if known(row.sqnr_db)
    ]
    kinds = _worst_layers_by_kind(places, tables.blocks)
    outside = kinds.pop("", [])
    ranked = sorted(
        kinds, key=lambda kind: np.median([row.local_sqnr_db for _, row in kinds[kind]])
    )
    series = {colour: kinds[kind] for colour, kind in zip(_KIND_COLOURS, ranked)}
    local = {
        colour: [_local_dot(colour, x, row) for x, row in points]
        for colour, points in (series | {_OUTSIDE_COLOUR: outside}).items()
    }
    dots = [dot for each in (*local.values(), drift) for dot in each]
    y, place = accuracy.decibel_axis(dot.y for dot in dots)

    legend = {"drift": "SQNR so far"} | dict(zip(series, _short_names(ranked)))
    if outside:
        legend[_OUTSIDE_COLOUR] = "outside the blocks"
    caption = accuracy.error_caption(tables)
    if series:
        caption += " The other lines are the local SQNR of each kind of layer, the worst first."
    if hidden := len(ranked) - len(series):
        caption += f" Not shown: the {hidden} with the least error."
    lines = [_line(local[colour], colour, place, dotted=True) for colour in series]
    return Chart(
        "Error along the model, block by block",
        caption=caption,
        legend=legend,
        x=named_axis([tail(name) for name in places], most=40),
        y=y,
        lines=[*lines, _line(drift, "drift", place, dotted=False)],
        dots=[Dot(dot.colour, dot.x, place(dot.y), dot.tip, scale=dot.scale) for dot in dots],
    )


def _layers_by_position(measured: Sequence[Row], blocks: Blocks) -> dict[str, list[Row]]:
    """Group the layers by block, in run order.

    A module outside the blocks gets its own group if it adds error.
    """
    lossy = {row.module for row in measured if row.local_sqnr_db < ROUNDING_DB}
    places = defaultdict(list)
    for row in measured:
        if block := blocks.holding(row.module):
            places[block].append(row)
        elif row.module in lossy:
            places[row.module or rows.ROOT].append(row)
    return places


def _worst_layers_by_kind(
    places: dict[str, list[Row]], blocks: Blocks
) -> dict[str, list[tuple[int, Row]]]:
    """For each kind of module, such as "layers.*.mlp", find its worst layer at each x position.

    The key "" collects the modules outside the blocks.
    """
    kinds = defaultdict(list)
    for x, members in enumerate(places.values()):
        lossy = [row for row in members if row.local_sqnr_db < ROUNDING_DB]
        for module, own in rollups.group(rows.folded(lossy, blocks), "module").items():
            worst = min(own, key=lambda row: row.local_sqnr_db)
            kinds[module if ANY in module.split(".") else ""].append((x, worst))
    return kinds


def _local_dot(colour: str, x: int, row: Row) -> Dot:
    tip = f"{row.name}\nlocal SQNR {show('db', row.local_sqnr_db)}"
    return Dot(colour, x, row.local_sqnr_db, tip, scale=1 if colour == _OUTSIDE_COLOUR else 0.8)


def _line(dots: Sequence[Dot], colour: str, place: Callable[[float], float], dotted: bool) -> Line:
    return Line(colour, [(dot.x, place(dot.y)) for dot in dots if math.isfinite(dot.y)], dotted)


def _short_names(kinds: Sequence[str]) -> list[str]:
    """Shorten each name to the part after the block number, if the names stay distinct."""
    short = [kind.partition(f"{ANY}.")[2] or kind for kind in kinds]
    return [shortened(name, 36) for name in (short if len(set(short)) == len(short) else kinds)]


def tail(module: str) -> str:
    """Return the last two parts of a module's name, such as "layers.3"."""
    return ".".join(module.split(".")[-2:])
