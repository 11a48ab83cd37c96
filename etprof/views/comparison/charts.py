"""A comparison's charts. Each variant has one colour, the same in all of them."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import pandas as pd

from etprof.analysis import clocks
from etprof.analysis.blocks import MANY_BLOCKS, Blocks
from etprof.analysis.comparison.tables import ComparisonTables
from etprof.analysis.tables import Tables
from etprof.analysis.words import count
from etprof.records.measurement import DEVICE, ESTIMATE, HOST, THREADS
from etprof.views.charts import shapes
from etprof.views.charts.accuracy import decibel_axis
from etprof.views.charts.blocks import tail
from etprof.views.charts.shapes import Axis, Bar, Bars, Chart, Dot, Line, Panels
from etprof.views.comparison import content
from etprof.views.wording import ROOT, duration, known, layer_label, shortened, show

_LARGEST_DOT, _SMALLEST_DOT = 3.8, 0.6  # multiples of the default radius
_CLOSE_ACROSS_PCT, _CLOSE_UP_PCT = 1.5, 4  # dots this close, in percent of each axis, overlap
_RING_GAP = 0.8  # a multiple of the default radius
_PER_LAYER_SOURCES = {HOST: "From traced runs.", DEVICE: "From dumps.", ESTIMATE: "Estimates."}


def _colours(comparison: ComparisonTables) -> dict[str, str]:
    return {name: shapes.series_colour(number) for number, name in enumerate(comparison.succeeded)}


def _legend(colours: dict[str, str], names: Sequence[str]) -> dict[str, str]:
    return {colours[name]: shortened(name, 40) for name in names}


def _varies_threads(tables: Tables) -> bool:
    varied = tables.measurement.varied
    return varied is not None and varied.argument == THREADS


def _time_axis_key(tables: Tables) -> Hashable:
    """Return a key that is equal for variants whose times can share an axis.

    All estimates in one unit share an axis, because users want to compare different NPUs.
    """
    if _varies_threads(tables):
        return tables.measurement.varied
    return (ESTIMATE, tables.unit) if tables.origin == ESTIMATE else tables.clock


def tradeoff(comparison: ComparisonTables, most_panels: int | None = None) -> Panels:
    """Plot accuracy against time, with each dot's area showing the program's size.

    Times from different sources go in separate panels.
    """
    title, variants = "Speed, accuracy and size", comparison.succeeded
    # A language model is judged by the KL divergence of its answers, and not by SQNR.
    runs = comparison.generations
    key = "kl" if runs else "sqnr_db"
    accuracies = {name: runs.get(name, each).summary[key] for name, each in variants.items()}
    by_clock = defaultdict(list)
    for name, each in variants.items():
        if known(content.time_of(each)) and known(accuracies[name]):
            by_clock[_time_axis_key(each)].append(name)
    if not by_clock:
        return Panels(title, f"No variant has both a time and {'a KL' if runs else 'an SQNR'}.")
    panels = list(by_clock.values())[:most_panels]
    shown = {name: variants[name] for names in panels for name in names}
    values = [accuracies[name] for name in shown]
    y, place = _kl_axis(values) if runs else decibel_axis(values, "Output SQNR (dB)")

    colours, scales = _colours(comparison), _dot_sizes(shown)
    dots, legend = {}, {}
    for number, (name, each) in enumerate(shown.items(), 1):
        colour, accuracy, size = colours[name], accuracies[name], each.summary["pte_bytes"]
        closeness = f"KL {show(key, accuracy)}" if runs else show(key, accuracy)
        figures = f"{content.time_text(each)}, {closeness}, {show('bytes', size)}"
        tip = legend[colour] = f"{number}  {shortened(name, 40)}:\n{figures}"
        time = content.time_of(each)
        dots[name] = Dot(colour, time, place(accuracy), tip, str(number), scales[name])
    charts = []
    for names in panels:
        # Draw the largest dot first, so that it does not hide the others.
        own = sorted((dots[name] for name in names), key=lambda dot: -dot.scale)
        x = shapes.axis(_clock_label(variants[names[0]]), 0, 1.15 * max(dot.x for dot in own))
        charts.append(Chart(x=x, y=y, dots=_ring_overlaps(own, x, y)))

    caption = "Up and left is better."
    if runs:
        caption = "Down and left is better. Times are of a decode step."
    caption += " A mark's area is the program's size."
    if any(dot.hollow for chart in charts for dot in chart.dots):
        caption += " A ring stands for a mark that would hide the one inside it."
    caption += f" {content.sources(comparison)}"
    if missing := [name for name in comparison.variants if name not in shown]:
        caption += f" Not shown: {', '.join(missing)}."
    return Panels(title, caption=caption, legend=legend, charts=charts)


def _kl_axis(values: Sequence[float]) -> tuple[Axis, Callable[[float], float]]:
    """Return an axis from 0, and a function that puts an infinite KL at its top."""
    top = 1.15 * max(filter(math.isfinite, values), default=0) or 1.0
    axis = shapes.axis("KL divergence from float (nats per token)", 0, top, margin=0.12)
    ticks = [tick for tick in axis.ticks if tick[0] >= 0]
    return replace(axis, ticks=ticks), lambda kl: min(kl, top)


def _ring_overlaps(dots: Sequence[Dot], x: Axis, y: Axis) -> list[Dot]:
    """Turn each dot that would cover an earlier one into a ring around it. They share one tag."""

    def covers(dot: Dot, other: Dot) -> bool:
        across = abs(x.percent(dot.x) - x.percent(other.x))
        up = abs(y.percent(dot.y) - y.percent(other.y))
        is_close = across < _CLOSE_ACROSS_PCT and up < _CLOSE_UP_PCT
        return is_close and other.scale - dot.scale < _RING_GAP

    piles: list[list[Dot]] = []
    for dot in dots:
        pile = next((pile for pile in piles if covers(dot, pile[0])), None)
        if pile is None:
            piles.append([dot])
        else:
            pile.append(replace(dot, hollow=True, scale=pile[-1].scale + _RING_GAP))
    drawn = []
    for pile in piles:
        tag = ",".join(sorted((dot.tag for dot in pile), key=int))
        drawn += [*(replace(dot, tag="") for dot in pile[:-1]), replace(pile[-1], tag=tag)]
    return drawn


def _dot_sizes(variants: dict[str, Tables]) -> dict[str, float]:
    """Return radii that make each dot's area proportional to its program's size."""
    sizes = pd.Series({name: each.summary["pte_bytes"] for name, each in variants.items()})
    return {
        name: max(_LARGEST_DOT * math.sqrt(share), _SMALLEST_DOT)
        for name, share in (sizes / sizes.max()).fillna(0).items()
    }


def _clock_label(tables: Tables) -> str:
    if tables.origin == ESTIMATE:
        source = "estimated"
    elif tables.origin == DEVICE:
        source = "a device's dump"
    elif _varies_threads(tables):
        source = shortened(tables.summary["device"] or "host", 60)
    elif machine := clocks.device(tables.measurement):
        source = shortened(clocks.describe_device(machine), 60)
    elif isinstance(threads := tables.environment.get("threads"), int):
        source = f"host, {count(threads, 'thread')}"
    else:
        source = "host"
    return f"Time ({tables.unit}), {source}"


def _blocks_to_fold(comparison: ComparisonTables) -> Blocks | None:
    """Return the baseline's repeated blocks, if the charts should sum them."""
    blocks = comparison.succeeded[comparison.baseline].blocks
    least = 2 if comparison.generations else MANY_BLOCKS
    return blocks if blocks.most_repeats >= least else None


def latency(comparison: ComparisonTables, top: int | None) -> Bars:
    """Chart time by layer, for the variants whose times are comparable with the baseline's."""
    title, variants = "Time by layer", comparison.succeeded
    if not variants:
        return Bars(title, "Every variant failed.")
    first = variants[comparison.baseline]
    names = [
        name for name, each in variants.items() if _time_axis_key(each) == _time_axis_key(first)
    ]
    columns = {name: content.layers_of(comparison, name)[f"et_{first.unit}"] for name in names}
    times = pd.DataFrame(columns).dropna(how="all")
    if times.empty:
        return Bars(title, "The first variant has no per-layer times.")
    if blocks := _blocks_to_fold(comparison):
        times = times.groupby(blocks.fold, sort=False).sum(min_count=1)
        title += ", with all blocks summed"
    slowest = times.max(axis=1).sort_values(ascending=False, kind="stable").index[:top]

    colours = _colours(comparison)

    def bar(name: str, time: float) -> Bar:
        text = f"{duration(time, first.unit)} · {shortened(name, 18)}"
        return Bar({colours[name]: time} if known(time) else {}, text)

    if machine := clocks.device(first.measurement):
        place = machine.address if _varies_threads(first) else clocks.describe_device(machine)
        caption = f"From traced runs on {place}."
    else:
        caption = _PER_LAYER_SOURCES[first.origin or HOST]
    if len(slowest) < len(times):
        caption = f"The {len(slowest)} costliest of {len(times)} rows. {caption}"
    if left_out := [name for name in variants if name not in names]:
        caption += " Left out, since their times are missing or have another source: "
        caption += f"{', '.join(left_out)}."
    return Bars(
        title,
        caption=caption,
        legend=_legend(colours, names),
        label=f"Time ({first.unit})",
        rows=[
            (layer_label(layer), [bar(name, times.at[layer, name]) for name in names])
            for layer in slowest
        ],
    )


def error(comparison: ComparisonTables) -> Chart:
    title, table = "Error by layer", comparison.layers
    measured = table.dropna(subset="sqnr_db")
    if measured.empty:
        return Chart(title, "No variant has per-layer errors.")
    layers = table.loc[table["layer"].isin(measured["layer"]), "layer"].unique()
    places = {layer: layer_label(layer) for layer in layers}
    caption = "Each layer's output against the float model's, in graph order. Higher is better."
    if blocks := _blocks_to_fold(comparison):
        places = {layer: _block_or_module(layer, blocks) for layer in layers}
        measured = measured.assign(place=measured["layer"].map(places))
        measured = measured.drop_duplicates(["variant", "place"], keep="last")
        caption += " A block, or a module outside the blocks, shows its last layer."
    names = pd.Series(places).drop_duplicates(keep="last").tolist()
    positions = {name: position for position, name in enumerate(names)}
    y, place = decibel_axis(measured["sqnr_db"])

    colours = _colours(comparison)
    dots, points = [], defaultdict(list)
    for row in measured.itertuples():
        point = positions[places[row.layer]], place(row.sqnr_db)
        tip = f"{row.layer}\n{row.variant}: {show('db', row.sqnr_db)}"
        dots.append(Dot(colours[row.variant], *point, tip, scale=0.75))
        points[row.variant].append(point)
    return Chart(
        title,
        caption=caption,
        legend=_legend(colours, list(points)),
        x=shapes.named_axis([shortened(tail(name) if blocks else name, 28) for name in names]),
        y=y,
        lines=[Line(colours[name], shapes.steps(sorted(own))) for name, own in points.items()],
        dots=dots,
    )


def _block_or_module(layer: str, blocks: Blocks) -> str:
    module = layer.rpartition(":")[0]
    return blocks.holding(module) or module or ROOT
