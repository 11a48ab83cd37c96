"""A comparison's HTML report, and the summary that a notebook cell shows."""

from functools import cache, partial
from typing import Any

from etprof.analysis.comparison.tables import ComparisonTables
from etprof.analysis.words import count
from etprof.views import findings, grids, markup, sections
from etprof.views.charts.shapes import Panels
from etprof.views.comparison import charts, content, graph, scaling
from etprof.views.report import SIGNATURE as SIGNATURE
from etprof.views.sections import Section

_BARS = 8


def overview(comparison: ComparisonTables) -> dict[str, Any]:
    return {
        "title": comparison.title,
        "build": count(len(comparison.variants), "variant"),
        "ruined": content.ruined(comparison),
        "conclusions": comparison.findings.to_dict("records"),
        "findings": content.findings(comparison),
        "main": content.main(comparison),
        "pytorch": content.pytorch(comparison),
        "failures": comparison.failures,
        "source": content.sources(comparison),
        "notes": comparison.notes,
    }


def main_chart(comparison: ComparisonTables) -> Panels:
    return scaling.chart(comparison) if comparison.scaling_analysis else charts.tradeoff(comparison)


def cell(comparison: ComparisonTables) -> str:
    return markup.render("comparison/cell.html", **overview(comparison))


def page(comparison: ComparisonTables) -> str:
    values = overview(comparison)
    tables = markup.render("comparison/tables.html", **values)
    opening = f"{tables}{markup.draw().panels(main_chart(comparison))}"
    return sections.page(values, opening, sections_of(comparison))


def sections_of(comparison: ComparisonTables) -> list[Section]:
    macros, draw = markup.macros("comparison/report.html"), markup.draw()
    others, baseline = content.others(comparison), comparison.baseline
    differences = cache(partial(content.differences, comparison))

    def graphs() -> str:
        drawn = {
            name: graph.for_page(comparison, name, differences(name), f"layers-{number}")
            for number, name in enumerate(others, 1)
        }
        return macros.changed_graphs(drawn, baseline)

    def layers() -> str:
        return macros.changed_layers({name: differences(name) for name in others}, baseline)

    def variants() -> str:
        return macros.variants({name: _details(comparison, name) for name in comparison.succeeded})

    found = []
    if analysis := comparison.scaling_analysis:
        table = scaling.layer_grid(analysis)
        if table.rows:
            found.append(Section("Scaling", partial(markup.macros().grid, table, "scaling-table")))
    if others:
        found.append(Section("Graph", graphs))
    found.append(Section("Latency", lambda: draw.bars(charts.latency(comparison, _BARS))))
    found.append(Section("Error", lambda: draw.chart(charts.error(comparison))))
    if others:
        found.append(Section("Differences", layers))
    if comparison.succeeded:
        found.append(Section("Variants", variants))
    return [*found, sections.of_notes(comparison.notes)]


def _details(comparison: ComparisonTables, name: str) -> dict[str, Any]:
    tables, run = comparison.succeeded[name], comparison.generations.get(name)
    return {
        "findings": findings.with_figures((run or tables).findings, tables),
        "summary": grids.pairs(run.summary) if run else grids.summary(tables),
        "environment": grids.pairs(tables.environment),
    }
