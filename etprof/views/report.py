"""The HTML report, and the summary that a notebook cell shows."""

from collections.abc import Sequence
from typing import Any

from etprof.analysis.blocks import MANY_BLOCKS
from etprof.analysis.layers import total
from etprof.analysis.tables import Tables
from etprof.views import findings, gains, grids, markup, rows, sources, verdict
from etprof.views.charts import accuracy, blocks, footprint, timing
from etprof.views.graph import levels
from etprof.views.rows import Row
from etprof.views.wording import known

SIGNATURE = r'<meta name="generator" content="etprof">'

_BARS = 12
_CELL_BARS = 5
_RANGES = [
    "tensor",
    "low",
    "high",
    "seen_low",
    "seen_high",
    "levels_used",
    "levels",
    "clipped_pct",
    "sqnr_db",
    "scale",
    "zero_point",
    "shares_with",
]
_AT_PEAK = ["layer", "role", "bytes", "dtype", "shape", "first_use", "last_use"]


def overview(tables: Tables, table: Sequence[Row], top: int = _CELL_BARS) -> dict[str, Any]:
    """Return the template values for the overview in the cell, the explorer and the report."""
    return {
        "title": tables.title,
        "build": verdict.build(tables),
        "gains": gains.of(tables),
        "sentences": verdict.sentences(tables, table),
        "figures": verdict.headline(tables),
        "findings": findings.linked(tables),
        "source": sources.per_layer_source(tables),
        "costliest": timing.latency(tables, table, "layer", 1, top),
        "methods": verdict.program(tables),
        "size": verdict.weights(tables),
        "has_layers": rows.has_layers(tables),
        "notes": tables.notes,
    }


def cell(tables: Tables) -> str:
    found = findings.with_figures(tables.findings, tables)
    return markup.render("cell.html", **overview(tables, rows.of(tables)) | {"findings": found})


def page(tables: Tables) -> str:
    table, names = rows.of(tables), grids.headings(tables)
    depth, memory = rows.informative_depth(table), tables.memory
    at_peak = memory[memory["at_peak"]].sort_values("bytes", ascending=False, kind="stable")
    named = findings.by_layer(tables)
    trial_names = names if tables.summary["estimated"] else {}
    folded = rows.folded(table, tables.blocks) if tables.blocks.most_repeats >= MANY_BLOCKS else []
    return markup.render(
        "report.html",
        **overview(tables, table, _BARS),
        no_findings=findings.why_none(tables),
        graph=levels.for_page(tables, table, "graph"),
        marks=[named.get(layer, []) for layer in tables.layers["layer"]],
        rollups=[
            timing.latency(tables, table, by, depth, 8) for by in ("module", "op", "category")
        ],
        kinds=timing.latency(tables, folded, "layer", None, _BARS) if folded else None,
        timeline=timing.timeline(tables),
        error=blocks.error(tables, table),
        outputs=grids.outputs(tables),
        ranges=grids.grid(tables.quantization[_RANGES]),
        sensitivity=accuracy.sensitivity(tables, _BARS),
        tradeoff=accuracy.tradeoff(tables),
        trials=grids.grid(tables.trials, trial_names),
        tree=_tree(_top_level(table), "", total(row.time for row in table)),
        resolution=sources.resolution(tables),
        unit=tables.unit,
        names=names,
        with_torch=sources.side_by_side(tables),
        with_errors=any(known(row.sqnr_db) for row in table),
        layers=grids.layers(tables),
        kernels=grids.grid(tables.kernels, names, hide=grids.KERNEL_PLACES),
        resident=footprint.resident(tables),
        memory=footprint.memory(tables),
        at_peak=grids.grid(at_peak[_AT_PEAK]),
        weights=footprint.weights(tables, folded or table, None if folded else depth, 8),
        summary=grids.summary(tables),
        environment=grids.pairs(tables.environment),
    )


def _top_level(table: Sequence[Row]) -> list[Row]:
    """Return the first level of the module tree.

    The root module's own layers are grouped too, because a transformer has dozens of them and they
    would bury its submodules.
    """
    return [
        group if len(group.members) > 1 else group.members[0]
        for group in rows.grouped(table, "module")
    ]


def _tree(level: Sequence[Row], module: str, whole: float) -> list[dict[str, Any]]:
    """Build the nodes of the module tree. A module that takes most of the time starts expanded."""
    nodes = []
    for row in level:
        name = row.name
        if module and name.startswith(module):
            name = name.removeprefix(module).lstrip(". ")
        node = {
            "row": row,
            "name": name,
            "share": 100 * row.time / whole if whole > 0 else rows.NAN,
            "widths": {part: round(100 * time / whole, 2) for part, time in row.parts.items()},
            "open": row.time > whole / 2 and row.kind == "layer",
            "children": _tree(rows.children(row.members, row.module), row.module, whole),
        }
        nodes.append(node)
    return nodes
