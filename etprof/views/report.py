"""The HTML report, and the summary that a notebook cell shows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from etprof.analysis.blocks import MANY_BLOCKS
from etprof.analysis.layers import total
from etprof.analysis.tables import Tables
from etprof.views import findings, gains, grids, markup, rows, sections, sources, verdict
from etprof.views.charts import accuracy, blocks, footprint, timing
from etprof.views.graph import levels
from etprof.views.rows import Row
from etprof.views.sections import Section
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


def overview(tables: Tables, table: Sequence[Row]) -> dict[str, Any]:
    """Return the template values for the overview in the cell, the explorer and the report."""
    return {
        "title": tables.title,
        "build": verdict.build(tables),
        "gains": gains.of(tables),
        "sentences": verdict.sentences(tables, table),
        "figures": verdict.headline(tables),
        "findings": findings.linked(tables),
        "source": sources.per_layer_source(tables),
        "costliest": timing.latency(tables, table, "layer", 1, _CELL_BARS),
        "methods": verdict.program(tables),
        "size": verdict.weights(tables),
        "has_layers": rows.has_layers(tables),
        "notes": tables.notes,
    }


def cell(tables: Tables) -> str:
    found = findings.with_figures(tables.findings, tables)
    return markup.render("cell.html", **overview(tables, rows.of(tables)) | {"findings": found})


def page(tables: Tables) -> str:
    table = rows.of(tables)
    values = overview(tables, table)
    return sections.page(values, sections.opening(values), sections_of(tables, table))


def sections_of(tables: Tables, table: Sequence[Row]) -> list[Section]:
    """`table` is `rows.of(tables)`. The explorer's lists of layers replace Modules and Layers."""
    return [
        sections.of_findings(partial(findings.linked, tables), findings.why_none(tables)),
        Section("Graph", partial(_graph, tables, table)),
        Section("Latency", partial(_latency, tables, table)),
        Section("Error", partial(error_section, tables, table)),
        Section("Timeline", lambda: markup.draw().chart(timing.timeline(tables))),
        Section("Modules", partial(_modules, tables, table), has_tab=False),
        Section("Layers", partial(_layers, tables), has_tab=False),
        Section("Memory", partial(_memory, tables, table)),
        Section("Program", partial(_program, tables)),
        sections.of_notes(tables.notes),
        sections.of_environment(tables.environment, grids.summary(tables)),
    ]


def _macros() -> Any:
    return markup.macros("report.html")


def _folded(tables: Tables, table: Sequence[Row]) -> list[Row]:
    """Return the rows with repeated blocks folded, or none if there are few blocks."""
    return rows.folded(table, tables.blocks) if tables.blocks.most_repeats >= MANY_BLOCKS else []


def _graph(tables: Tables, table: Sequence[Row]) -> str:
    return _macros().graph_and_detail(levels.for_page(tables, table, "graph"))


def _latency(tables: Tables, table: Sequence[Row]) -> str:
    depth, folded = rows.informative_depth(table), _folded(tables, table)
    groupings = ("module", "op", "category")
    return _macros().latency(
        costliest=timing.latency(tables, table, "layer", 1, _BARS),
        kinds=timing.latency(tables, folded, "layer", None, _BARS) if folded else None,
        rollups=[timing.latency(tables, table, by, depth, 8) for by in groupings],
    )


def error_section(tables: Tables, table: Sequence[Row]) -> str:
    trial_names = grids.headings(tables) if tables.summary["estimated"] else {}
    return markup.draw().chart(blocks.error(tables, table)) + _macros().error_details(
        outputs=grids.outputs(tables),
        sensitivity=accuracy.sensitivity(tables, _BARS),
        tradeoff=accuracy.tradeoff(tables),
        trials=grids.grid(tables.trials, trial_names),
        ranges=grids.grid(tables.quantization[_RANGES]),
    )


def _modules(tables: Tables, table: Sequence[Row]) -> str:
    return _macros().modules(
        tree=_tree(_top_level(table), "", total(row.time for row in table)),
        has_layers=rows.has_layers(tables),
        names=grids.headings(tables),
        unit=tables.unit,
        with_torch=sources.side_by_side(tables),
        with_errors=any(known(row.sqnr_db) for row in table),
    )


def _layers(tables: Tables) -> str:
    named = findings.by_layer(tables)
    return _macros().layer_tables(
        layers=grids.layers(tables),
        marks=[named.get(layer, []) for layer in tables.layers["layer"]],
        kernels=grids.grid(tables.kernels, grids.headings(tables), hide=grids.KERNEL_PLACES),
        has_layers=rows.has_layers(tables),
        resolution=sources.resolution(tables),
    )


def _memory(tables: Tables, table: Sequence[Row]) -> str:
    memory, folded = tables.memory, _folded(tables, table)
    at_peak = memory[memory["at_peak"]].sort_values("bytes", ascending=False, kind="stable")
    depth = None if folded else rows.informative_depth(table)
    return _macros().memory_use(
        resident=footprint.resident(tables),
        memory=footprint.memory(tables),
        at_peak=grids.grid(at_peak[_AT_PEAK]),
        weights=footprint.weights(tables, folded or table, depth, 8),
    )


def _program(tables: Tables) -> str:
    return _macros().program(verdict.program(tables), verdict.weights(tables))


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
