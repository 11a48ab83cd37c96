"""A comparison's charts. Each variant has one colour, the same in all of them."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import pandas as pd

from etprof.analysis import clocks
from etprof.analysis.comparison.tables import ComparisonTables
from etprof.analysis.tables import Tables
from etprof.analysis.words import count
from etprof.records.measurement import DEVICE, ESTIMATE, HOST, THREADS
from etprof.views.charts import shapes
from etprof.views.charts.accuracy import decibel_axis
from etprof.views.charts.shapes import Bar, Bars, Chart, Dot, Line, Panels
from etprof.views.comparison import content
from etprof.views.wording import duration, known, shortened, show

_LARGEST_DOT, _SMALLEST_DOT = 3.8, 0.6  # multiples of the default radius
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
    by_clock = defaultdict(list)
    for name, each in variants.items():
        if known(content.time_of(each)) and known(each.summary["sqnr_db"]):
            by_clock[_time_axis_key(each)].append(name)
    if not by_clock:
        return Panels(title, "No variant has both a time and an SQNR.")
    panels = list(by_clock.values())[:most_panels]
    shown = {name: variants[name] for names in panels for name in names}
    y, place = decibel_axis(
        [each.summary["sqnr_db"] for each in shown.values()], "Output SQNR (dB)"
    )

    colours, scales = _colours(comparison), _dot_sizes(shown)
    dots, legend = {}, {}
    for number, (name, each) in enumerate(shown.items(), 1):
        colour, sqnr, size = colours[name], each.summary["sqnr_db"], each.summary["pte_bytes"]
        figures = f"{content.time_text(each)}, {show('db', sqnr)}, {show('bytes', size)}"
        tip = legend[colour] = f"{number}  {shortened(name, 40)}:\n{figures}"
        dots[name] = Dot(colour, content.time_of(each), place(sqnr), tip, str(number), scales[name])
    charts = []
    for names in panels:
        # Draw the largest dot first, so that it does not hide the others.
        own = sorted((dots[name] for name in names), key=lambda dot: -dot.scale)
        x = shapes.axis(_clock_label(variants[names[0]]), 0, 1.15 * max(dot.x for dot in own))
        charts.append(Chart(x=x, y=y, dots=own))

    caption = "Up and left is better. A mark's area is the program's size."
    caption += f" {content.sources(comparison)}"
    if missing := [name for name in comparison.variants if name not in shown]:
        caption += f" Not shown: {', '.join(missing)}."
    return Panels(title, caption=caption, legend=legend, charts=charts)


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
        caption += f" Left out, since their times have another source: {', '.join(left_out)}."
    return Bars(
        title,
        caption=caption,
        legend=_legend(colours, names),
        label=f"Time ({first.unit})",
        rows=[(layer, [bar(name, times.at[layer, name]) for name in names]) for layer in slowest],
    )


def error(comparison: ComparisonTables) -> Chart:
    title, table = "Error by layer", comparison.layers
    measured = table.dropna(subset="sqnr_db")
    if measured.empty:
        return Chart(title, "No variant has per-layer errors.")
    layers = table.loc[table["layer"].isin(measured["layer"]), "layer"].unique()
    positions = {layer: position for position, layer in enumerate(layers)}
    y, place = decibel_axis(measured["sqnr_db"])

    colours = _colours(comparison)
    dots, points = [], defaultdict(list)
    for row in measured.itertuples():
        point = positions[row.layer], place(row.sqnr_db)
        tip = f"{row.layer}\n{row.variant}: {show('db', row.sqnr_db)}"
        dots.append(Dot(colours[row.variant], *point, tip, scale=0.75))
        points[row.variant].append(point)
    return Chart(
        title,
        caption="Each layer's output against the float model's, in graph order. Higher is better.",
        legend=_legend(colours, list(points)),
        x=shapes.named_axis([shortened(layer, 28) for layer in layers]),
        y=y,
        lines=[Line(colours[name], shapes.steps(own)) for name, own in points.items()],
        dots=dots,
    )
