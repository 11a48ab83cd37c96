"""Where accuracy goes: error along the model, quantization ranges, and what keeping modules in float buys."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from etprof.analysis import rollups
from etprof.analysis.layers import total
from etprof.analysis.tables import Tables
from etprof.views import rows
from etprof.views.charts.shapes import Axis, Bar, Bars, Box, Chart, Dot, Line, axis
from etprof.views.rows import Row
from etprof.views.verdict import ROUNDING_DB
from etprof.views.wording import count, known, number, shortened, show

_ERRORS = {"drift": "sqnr_db", "local": "local_sqnr_db"}
ERROR_LEGEND = {"drift": "SQNR: drift so far", "local": "Local SQNR: this layer alone"}


def decibel_axis(
    values: Iterable[float], label: str = "SQNR (dB)"
) -> tuple[Axis, Callable[[float], float]]:
    """An axis with a tick of its own for each infinity among `values`, and the place of a value on it.

    Beside real error, values that differ only by rounding share the top tick, or they would flatten the rest.
    """
    found = set(values)
    lossy = any(-math.inf < value < ROUNDING_DB - 20 for value in found)
    cap = ROUNDING_DB if lossy else math.inf
    scaled, above = (
        [value for value in found if -math.inf < value < cap],
        {value for value in found if value >= cap},
    )
    inner = axis(label, min(scaled) - 1, max(scaled) + 1, 0.04) if scaled else Axis(label)
    gap = 0.14 * (inner.high - inner.low)
    bottom, top = inner.low - gap * (-math.inf in found), inner.high + gap * bool(above)
    ends = [(bottom, "−∞")] * (-math.inf in found)
    ends += [(top, "exact" if above == {math.inf} else f"≥ {cap}")] * bool(above)
    outer = Axis(label, bottom - gap, top + gap, [*inner.ticks, *ends])
    return outer, lambda value: min(max(value, bottom), top)


def why_no_errors(tables: Tables) -> str:
    if tables.measurement.outputs:
        return "Only the outputs' error was measured, not each layer's. The notes say why."
    return "No error was measured. That takes the float model and its inputs."


def error(tables: Tables, table: Sequence[Row]) -> Chart:
    title = "Error along the model"
    measured = [row for row in table if known(row.sqnr_db) or known(row.local_sqnr_db)]
    if not measured:
        return Chart(title, why_no_errors(tables))
    y, place = decibel_axis(getattr(row, key) for row in measured for key in _ERRORS.values())
    lowest = min(measured, key=lambda row: total([row.sqnr_db, row.local_sqnr_db], min))
    worst = total([lowest.sqnr_db, lowest.local_sqnr_db], min)
    dots: list[Dot] = []
    for colour, key in _ERRORS.items():
        for position, row in enumerate(measured, 1):
            if known(value := getattr(row, key)):
                tip = f"{row.name}\nSQNR {show('db', row.sqnr_db)}, local {show('db', row.local_sqnr_db)}"
                tagged = (
                    row is lowest and value == worst < math.inf and not any(dot.tag for dot in dots)
                )
                dots.append(
                    Dot(
                        colour,
                        position,
                        place(value),
                        tip,
                        shortened(row.name, 44) if tagged else "",
                    )
                )
    drift = [
        (at, place(row.sqnr_db)) for at, row in enumerate(measured, 1) if math.isfinite(row.sqnr_db)
    ]
    depth, sections, start = rows.telling_depth(measured), [], 0.5
    for module, run in itertools.groupby(rollups.ancestor(row.module, depth) for row in measured):
        sections.append((start, start := start + len(list(run)), module))
    return Chart(
        title,
        caption="Higher is closer to the float model; 6 dB is one bit."
        + f" The lowest is {show('db', worst)}, at {lowest.name}." * (worst < math.inf),
        x=axis("Layers with a measured error, in run order", 0.5, len(measured) + 0.5, whole=True),
        y=y,
        legend={
            colour: name
            for colour, name in ERROR_LEGEND.items()
            if any(dot.colour == colour for dot in dots)
        },
        lines=[Line("drift", drift)],
        dots=dots,
        sections=sections if len(sections) <= 40 else (),
    )


def error_bars(row: Row, ceiling: float) -> list[Bar]:
    drop = f" · falls {show('drop_db', row.sqnr_drop_db)}" if row.sqnr_drop_db >= 0.05 else ""
    return [
        _decibel_bar("drift", row.sqnr_db, ceiling, drop),
        _decibel_bar("local", row.local_sqnr_db, ceiling),
    ]


def _decibel_bar(colour: str, value: float, ceiling: float, remark: str = "") -> Bar:
    return Bar({colour: min(value, ceiling)} if value > 0 else {}, show("db", value) + remark)


def ceiling(values: Iterable[float]) -> float:
    """The length of the bar for an exact match."""
    return 1.1 * max((value for value in values if 0 < value < math.inf), default=1)


def quantization(tables: Tables, top: int | None) -> Chart:
    """Each row is scaled to its own range, so a starved tensor is a spike and a clipped one overshoots."""
    title, table = "Values against their quantization range", tables.quantization
    if table.empty:
        return Chart(
            title,
            "No ranges were captured. That takes a static quantization recipe and the float model.",
        )
    shown = table.sort_values("sqnr_db", kind="stable").iloc[:top].sort_index()
    boxes, lines, dots, ticks, margin = [], [], [], [], []
    for level, tensor in zip(range(len(shown) - 1, -1, -1), shown.itertuples()):
        tallest, width = max(tensor.histogram, default=0), 100 / max(len(tensor.histogram), 1)
        boxes += [
            Box("delegate", place * width, level + 0.2, width, 0.7 * math.sqrt(amount / tallest))
            for place, amount in enumerate(tensor.histogram)
            if amount
        ]
        span = (tensor.high - tensor.low) or 1
        ends = [
            100 * (seen - tensor.low) / span
            for seen in (tensor.seen_low, tensor.seen_high)
            if known(seen)
        ]
        lines.append(Line("drift", [(min(max(end, -8), 108), level + 0.15) for end in ends]))
        slack = 100 / max(
            tensor.levels - 1, 1
        )  # within a step of the range, a value is rounded and not clipped
        dots += [
            Dot("local", min(max(end, -8), 108), level + 0.15)
            for end in ends
            if abs(end - 50) > 50 + slack
        ]
        ticks.append((level + 0.5, tensor.tensor))
        used = f"{number(tensor.low)} to {number(tensor.high)} · {tensor.levels_used}/{tensor.levels} levels"
        margin.append((level + 0.5, f"{used} · {show('db', tensor.sqnr_db)}"))
    some = f"The {len(shown)} of {len(table)} tensors with the lowest SQNR, in run order. " * (
        len(shown) < len(table)
    )
    return Chart(
        title,
        caption=f"{some}Heights are square roots of counts. "
        "On the right are the range, the levels used, and the SQNR of quantizing this tensor alone.",
        x=Axis(
            "Place in the tensor's own range (%)",
            -10,
            110,
            [(each, str(each)) for each in range(0, 101, 25)],
        ),
        y=Axis("", 0, len(shown), ticks),
        legend={"delegate": "Values", "drift": "Smallest to largest"}
        | ({"local": "Clipped"} if dots else {}),
        lines=[*(Line("limit", [(end, 0), (end, len(shown))]) for end in (0, 100)), *lines],
        dots=dots,
        boxes=boxes,
        margin=margin,
        inches=max(0.28 * len(shown), 0.8),
    )


def sensitivity(tables: Tables, top: int | None) -> Bars:
    title, table = "Sensitivity to quantization", tables.sensitivity
    if table.empty:
        return Bars(
            title, "Sensitivity was not measured. etprof.sensitivity and etprof.tune measure it."
        )
    shown = table.sort_values("alone_sqnr_db", kind="stable").iloc[:top]
    longest = ceiling([*shown["alone_sqnr_db"], *shown["float_sqnr_db"]])
    drawn = []
    for each in shown.itertuples():
        gain = f" · gains {show('gain_db', each.gain_db)}" if each.gain_db >= 0.05 else ""
        alone = _decibel_bar("local", each.alone_sqnr_db, longest)
        drawn.append(
            (
                each.module or rows.ROOT,
                [alone, _decibel_bar("drift", each.float_sqnr_db, longest, gain)],
            )
        )
    some = f" These are the {len(shown)} most sensitive of {len(table)} modules." * (
        len(shown) < len(table)
    )
    legend = {"local": "Only this module quantized", "drift": "Only this module in float"}
    return Bars(
        title,
        "",
        f"Simulated in PyTorch, not run on ExecuTorch.{some}",
        "Output SQNR (dB)",
        legend,
        drawn,
    )


def tradeoff(tables: Tables, simulated: bool | None = None) -> Chart:
    """Against time where two trials were timed. Otherwise against the MACs in float, which every trial has."""
    title, trials = "Speed against accuracy", tables.measurement.trials
    timed = [trial for trial in trials if known(trial.et_ms) and known(trial.sqnr_db)]
    by_time = len(timed) > 1 if simulated is None else not simulated
    points = [("delegate", t.et_ms if by_time else t.float_macs_pct, t.sqnr_db, t) for t in trials]
    if not by_time:
        points = [("overhead", t.float_macs_pct, t.simulated_sqnr_db, t) for t in trials] + points
    points = [point for point in points if known(point[1]) and known(point[2])]
    if not points:
        return Chart(title, "There are no trials to show. etprof.tune makes them.")
    target = [
        value for value in [tables.summary.get("min_sqnr_db")] if value is not None and known(value)
    ]
    y, place = decibel_axis([*(point[2] for point in points), *target], "Output SQNR (dB)")
    time = f"ExecuTorch, {'estimated' if tables.summary['estimated'] else 'measured'} (ms)"
    x = axis(
        time if by_time else "MACs kept in float (%)",
        min(p[1] for p in points),
        max(p[1] for p in points),
        0.08,
    )
    dots = []
    for colour, across, sqnr, trial in points:
        kept = f"{count(len(trial.keep_float), 'module')} in float"
        dot = Dot(
            colour, across, place(sqnr), f"{kept}\n{show('db', sqnr)}, {show('ms', trial.et_ms)}"
        )
        dots.append(
            replace(dot, colour="local", tag=kept) if trial.chosen and colour == "delegate" else dot
        )
    names = {"overhead": "Simulated", "delegate": "On the runtime", "local": "Chosen"}
    legend = {
        colour: name for colour, name in names.items() if any(dot.colour == colour for dot in dots)
    }
    hidden = len(trials) - len(timed) if by_time else 0
    return Chart(
        title,
        caption=f"Not shown: {count(hidden, 'trial')} with no time." if hidden else "",
        x=x,
        y=y,
        legend=legend | ({"drift": f"Target: {show('db', target[0])}"} if target else {}),
        lines=[Line("drift", [(x.low, place(value)), (x.high, place(value))]) for value in target],
        dots=dots,
    )
