"""The ipywidgets explorer of a comparison. Its panels are the report's HTML."""

from collections.abc import Callable, Sequence
from functools import cache

import ipywidgets as widgets

from etprof.analysis.comparison.tables import ComparisonTables
from etprof.views import markup
from etprof.views.comparison import content, report
from etprof.views.explorer.browser import panel, styled
from etprof.views.wording import printable


def explore(
    comparison: ComparisonTables, explorer_of: Callable[[str], widgets.Widget]
) -> widgets.VBox:
    macros = markup.macros()

    def differences(name: str) -> widgets.Widget:
        return panel(macros.grid(content.differences(comparison, name)))

    overview = markup.render("comparison/overview.html", **report.overview(comparison))
    tradeoff = report.picture(comparison, "tradeoff", "Accuracy against time and size")
    pages = {
        "Overview": panel(f"{overview}{tradeoff}"),
        "Latency": panel(macros.bars(content.latency(comparison, report.BARS))),
        "Error": panel(report.picture(comparison, "error", "SQNR by layer")),
    }
    if others := content.others(comparison):
        pages["Differences"] = _chooser(others, differences)
    if comparison.succeeded:
        pages["One variant"] = _chooser(list(comparison.succeeded), explorer_of)
    return styled(widgets.Tab(list(pages.values()), titles=tuple(pages)))


def _chooser(names: Sequence[str], make: Callable[[str], widgets.Widget]) -> widgets.VBox:
    """Each variant's page is made when it is first chosen."""
    choice = widgets.Dropdown(
        options=[(printable(name), name) for name in names], description="Variant"
    )
    box, made = widgets.VBox(), cache(make)

    def show(_: object = None) -> None:
        box.children = choice, made(choice.value)

    choice.observe(show, "value")
    show()
    return box
