"""Charts of accuracy: error by layer, quantization ranges, sensitivity, and a search's trials."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from etprof.analysis import rollups
from etprof.analysis.accuracy import quality
from etprof.analysis.accuracy.quality import ROUNDING_DB
from etprof.analysis.tables import Tables
from etprof.analysis.words import count
from etprof.records.measurement import NO_ERRORS, NO_LAYER_ERRORS
from etprof.records.places import count_places
from etprof.views import rows
from etprof.views.charts.shapes import (
    Axis,
    Bar,
    Bars,
    Box,
    Chart,
    Dot,
    Line,
    axis,
    legend_for,
    steps,
)
from etprof.views.rows import Row
from etprof.views.wording import known, number, shortened, show

ERROR_LEGEND = {"drift": "SQNR: drift so far", "local": "Local SQNR: this layer alone"}
_TRIAL_LEGEND = {"overhead": "Simulated", "delegate": "On the runtime", "local": "Chosen"}
_SMALLEST_SHOWN_DB = 0.05  # a smaller change would be written as 0.0 dB
_MAX_SECTIONS = 40


def decibel_axis(
    values: Iterable[float], label: str = "SQNR (dB)"
) -> tuple[Axis, Callable[[float], float]]:
    """Return an axis for SQNR values, and a function that maps a value to its position on it.

    Infinite values get their own ticks. If some values show real error, those that show only
    rounding error share the top tick, because their height would flatten the rest of the chart.
    """
    found = set(values)
    lossy = any(-math.inf < value < ROUNDING_DB - 20 for value in found)
    cap = ROUNDING_DB if lossy else math.inf
    scaled = [value for value in found if -math.inf < value < cap]
    inner = axis(label, min(scaled) - 1, max(scaled) + 1, 0.04) if scaled else Axis(label)
    gap = 0.14 * (inner.high - inner.low)
    bottom, top, ticks = inner.low, inner.high, list(inner.ticks)
    if -math.inf in found:
        bottom -= gap
        ticks.append((bottom, "−∞"))
    if above := {value for value in found if value >= cap}:
        top += gap
        ticks.append((top, "exact" if above == {math.inf} else f"≥ {cap}"))

    def place(value: float) -> float:
        return top if value >= cap else max(value, bottom)

    return Axis(label, bottom - gap, top + gap, ticks), place


def why_no_errors(tables: Tables) -> str:
    """Explain why a profile has no per-layer errors."""
    measurement = tables.measurement
    if NO_ERRORS in measurement.notes or NO_LAYER_ERRORS in measurement.notes:
        return "No layer's error was measured, because the profile was made with errors=False."
    if measurement.outputs:
        return "Only the outputs' error was measured, not each layer's. The notes say why."
    if measurement.eager:  # the float model was given
        return "No error was measured. The notes say why."
    return "No error was measured. Measuring it needs the float model and its inputs."


def error(tables: Tables, table: Sequence[Row]) -> Chart:
    title = "Error along the model"
    measured = [row for row in table if row.has_error]
    if not measured:
        return Chart(title, why_no_errors(tables))

    dots = []  # y is the raw SQNR until the axis is known
    for colour, key, scale in (("drift", "sqnr_db", 1), ("local", "local_sqnr_db", 0.75)):
        for position, row in enumerate(measured, 1):
            both = f"SQNR {show('db', row.sqnr_db)}, local {show('db', row.local_sqnr_db)}"
            if known(sqnr := getattr(row, key)):
                dots.append(Dot(colour, position, sqnr, f"{row.name}\n{both}", scale=scale))
    y, place = decibel_axis(dot.y for dot in dots)
    drift = steps([(dot.x, place(dot.y)) for dot in dots if dot.colour == "drift"])

    if not tables.weakest.sqnr_db >= ROUNDING_DB:
        dots = _tag_culprits(dots, measured, quality.culprits(tables.layers))
    return Chart(
        title,
        caption=error_caption(tables),
        legend=legend_for(dots, ERROR_LEGEND),
        x=axis("Layers with a measured error, in run order", 0.5, len(measured) + 0.5, whole=True),
        y=y,
        lines=[Line("drift", drift)],
        dots=[replace(dot, y=place(dot.y)) for dot in dots],
        sections=_sections(measured),
    )


def error_caption(tables: Tables) -> str:
    caption = "Higher is closer to the float model; 6 dB is one bit."
    if tables.weakest.sqnr_db >= ROUNDING_DB:
        return caption
    return caption + quality.blame(tables.layers)


def _tag_culprits(dots: list[Dot], measured: Sequence[Row], culprits: list[str]) -> list[Dot]:
    """Label the layers that cause the most error, on the lower of each layer's two dots."""
    tagged = list(dots)
    for position, row in enumerate(measured, 1):
        if row.layer in culprits:
            lower = min((dot for dot in dots if dot.x == position), key=lambda dot: dot.y)
            tagged[dots.index(lower)] = replace(lower, tag=shortened(row.name, 44), scale=1.4)
    return tagged


def _sections(table: Sequence[Row]) -> list[tuple[float, float, str]]:
    """Return each module's start and end on an x axis that has the layers at 1, 2, 3 and so on."""
    depth = rows.informative_depth(table)
    sections, start = [], 0.5
    for module, run in itertools.groupby(rollups.ancestor(row.module, depth) for row in table):
        end = start + len(list(run))
        sections.append((start, end, module))
        start = end
    return sections if len(sections) <= _MAX_SECTIONS else []


def error_bars(row: Row, ceiling: float) -> list[Bar]:
    return [
        _decibel_bar("drift", row.sqnr_db, ceiling, _change("falls", row.sqnr_drop_db)),
        _decibel_bar("local", row.local_sqnr_db, ceiling),
    ]


def _change(verb: str, decibels: float) -> str:
    return f" · {verb} {show('drop_db', decibels)}" if decibels >= _SMALLEST_SHOWN_DB else ""


def _decibel_bar(colour: str, value: float, ceiling: float, remark: str = "") -> Bar:
    return Bar({colour: min(value, ceiling)} if value > 0 else {}, show("db", value) + remark)


def ceiling(values: Iterable[float]) -> float:
    """Return the bar length to use for an exact match, whose SQNR is infinite."""
    return 1.1 * max((value for value in values if 0 < value < math.inf), default=1)


def quantization(tables: Tables, top: int | None) -> Chart:
    """Draw a histogram of each tensor's values, scaled to that tensor's quantization range.

    A tensor that uses few levels looks like a spike, and a clipped one extends past the range.
    """
    title, table = "Values against their quantization range", tables.quantization
    if table.empty:
        needs = "a static quantization recipe and the float model"
        return Chart(title, f"No ranges were captured. Capturing them needs {needs}.")
    shown = table.sort_values("sqnr_db", kind="stable").iloc[:top].sort_index()
    lines = [Line("limit", [(end, 0), (end, len(shown))]) for end in (0, 100)]
    boxes, dots, ticks, margin = [], [], [], []
    for level, tensor in enumerate(shown.iloc[::-1].itertuples()):
        boxes += _histogram(tensor.histogram, level + 0.2)
        extent, clipped = _extent(tensor, level + 0.15)
        lines.append(extent)
        dots += clipped
        ticks.append((level + 0.5, tensor.tensor))
        limits = f"{number(tensor.low)} to {number(tensor.high)}"
        used = f"{tensor.levels_used}/{tensor.levels} levels"
        margin.append((level + 0.5, f"{limits} · {used} · {show('db', tensor.sqnr_db)}"))

    caption = (
        "Heights are square roots of counts. On the right are the range, the levels used, "
        "and the SQNR of quantizing this tensor alone."
    )
    if len(shown) < len(table):
        some = f"The {len(shown)} of {len(table)} tensors with the lowest SQNR, in run order."
        caption = f"{some} {caption}"
    legend = {"delegate": "Values", "drift": "Smallest to largest"}
    quarters = [(each, str(each)) for each in range(0, 101, 25)]
    return Chart(
        title,
        caption=caption,
        legend=legend | legend_for(dots, {"local": "Clipped"}),
        x=Axis("Position in the tensor's quantization range (%)", -10, 110, quarters),
        y=Axis("", 0, len(shown), ticks),
        lines=lines,
        dots=dots,
        boxes=boxes,
        margin=margin,
        inches=max(0.28 * len(shown), 0.8),
    )


def _histogram(counts: Sequence[int], y: float) -> list[Box]:
    width = 100 / max(len(counts), 1)
    return [
        Box("delegate", place * width, y, width, 0.7 * math.sqrt(amount / max(counts)))
        for place, amount in enumerate(counts)
        if amount
    ]


def _extent(tensor: Any, y: float) -> tuple[Line, list[Dot]]:
    """Return a line from a tensor's minimum to its maximum, and a dot on each clipped end."""
    span = (tensor.high - tensor.low) or 1
    # A value within one step of the range is rounded, not clipped.
    step = 100 / max(tensor.levels - 1, 1)
    ends, clipped = [], []
    for seen in filter(known, (tensor.seen_low, tensor.seen_high)):
        percent = 100 * (seen - tensor.low) / span
        x = min(max(percent, -8), 108)
        ends.append((x, y))
        if not -step <= percent <= 100 + step:
            clipped.append(Dot("local", x, y))
    return Line("drift", ends), clipped


def sensitivity(tables: Tables, top: int | None) -> Bars:
    title, table = "Sensitivity to quantization", tables.sensitivity
    if table.empty:
        why = "Sensitivity was not measured. etprof.sensitivity and etprof.tune measure it."
        return Bars(title, why)
    shown = table.sort_values("alone_sqnr_db", kind="stable").iloc[:top]
    longest = ceiling([*shown["alone_sqnr_db"], *shown["float_sqnr_db"]])
    drawn = []
    for each in shown.itertuples():
        alone = _decibel_bar("local", each.alone_sqnr_db, longest)
        kept = _decibel_bar("drift", each.float_sqnr_db, longest, _change("gains", each.gain_db))
        drawn.append((each.module or rows.ROOT, [alone, kept]))
    caption = "Simulated in PyTorch, not run on ExecuTorch."
    if len(shown) < len(table):
        caption += f" These are the {len(shown)} most sensitive of {len(table)} modules."
    legend = {"local": "Only this module quantized", "drift": "Only this module in float"}
    return Bars(title, caption=caption, legend=legend, label="Output SQNR (dB)", rows=drawn)


def tradeoff(tables: Tables, simulated: bool | None = None) -> Chart:
    """Plot each trial's accuracy against its time.

    If fewer than two trials were timed, plot it against the share of multiply-accumulates (MACs)
    kept in float, which every trial has.
    """
    title, trials = "Speed against accuracy", tables.measurement.trials
    timed = [trial for trial in trials if known(trial.et_ms) and known(trial.sqnr_db)]
    if simulated is None:
        # An NPU's time estimate leaves out the CPU, so it misleadingly falls as layers move there.
        simulated = len(timed) < 2 or tables.summary["estimated"]

    dots = []  # y is the raw SQNR until the axis is known
    for trial in trials:
        across = trial.float_macs_pct if simulated else trial.et_ms
        kept = f"{count_places(trial.keep_float) or 'nothing'} in float"
        if tables.summary.get("optimized"):
            kept = shortened(trial.change, 48)
        sqnrs = {"overhead": trial.simulated_sqnr_db} if simulated else {}
        sqnrs["local" if trial.chosen else "delegate"] = trial.sqnr_db
        for colour, sqnr in sqnrs.items():
            if known(across) and known(sqnr):
                tip = f"{kept}\n{show('db', sqnr)}, {show('ms', trial.et_ms)}"
                dots.append(Dot(colour, across, sqnr, tip, kept if colour == "local" else ""))
    if not dots:
        return Chart(title, "There are no trials to show. etprof.optimize and tune make them.")

    label, caption = "MACs kept in float (%)", ""
    if not simulated:
        label = f"ExecuTorch, {'estimated' if tables.summary['estimated'] else 'measured'} (ms)"
        if hidden := len(trials) - len(timed):
            caption = f"Not shown: {count(hidden, 'trial')} with no time."
    x = axis(label, min(dot.x for dot in dots), max(dot.x for dot in dots), 0.08)
    target = tables.summary.get("min_sqnr_db")
    targets = [target] if target is not None and known(target) else []
    y, place = decibel_axis([dot.y for dot in dots] + targets, "Output SQNR (dB)")
    legend = legend_for(dots, _TRIAL_LEGEND)
    if targets:
        legend["drift"] = f"Target: {show('db', target)}"
    return Chart(
        title,
        caption=caption,
        legend=legend,
        x=x,
        y=y,
        lines=[Line("drift", [(x.low, place(each)), (x.high, place(each))]) for each in targets],
        dots=[replace(dot, y=place(dot.y)) for dot in dots],
    )
