"""A comparison's HTML report, and the summary that a notebook cell shows."""

from typing import Any

from etprof.analysis.comparison.tables import ComparisonTables
from etprof.analysis.words import count
from etprof.views import findings, grids, markup
from etprof.views.charts.shapes import Panels
from etprof.views.comparison import charts, content, graph, scaling
from etprof.views.report import SIGNATURE as SIGNATURE

BARS = 8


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
    others = content.others(comparison)
    differences = {name: content.differences(comparison, name) for name in others}
    graphs = {
        name: graph.for_page(comparison, name, differences[name], f"layers-{number}")
        for number, name in enumerate(others, 1)
    }
    return markup.render(
        "comparison/report.html",
        **overview(comparison),
        main_chart=main_chart(comparison),
        scaling=scaling.layer_grid(comparison.scaling_analysis),
        error=charts.error(comparison),
        latency=charts.latency(comparison, BARS),
        baseline=comparison.baseline,
        graphs=graphs,
        differences=differences,
        details={name: _details(comparison, name) for name in comparison.succeeded},
    )


def _details(comparison: ComparisonTables, name: str) -> dict[str, Any]:
    tables, run = comparison.succeeded[name], comparison.generations.get(name)
    return {
        "findings": findings.with_figures((run or tables).findings, tables),
        "summary": grids.pairs(run.summary) if run else grids.summary(tables),
        "environment": grids.pairs(tables.environment),
    }
