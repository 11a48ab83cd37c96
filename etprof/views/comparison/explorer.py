"""The ipywidgets explorer of a comparison. Its panels are the report's HTML."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import ipywidgets as widgets

from etprof.analysis.comparison.tables import ComparisonTables
from etprof.views import markup
from etprof.views.comparison import charts, content, report, scaling
from etprof.views.explorer.frame import Explorer, Tabs, panel
from etprof.views.wording import printable


def explore(comparison: ComparisonTables, explorer_of: Callable[[str], widgets.Widget]) -> Explorer:
    draw = markup.draw()

    def differences(name: str) -> widgets.Widget:
        return panel(markup.macros().grid(content.differences(comparison, name)))

    overview = markup.render("comparison/overview.html", **report.overview(comparison))
    main_chart = draw.panels(report.main_chart(comparison))
    pages: dict[str, Callable[[], widgets.Widget]] = {
        "Overview": lambda: panel(f"{overview}{main_chart}"),
        "Latency": lambda: panel(draw.bars(charts.latency(comparison, report.BARS))),
        "Error": lambda: panel(draw.chart(charts.error(comparison))),
    }
    if analysis := comparison.scaling_analysis:
        pages["Scaling"] = lambda: panel(markup.macros().grid(scaling.layer_grid(analysis)))
    if others := content.others(comparison):
        pages["Differences"] = partial(_chooser, others, differences)
    if comparison.succeeded:
        pages["One variant"] = partial(_chooser, list(comparison.succeeded), explorer_of)
    tabs = Tabs(pages)
    return Explorer(partial(report.cell, comparison), tabs.bar, tabs.pages)


def _chooser(names: Sequence[str], make: Callable[[str], widgets.Widget]) -> widgets.VBox:
    """Return a dropdown of variants. Each variant's page is built when it is first selected."""
    options = [(printable(name), name) for name in names]
    choice = widgets.Dropdown(options=options, description="Variant")
    box, made = widgets.VBox(), cache(make)

    def show(_: object = None) -> None:
        box.children = choice, made(choice.value)

    choice.observe(show, "value")
    show()
    return box
