"""Charts of time: latency bars, the timeline, and how one layer's time varies between runs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from etprof.analysis.layers import UNACCOUNTED, total
from etprof.analysis.tables import Tables
from etprof.analysis.words import count
from etprof.records.measurement import ESTIMATE
from etprof.records.program import PORTABLE
from etprof.views import rows, sources
from etprof.views.charts.shapes import Axis, Bar, Bars, Box, Chart, Dot, axis
from etprof.views.rows import Row
from etprof.views.wording import MISSING, duration, known, show

_PARTS = {
    "delegate": "ExecuTorch: in a delegate",
    "portable": "ExecuTorch: portable kernel",
    "overhead": "ExecuTorch: overhead",
}


@dataclass(frozen=True)
class Span:
    """A kernel or a PyTorch operator, in a typical run."""

    name: str
    layer: str
    part: str
    start: float
    length: float


def legend(tables: Tables, colours: set[str]) -> dict[str, str]:
    names = _PARTS | {"torch": sources.torch_label(tables)}
    return {colour: name for colour, name in names.items() if colour in colours}


def why_untimed(tables: Tables) -> str:
    if tables.measurement.timings.get("et"):
        return "The program ran without a trace, so there are no per-layer times."
    return "The program was not run, so there are no times."


def _time_label(tables: Tables) -> str:
    return f"{'Estimated time' if tables.summary['estimated'] else 'Time'} ({tables.unit})"


def bars(tables: Tables, row: Row, whole: float) -> list[Bar]:
    """Return a row's ExecuTorch bar, and its PyTorch bar if the two times are comparable."""
    text = row.time_text(tables.unit)
    if known(row.time) and whole > 0:
        text += f" · {show('pct', 100 * row.time / whole)}"
    if known(row.gmacs_per_s):
        text += f" · {show('gmacs_per_s', row.gmacs_per_s)}"
    found = [Bar(row.parts, text)]
    if sources.side_by_side(tables):
        if known(row.torch_ms):
            found.append(Bar({"torch": row.torch_ms}, show("ms", row.torch_ms)))
        elif row.kind not in ("overhead", "unmatched", "partition"):
            found.append(Bar({}, MISSING))
    return found


def latency(
    tables: Tables, table: Sequence[Row], by: str, depth: int | None, top: int | None
) -> Bars:
    groups = rows.ranked(rows.ranked(rows.grouped(table, by, depth), "torch_ms"), "time")
    nouns = {"op": "operator", "layer": "layer" if rows.has_layers(tables) else "kernel"}
    measure = "Estimated latency" if tables.summary["estimated"] else "Latency"
    title = f"{measure} by {nouns.get(by, by)}"
    if by in ("layer", "module") and any(row.alias and row.kind == "layer" for row in table):
        title += ", with all blocks summed"
    whole = total(row.time for row in table)
    if not known(whole):
        return Bars(title, why_untimed(tables))
    if by == "module" and not rows.has_layers(tables):
        why = "No kernel is tied to a module. That needs the program's ETRecord and its .pte."
        return Bars(title, why)

    shown = groups[:top]
    remarks = []
    if any(row.time == 0 and row.layer != UNACCOUNTED for row in shown):
        remarks.append(sources.resolution(tables))
    remarks.append(_not_shown(tables, groups[len(shown) :], whole))
    if by != "module":
        remarks.append(_only_in_pytorch(tables, table))
    drawn = [(row.name, bars(tables, row, whole)) for row in shown]
    colours = {colour for _, pair in drawn for bar in pair for colour in bar.parts}
    return Bars(
        title,
        caption=" ".join(filter(None, remarks)),
        legend=legend(tables, colours),
        label=_time_label(tables),
        rows=drawn,
    )


def _not_shown(tables: Tables, hidden: Sequence[Row], whole: float) -> str:
    rest = rows.merged("", hidden)
    if not rest.time > 0:
        return ""
    share = show("pct", 100 * rest.time / whole)
    text = f"Not shown: {len(hidden):,} more, with {rest.time_text(tables.unit)} ({share})"
    if sources.side_by_side(tables) and rest.torch_ms > 0:
        text += f", and {show('ms', rest.torch_ms)} in PyTorch"
    return f"{text}."


def _only_in_pytorch(tables: Tables, table: Sequence[Row]) -> str:
    loose = rows.ranked((row for row in table if row.kind == "eager"), "torch_ms")
    spent = total(row.torch_ms for row in loose)
    if sources.side_by_side(tables) and spent > 0.02 * total(row.torch_ms for row in table):
        return (
            f"PyTorch spends {show('ms', spent)} in operators that belong to no layer, "
            f"such as {loose[0].op}; group by module to compare those."
        )
    return ""


def runtime_spans(tables: Tables) -> list[Span]:
    """Return the runtime's kernels as spans, in `tables.unit`."""
    overhead = set(tables.layers.loc[tables.layers["kind"] == "overhead", "layer"])
    spans = []
    for kernel in tables.kernels.to_dict("records"):
        part = "portable" if kernel["backend"] == PORTABLE else "delegate"
        if kernel["layer"] in overhead:
            part = "overhead"
        start, length = kernel[f"start_{tables.unit}"], kernel[f"et_{tables.unit}"]
        spans.append(Span(kernel["name"], kernel["layer"], part, start, length))
    return _in_sequence(spans)


def torch_spans(tables: Tables) -> list[Span]:
    """Return PyTorch's operators as spans, in milliseconds."""
    ops = tables.torch_ops.itertuples()
    return _in_sequence(Span(op.name, op.layer, "torch", op.start_ms, op.torch_ms) for op in ops)


def _in_sequence(spans: Iterable[Span]) -> list[Span]:
    """Move each span so that it starts no earlier than the end of the previous one.

    Start times and durations are separate medians, so without this the spans could overlap.
    """
    placed, end = [], 0.0
    for span in spans:
        if known(span.length):
            start = span.start if span.start > end else end  # a NaN start also becomes `end`
            placed.append(replace(span, start=start))
            end = start + span.length
    return placed


def placement(tables: Tables) -> str:
    """Explain how the timeline's start times were obtained."""
    if tables.origin == ESTIMATE:
        return "Estimates are laid end to end, and kernels without one are left out."
    text = "Each span is a median over runs."
    for name in sources.without_starts(tables):
        text += f" {name} reports only durations, so its kernels' start times are laid end to end."
    if sources.has_other_clock(tables):
        text += " A kernel that was timed on another clock follows the one before it."
    return text


def timeline(tables: Tables) -> Chart:
    title = "Estimated timeline" if tables.summary["estimated"] else "Timeline of one run"
    runtime = runtime_spans(tables)
    if not runtime:
        return Chart(title, why_untimed(tables))
    tracks = {"PyTorch": torch_spans(tables)} if sources.side_by_side(tables) else {}
    tracks["ExecuTorch"] = runtime
    modules = dict(zip(tables.layers["layer"], tables.layers["module"]))
    boxes = []
    for level, track in enumerate(tracks.values()):
        for place, span in enumerate(track):
            tip = f"{span.layer or 'no layer'}\n{span.name}\n{duration(span.length, tables.unit)}"
            name, pale = modules.get(span.layer, ""), place % 2 == 1
            boxes.append(
                Box(span.part, span.start, level + 0.12, span.length, 0.76, tip, name, pale)
            )
    return Chart(
        title,
        caption=f"{placement(tables)} {sources.resolution(tables)}".strip(),
        legend=legend(tables, {box.colour for box in boxes}),
        x=axis(_time_label(tables), 0, max(box.x + box.width for box in boxes)),
        y=Axis("", 0, len(tracks), [(level + 0.5, name) for level, name in enumerate(tracks)]),
        boxes=boxes,
        inches=0.6 * len(tracks),
    )


def spread(tables: Tables, row: Row) -> Chart:
    """Chart a layer's time in each traced run."""
    title = "Spread over runs"
    if tables.summary["estimated"]:
        return Chart(title, "The time is an estimate, so there are no runs to show.")
    main_part = max(row.parts, key=lambda part: row.parts[part], default="delegate")
    series = {main_part: tables.run_times(row.layer)}
    if sources.side_by_side(tables):
        series["torch"] = tables.run_times(row.layer, "torch")
    dots = [
        Dot(colour, run, time, f"run {run}: {duration(time, tables.unit)}")
        for colour, times in series.items()
        for run, time in enumerate(times.tolist(), 1)
        if math.isfinite(time)
    ]
    if not dots:
        return Chart(title, "This layer has no timed kernel, so there are no runs to show.")
    runs = int(max(dot.x for dot in dots))
    return Chart(
        title,
        legend=legend(tables, {dot.colour for dot in dots}),
        x=axis(f"Run ({count(runs, 'traced run')})", 0.5, runs + 0.5, whole=True),
        y=axis(_time_label(tables), 0, 1.1 * max(dot.y for dot in dots)),
        dots=dots,
        inches=1.6,
    )
