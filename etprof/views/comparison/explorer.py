"""The ipywidgets explorer of a comparison. Its panels are the report's HTML."""

from collections.abc import Callable, Sequence
from functools import cache

import ipywidgets as widgets

from etprof.analysis.comparison.tables import ComparisonTables
from etprof.views import markup
from etprof.views.comparison import charts, content, report
from etprof.views.explorer.browser import panel, styled
from etprof.views.wording import printable


def explore(
    comparison: ComparisonTables, explorer_of: Callable[[str], widgets.Widget]
) -> widgets.VBox:
    macros = markup.macros()

    def differences(name: str) -> widgets.Widget:
        return panel(macros.grid(content.differences(comparison, name)))

    overview = markup.render("comparison/overview.html", **report.overview(comparison))
    tradeoff = macros.panels(charts.tradeoff(comparison))
    pages = {
        "Overview": panel(f"{overview}{tradeoff}"),
        "Latency": panel(macros.bars(charts.latency(comparison, report.BARS))),
        "Error": panel(macros.chart(charts.error(comparison))),
    }
    if others := content.others(comparison):
        pages["Differences"] = _chooser(others, differences)
    if comparison.succeeded:
        pages["One variant"] = _chooser(list(comparison.succeeded), explorer_of)
    return styled(widgets.Tab(list(pages.values()), titles=tuple(pages)))


def _chooser(names: Sequence[str], make: Callable[[str], widgets.Widget]) -> widgets.VBox:
    """Each variant's page is made when it is first chosen."""
    options = [(printable(name), name) for name in names]
    choice = widgets.Dropdown(options=options, description="Variant")
    box, made = widgets.VBox(), cache(make)

    def show(_: object = None) -> None:
        box.children = choice, made(choice.value)

    choice.observe(show, "value")
    show()
    return box
