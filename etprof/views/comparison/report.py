"""A comparison's HTML report, and the summary that a notebook cell shows."""

import base64
from typing import Any

from markupsafe import Markup

from etprof.analysis.comparison.tables import ComparisonTables
from etprof.views import grids, markup
from etprof.views.comparison import content
from etprof.views.report import SIGNATURE as SIGNATURE
from etprof.views.wording import count

BARS = 8


def overview(comparison: ComparisonTables) -> dict[str, Any]:
    return {
        "title": comparison.title,
        "build": count(len(comparison.variants), "variant"),
        "main": content.main(comparison),
        "pytorch": content.pytorch(comparison),
        "failures": comparison.failures,
        "source": content.sources(comparison),
        "notes": comparison.notes,
    }


def cell(comparison: ComparisonTables) -> str:
    return markup.render("comparison/cell.html", **overview(comparison))


def page(comparison: ComparisonTables) -> str:
    return markup.render(
        "comparison/report.html",
        **overview(comparison),
        tradeoff=picture(
            comparison,
            "tradeoff",
            "Accuracy against time and size; the table above has the figures",
        ),
        error=picture(comparison, "error", "SQNR by layer; the tables below have the figures"),
        latency=content.latency(comparison, BARS),
        baseline=comparison.baseline,
        differences={
            name: content.differences(comparison, name) for name in content.others(comparison)
        },
        details={
            name: (
                each.findings.to_dict("records"),
                grids.summary(each),
                grids.pairs(each.environment),
            )
            for name, each in comparison.succeeded.items()
        },
    )


def picture(comparison: ComparisonTables, plot: str, description: str) -> Markup:
    """One of `comparison.plot`'s figures. matplotlib is imported only here, so that a cell does not wait for it."""
    from etprof.views import drawing
    from etprof.views.comparison.plots import Plots

    figure = getattr(Plots(comparison), plot)()
    tag = Markup(
        '<img style="width:100%;max-width:950px;border-radius:6px" alt="{}" src="data:image/png;base64,{}">'
    )
    return tag.format(description, base64.b64encode(drawing.png(figure, dpi=170)).decode())
