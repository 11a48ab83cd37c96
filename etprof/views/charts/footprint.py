"""Where the bytes go: the arena's plan, and the weights."""

import itertools
from collections.abc import Sequence

from etprof.analysis.memory import LEFT_OUT, live_bytes
from etprof.analysis.tables import Tables
from etprof.views import rows, verdict
from etprof.views.charts.shapes import Bar, Bars, Box, Chart, Line, axis
from etprof.views.rows import Row
from etprof.views.wording import shortened, show

_LABELLED_SHARE = 0.055  # of the axis: a thinner tensor's name would run into its neighbour's


def _unit(size: float) -> tuple[str, int]:
    return next(
        ((name, scale) for name, scale in (("MiB", 1 << 20), ("KiB", 1 << 10)) if size >= scale),
        ("bytes", 1),
    )


def memory(tables: Tables) -> Chart:
    """Each tensor is a box: across, the instructions that it lives for; up, its place in the arena."""
    title, table = "Planned memory", tables.memory
    if "sram_bytes" in tables.layers:
        return _sram(tables)
    if not tables.program:
        return Chart(title, "The memory plan is in the .pte, which was not given.")
    if not table["bytes"].sum():
        return Chart(title, f"The program plans no tensors. {LEFT_OUT}")
    sizes = (table["offset"] + table["bytes"]).groupby(table["memory"]).max()
    floors = dict(zip(sizes.index, itertools.accumulate(sizes, initial=0)))
    (unit, scale), totals = _unit(sizes.sum()), live_bytes(tables.measurement)
    boxes, margin, reach = [], [], 0.0
    for tensor in table.sort_values(["memory", "offset"], kind="stable").itertuples():
        name = tensor.layer or f"({tensor.role})"
        across, up = (
            min(0.002 * len(totals), 0.15),
            min(0.008 * sizes.sum(), tensor.bytes / 4),
        )  # gaps between boxes
        box = Box(
            "peak" if tensor.at_peak else "memory",
            *(tensor.first_use - 0.5, (floors[tensor.memory] + tensor.offset) / scale),
            *(tensor.last_use - tensor.first_use + 1 - across, (tensor.bytes - up) / scale),
            tip=f"{name}\n{tensor.dtype} {show('shape', tensor.shape)}, {show('bytes', tensor.bytes)}",
            name=name if tensor.bytes >= 1.5 * _LABELLED_SHARE * sizes.sum() else "",
        )
        boxes.append(box)
        if tensor.at_peak and tensor.bytes >= _LABELLED_SHARE * sizes.sum() and box.y >= reach:
            margin.append(
                (box.y + box.height / 2, f"{shortened(name, 44)} · {show('bytes', tensor.bytes)}")
            )
            reach = box.y + box.height
    steps = [
        (step + side, live / scale) for step, live in enumerate(totals) for side in (-0.5, 0.5)
    ]
    peak = f"At the peak, instruction {totals.index(max(totals))}, {show('bytes', max(totals))} are live"
    single = "The whole program is one instruction. " * (len(totals) == 1)
    return Chart(
        title,
        caption=f"{single}{peak} in an arena of {show('bytes', tables.summary['arena_bytes'])}. {LEFT_OUT}",
        x=axis("Instruction", -0.5, len(totals) - 0.5, whole=True),
        y=axis(f"Place in the arena ({unit})", 0, 1.05 * sizes.sum() / scale),
        legend={"peak": "Live at the peak"}
        | ({} if table["at_peak"].all() else {"memory": "Other tensors"})
        | {"local": "Total live"},
        lines=[Line("local", steps)],
        boxes=boxes,
        margin=margin,
        inches=1.4 if single else 3.0,
    )


def _sram(tables: Tables) -> Chart:
    """On an NPU the arena holds only what passes between partitions, so it is the SRAM that must fit."""
    used = tables.layers.dropna(subset="sram_bytes")
    summary, most = tables.summary, used["sram_bytes"].max()
    budget = summary.get("sram_budget") or 0
    unit, scale = _unit(max(most, budget))
    boxes = []
    for place, row in enumerate(used.itertuples()):
        tip = f"{row.layer}\n{show('bytes', row.sram_bytes)}"
        boxes.append(
            Box(
                "peak" if row.sram_bytes == most else "memory",
                place - 0.45,
                0,
                0.9,
                row.sram_bytes / scale,
                tip,
            )
        )
    worst = used.loc[used["sram_bytes"].idxmax(), "layer"]
    caption = (
        f"The most is in use at {worst}. The peak is {show('bytes', summary['sram_peak_bytes'])}"
    )
    caption += f", against a budget of {show('bytes', budget)}" * bool(budget)
    return Chart(
        "SRAM by layer (estimate)",
        caption=f"{caption}. The runtime's arena of {show('bytes', summary['arena_bytes'])} comes on top.",
        x=axis("Layers on the NPU, in run order", -0.5, len(used) - 0.5, whole=True),
        y=axis(f"SRAM in use ({unit})", 0, 1.1 * max(most, budget) / scale),
        legend={"peak": "At the peak", "memory": "Other layers"}
        | ({"local": "Budget"} if budget else {}),
        lines=[Line("local", [(-0.5, budget / scale), (len(used) - 0.5, budget / scale)])]
        * bool(budget),
        boxes=boxes,
    )


def weights(tables: Tables, table: Sequence[Row], depth: int | None, top: int | None) -> Bars:
    title = "Weights by module"
    groups = [
        row
        for row in rows.ranked(rows.grouped(table, "module", depth), "weight_bytes")
        if row.weight_bytes > 0
    ]
    if not groups:
        why = (
            "No layer reads a weight."
            if tables.measurement.calls
            else "Without an ETRecord there are no modules."
        )
        return Bars(title, f"{why} {verdict.weights(tables)}".strip())
    whole, shown = sum(row.weight_bytes for row in groups), groups[:top]
    unit, scale = _unit(groups[0].weight_bytes)
    drawn = []
    for row in shown:
        text = f"{show('bytes', row.weight_bytes)} · {show('pct', 100 * row.weight_bytes / whole)}"
        drawn.append((row.name, [Bar({"memory": row.weight_bytes / scale}, text)]))
    some = f" Not shown: {len(groups) - len(shown):,} more." * (len(shown) < len(groups))
    caption = f"These are the float model's weights, {show('bytes', whole)} in all.{some} {verdict.weights(tables)}"
    return Bars(title, "", caption.strip(), f"Float weights ({unit})", {}, drawn)
