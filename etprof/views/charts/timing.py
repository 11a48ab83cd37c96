"""Where the time goes: latency bars, the timeline, and one layer's spread over runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from etprof.analysis.layers import total
from etprof.analysis.tables import Tables
from etprof.records.measurement import ESTIMATE
from etprof.records.program import PORTABLE, XNNPACK
from etprof.views import rows, sources
from etprof.views.charts.shapes import Axis, Bar, Bars, Box, Chart, Dot, axis
from etprof.views.rows import Row
from etprof.views.wording import count, duration, known, show

END_TO_END = "XNNPACK reports only durations, so its kernels' start times are laid end to end."
_PARTS = {"delegate": "In a delegate", "portable": "Portable kernel", "overhead": "Overhead"}
_NOUNS = {"layer": "layer", "module": "module", "op": "operator", "category": "category"}


@dataclass(frozen=True)
class Span:
    """A kernel or a PyTorch operator, in a typical run."""

    name: str
    layer: str
    part: str
    start: float
    length: float


def legend(tables: Tables, colours: set[str]) -> dict[str, str]:
    names = {part: f"ExecuTorch: {name.lower()}" for part, name in _PARTS.items()}
    return {
        key: name
        for key, name in (names | {"torch": sources.torch_label(tables)}).items()
        if key in colours
    }


def why_untimed(tables: Tables) -> str:
    if tables.measurement.timings.get("et"):
        return "The program ran without a trace, so there are no per-layer times."
    return "The program was not run, so there are no times."


def _time_label(tables: Tables) -> str:
    return f"{'Estimated time' if tables.summary['estimated'] else 'Time'} ({tables.unit})"


def bars(tables: Tables, row: Row, whole: float) -> list[Bar]:
    share = f" · {show('pct', 100 * row.time / whole)}" if known(row.time) and whole > 0 else ""
    runtime = Bar(row.parts, row.time_text(tables.unit) + share)
    if not sources.side_by_side(tables) or (
        row.kind in ("overhead", "unmatched") and not known(row.torch_ms)
    ):
        return [runtime]
    return [
        runtime,
        Bar({"torch": row.torch_ms}, show("ms", row.torch_ms))
        if known(row.torch_ms)
        else Bar({}, "–"),
    ]


def latency(
    tables: Tables, table: Sequence[Row], by: str, depth: int | None, top: int | None
) -> Bars:
    groups = rows.ranked(rows.ranked(rows.grouped(table, by, depth), "torch_ms"), "time")
    noun = "kernel" if by == "layer" and not rows.has_layers(tables) else _NOUNS[by]
    title = f"{'Estimated latency' if tables.summary['estimated'] else 'Latency'} by {noun}"
    whole = total(row.time for row in table)
    if not known(whole):
        return Bars(title, why_untimed(tables))
    if by == "module" and not rows.has_layers(tables):
        return Bars(
            title, "No kernel is tied to a module. That takes the program's ETRecord and its .pte."
        )
    shown, rest = groups[:top], rows.merged("", groups[top:] if top else [])
    remarks = (
        [sources.resolution(tables)]
        if any(row.time == 0 and row.kind == "layer" for row in shown)
        else []
    )
    if rest.time > 0:
        eager = f", and {show('ms', rest.torch_ms)} in PyTorch" * (
            sources.side_by_side(tables) and rest.torch_ms > 0
        )
        share = show("pct", 100 * rest.time / whole)
        remarks.append(
            f"Not shown: {len(rest.members):,} more, with {rest.time_text(tables.unit)} ({share}){eager}."
        )
    loose = rows.ranked((row for row in table if row.kind == "eager"), "torch_ms")
    spent = total(row.torch_ms for row in loose)
    if (
        by != "module"
        and sources.side_by_side(tables)
        and spent > 0.02 * total(row.torch_ms for row in table)
    ):
        remarks.append(
            f"PyTorch spends {show('ms', spent)} in operators that belong to no layer, such as {loose[0].op}; "
            "group by module to compare those."
        )
    drawn = [(row.name, bars(tables, row, whole)) for row in shown]
    colours = {colour for _, pair in drawn for bar in pair for colour in bar.parts}
    return Bars(title, "", " ".join(remarks), _time_label(tables), legend(tables, colours), drawn)


def spans(tables: Tables) -> tuple[list[Span], list[Span]]:
    """The runtime's, in the tables' unit, and PyTorch's, in milliseconds."""
    kernels, ops, unit = tables.kernels, tables.torch_ops, tables.unit
    overhead = set(tables.layers.loc[tables.layers["kind"] == "overhead", "layer"])
    parts = [
        "overhead" if layer in overhead else "portable" if backend == PORTABLE else "delegate"
        for layer, backend in zip(kernels["layer"], kernels["backend"])
    ]
    runtime = map(
        Span,
        kernels["name"],
        kernels["layer"],
        parts,
        kernels[f"start_{unit}"],
        kernels[f"et_{unit}"],
    )
    eager = map(
        Span, ops["name"], ops["layer"], ["torch"] * len(ops), ops["start_ms"], ops["torch_ms"]
    )
    return _in_sequence(list(runtime)), _in_sequence(list(eager))


def _in_sequence(found: list[Span]) -> list[Span]:
    """Starts and lengths are separate medians, so a span may seem to begin before the last one ends. It waits."""
    placed, end = [], 0.0
    for span in found:
        if known(span.length):
            start = span.start if span.start > end else end
            placed.append(Span(span.name, span.layer, span.part, start, span.length))
            end = start + span.length
    return placed


def placement(tables: Tables) -> str:
    """How far the start times can be trusted."""
    if tables.origin == ESTIMATE:
        return "Estimates are laid end to end, and kernels without one are left out."
    return "Each span is a median over runs." + f" {END_TO_END}" * (
        XNNPACK in set(tables.kernels["backend"])
    )


def timeline(tables: Tables) -> Chart:
    title = "Estimated timeline" if tables.summary["estimated"] else "Timeline of one run"
    runtime, eager = spans(tables)
    if not runtime:
        return Chart(title, why_untimed(tables))
    tracks = {"PyTorch": eager} if sources.side_by_side(tables) else {}
    tracks["ExecuTorch"] = runtime
    modules = dict(zip(tables.layers["layer"], tables.layers["module"]))
    boxes = [
        Box(
            *(span.part, span.start, level + 0.12, span.length, 0.76),
            tip=f"{span.layer or 'no layer'}\n{span.name}\n{duration(span.length, tables.unit)}",
            name=modules.get(span.layer, ""),
            pale=place % 2 == 1,
        )
        for level, track in enumerate(tracks.values())
        for place, span in enumerate(track)
    ]
    return Chart(
        title,
        caption=f"{placement(tables)} {sources.resolution(tables)}".strip(),
        x=axis(_time_label(tables), 0, max(box.x + box.width for box in boxes)),
        y=Axis("", 0, len(tracks), [(level + 0.5, name) for level, name in enumerate(tracks)]),
        legend=legend(tables, {box.colour for box in boxes}),
        boxes=boxes,
        inches=0.6 * len(tracks),
    )


def spread(tables: Tables, row: Row) -> Chart:
    """A layer's time in each traced run."""
    title = "Spread over runs"
    if tables.summary["estimated"]:
        return Chart(title, "An estimate has no runs.")
    part = max(row.parts, key=row.parts.__getitem__, default="delegate")
    series = {part: tables.run_times(row.layer)}
    if sources.side_by_side(tables):
        series["torch"] = tables.run_times(row.layer, "torch")
    dots = [
        Dot(colour, run, time, f"run {run}: {duration(time, tables.unit)}")
        for colour, times in series.items()
        for run, time in enumerate(times.tolist(), 1)
        if math.isfinite(time)
    ]
    if not dots:
        return Chart(title, "It has no timed kernel of its own, so there are no runs to show.")
    runs = int(max(dot.x for dot in dots))
    return Chart(
        title,
        x=axis(f"Run ({count(runs, 'traced run')})", 0.5, runs + 0.5, whole=True),
        y=axis(_time_label(tables), 0, 1.1 * max(dot.y for dot in dots)),
        legend=legend(tables, {dot.colour for dot in dots}),
        dots=dots,
        inches=1.6,
    )
