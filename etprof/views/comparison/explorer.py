"""The ipywidgets explorer of a comparison. Its panels are the report's HTML."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import ipywidgets as widgets

from etprof.analysis.comparison.tables import ComparisonTables
from etprof.views import markup
from etprof.views.comparison import content, graph, report
from etprof.views.explorer.frame import Explorer, Panel, Side, pages_of, tabbed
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
    others = content.others(comparison)
    interactive = {
        "graph": partial(_chooser, others, changes),
        "differences": partial(_chooser, others, differences),
        "variants": partial(_chooser, list(comparison.succeeded), explorer_of),
    }
    first = partial(Panel, f"{overview}{main_chart}")
    pages = pages_of(first, report.sections_of(comparison), interactive)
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
