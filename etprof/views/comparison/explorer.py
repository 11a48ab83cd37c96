"""The ipywidgets explorer of a comparison. Its panels are the report's HTML."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import ipywidgets as widgets

from etprof.analysis.comparison.tables import ComparisonTables
from etprof.views import markup
from etprof.views.comparison import charts, content, graph, report, scaling
from etprof.views.explorer.frame import Explorer, Panel, Side, tabbed
from etprof.views.wording import printable


def explore(comparison: ComparisonTables, explorer_of: Callable[[str], widgets.Widget]) -> Explorer:
    draw = markup.draw()

    def differences(name: str) -> widgets.Widget:
        return Panel(markup.macros().grid(content.differences(comparison, name)))

    def changes(name: str) -> widgets.Widget:
        table = content.differences(comparison, name)
        side = Side(partial(graph.detail, table))
        drawn = markup.render("graph.html", graph=graph.for_page(comparison, name, table, "layers"))
        return side.beside(side.panel(drawn))

    overview = markup.render("comparison/overview.html", **report.overview(comparison))
    main_chart = draw.panels(report.main_chart(comparison))
    pages: dict[str, Callable[[], widgets.Widget]] = {
        "Overview": lambda: Panel(f"{overview}{main_chart}"),
        "Latency": lambda: Panel(draw.bars(charts.latency(comparison, report.BARS))),
        "Error": lambda: Panel(draw.chart(charts.error(comparison))),
    }
    if analysis := comparison.scaling_analysis:
        pages["Scaling"] = lambda: Panel(markup.macros().grid(scaling.layer_grid(analysis)))
    if others := content.others(comparison):
        pages["Graph"] = partial(_chooser, others, changes)
        pages["Differences"] = partial(_chooser, others, differences)
    if comparison.succeeded:
        pages["One variant"] = partial(_chooser, list(comparison.succeeded), explorer_of)
    return tabbed(partial(report.cell, comparison), pages)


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
