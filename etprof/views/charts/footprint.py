"""Charts of memory use: the planned arena, the measured peak, an NPU's SRAM, and the weights."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from etprof.analysis.memory import LEFT_OUT, live_bytes
from etprof.analysis.tables import Tables
from etprof.views import rows, verdict
from etprof.views.charts.shapes import Bar, Bars, Box, Chart, Line, axis, legend_for, named_axis
from etprof.views.rows import Row
from etprof.views.wording import shortened, show

# A tensor that takes less of the y axis than this gets no label, because labels would overlap.
_LABELLED_SHARE = 0.055
_MEMORY_LEGEND = {"peak": "Live at the peak", "memory": "Other tensors"}


def _unit(size: float) -> tuple[str, int]:
    for name, scale in (("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return name, scale
    return "bytes", 1


def memory(tables: Tables) -> Chart:
    """Draw each planned tensor as a box: x is its lifetime in instructions, y its arena offset."""
    title, table = "Planned memory", tables.memory
    if "sram_bytes" in tables.layers:
        return _sram(tables)
    if not tables.program:
        return Chart(title, "The memory plan is in the .pte, which was not given.")
    if not table["bytes"].sum():
        return Chart(title, f"The program plans no tensors. {LEFT_OUT}")

    # A program may have several memory regions. The chart stacks them.
    sizes = (table["offset"] + table["bytes"]).groupby(table["memory"]).max()
    floors = dict(zip(sizes.index, itertools.accumulate(sizes, initial=0)))
    whole, live = sizes.sum(), live_bytes(tables.measurement)
    unit, scale = _unit(whole)
    boxes, margin, labelled_up_to = [], [], 0.0
    for tensor in table.sort_values(["memory", "offset"], kind="stable").itertuples():
        name, size = tensor.layer or f"({tensor.role})", show("bytes", tensor.bytes)
        gap_across, gap_up = min(0.002 * len(live), 0.15), min(0.008 * whole, tensor.bytes / 4)
        box = Box(
            colour="peak" if tensor.at_peak else "memory",
            x=tensor.first_use - 0.5,
            y=(floors[tensor.memory] + tensor.offset) / scale,
            width=tensor.last_use - tensor.first_use + 1 - gap_across,
            height=(tensor.bytes - gap_up) / scale,
            tip=f"{name}\n{tensor.dtype} {show('shape', tensor.shape)}, {size}",
            name=name if tensor.bytes >= 1.5 * _LABELLED_SHARE * whole else "",
        )
        boxes.append(box)
        if tensor.at_peak and tensor.bytes >= _LABELLED_SHARE * whole and box.y >= labelled_up_to:
            margin.append((box.y + box.height / 2, f"{shortened(name, 44)} · {size}"))
            labelled_up_to = box.y + box.height

    steps = [(step + side, held / scale) for step, held in enumerate(live) for side in (-0.5, 0.5)]
    caption = (
        f"At the peak, instruction {live.index(max(live))}, {show('bytes', max(live))} are live "
        f"in an arena of {show('bytes', tables.summary['arena_bytes'])}. {LEFT_OUT}"
    )
    if scratch := tables.summary["scratch_bytes"]:
        total = show("bytes", tables.summary["ram_bytes"])
        caption += f" With a delegate's scratch of {show('bytes', scratch)}, the RAM is {total}."
    if len(live) == 1:
        caption = f"The whole program is one instruction. {caption}"
    return Chart(
        title,
        caption=caption,
        legend=legend_for(boxes, _MEMORY_LEGEND) | {"local": "Total live"},
        x=axis("Instruction", -0.5, len(live) - 0.5, whole=True),
        y=axis(f"Offset in the arena ({unit})", 0, 1.05 * whole / scale),
        lines=[Line("local", steps)],
        boxes=boxes,
        margin=margin,
        inches=1.4 if len(live) == 1 else 3.0,
    )


def resident(tables: Tables) -> Bars:
    """Chart the measured peak memory next to the weight and arena sizes from the .pte."""
    title, summary = "Peak memory", tables.summary
    peak = summary["peak_rss_bytes"]
    if not peak > 0:
        return Bars(title, "The program's peak memory was not measured.")
    sizes = {
        "Added to the process": ("peak", peak),
        "Weights in the .pte": ("memory", summary["weight_bytes"]),
        "Planned arena": ("memory", summary["arena_bytes"]),
    }
    unit, scale = _unit(max(size for _, size in sizes.values()))
    caption = (
        f"{describe_peak(tables)} That includes the arena, the weights as the backend packs them, "
        "its workspace, and the code that was paged in."
    )
    return Bars(title, caption=caption, label=f"Memory ({unit})", rows=size_bars(sizes, scale))


def size_bars(sizes: dict[str, tuple[str, float]], scale: int) -> list[tuple[str, list[Bar]]]:
    """Make one bar for each named pair of colour and bytes. `scale` is the bytes per axis unit."""
    return [
        (name, [Bar({colour: size / scale}, show("bytes", size))])
        for name, (colour, size) in sizes.items()
    ]


def peak_and_plan(tables: Tables) -> Chart:
    """Return the memory plan's chart, with the measured peak in its title and caption.

    The planned arena is often only a small part of that peak.
    """
    chart, peak = memory(tables), tables.summary["peak_rss_bytes"]
    if not peak > 0:
        return chart
    title = f"Peak memory {show('bytes', peak)}, and the planned arena in it"
    return replace(chart, title=title, caption=f"{describe_peak(tables)} {chart.caption}")


def describe_peak(tables: Tables) -> str:
    peak, device = tables.summary["peak_rss_bytes"], tables.measurement.device
    where = device.address if device else "this machine"
    if device and device.emulated:
        where += ", with the emulator's own memory"
    return f"Loading and running added at most {show('bytes', peak)} to the process, on {where}."


def _sram(tables: Tables) -> Chart:
    """Chart an NPU's SRAM use by layer.

    SRAM is the limit that matters on an NPU, where the arena holds only the tensors that pass
    between partitions.
    """
    used, summary = tables.layers.dropna(subset="sram_bytes"), tables.summary
    worst = used.loc[used["sram_bytes"].idxmax()]
    most, budget = worst["sram_bytes"], summary.get("sram_budget") or 0
    peak = summary["sram_peak_bytes"]
    highest = max(most, peak, budget)
    unit, scale = _unit(highest)
    boxes = []
    for place, row in enumerate(used.itertuples()):
        colour = "peak" if row.sram_bytes == most else "memory"
        tip = f"{row.layer}\n{show('bytes', row.sram_bytes)}"
        boxes.append(Box(colour, place - 0.45, 0, 0.9, row.sram_bytes / scale, tip))

    x = named_axis([shortened(layer, 28) for layer in used["layer"]], most=48)
    legend = {"peak": "Layer with the most SRAM", "memory": "Other layers"}
    legend["torch"] = f"Peak: {show('bytes', peak)}"
    lines = [Line("torch", [(x.low, peak / scale), (x.high, peak / scale)])]
    if budget:
        legend["local"] = f"Budget: {show('bytes', budget)}"
        lines.append(Line("local", [(x.low, budget / scale), (x.high, budget / scale)], True))
    caption = f"SRAM use is highest at {worst['layer']}."
    if peak > most:
        caption += " The peak is the whole block that the compiler reserves, so it must fit."
    arena = show("bytes", summary["arena_bytes"])
    return Chart(
        "SRAM by layer (estimate)",
        caption=f"{caption} The runtime's arena of {arena} is additional.",
        legend=legend,
        x=x,
        y=axis(f"SRAM in use ({unit})", 0, 1.1 * highest / scale),
        lines=lines,
        boxes=boxes,
    )


def weights(tables: Tables, table: Sequence[Row], depth: int | None, top: int | None) -> Bars:
    title = "Weights by module"
    groups = rows.ranked(rows.grouped(table, "module", depth), "weight_bytes")
    groups = [row for row in groups if row.weight_bytes > 0]
    if not groups:
        why = "Without an ETRecord there are no modules."
        if tables.measurement.calls:
            why = "No layer reads a weight."
        return Bars(title, f"{why} {verdict.weights(tables)}".strip())
    whole, shown = sum(row.weight_bytes for row in groups), groups[:top]
    unit, scale = _unit(groups[0].weight_bytes)
    drawn = []
    for row in shown:
        text = f"{show('bytes', row.weight_bytes)} · {show('pct', 100 * row.weight_bytes / whole)}"
        drawn.append((row.name, [Bar({"memory": row.weight_bytes / scale}, text)]))
    caption = f"These are the float model's weights, {show('bytes', whole)} in all."
    if hidden := len(groups) - len(shown):
        caption += f" Not shown: {hidden:,} more."
    caption = f"{caption} {verdict.weights(tables)}".strip()
    return Bars(title, caption=caption, label=f"Float weights ({unit})", rows=drawn)
