"""A language model's explorer. A phase's own is made when its tab is first opened."""

from collections.abc import Callable, Mapping

import ipywidgets as widgets

from etprof.analysis.generation.tables import GenerationTables
from etprof.views import markup
from etprof.views.explorer.browser import panel, styled
from etprof.views.generation import charts, report


def explore(
    run: GenerationTables, phases: Mapping[str, Callable[[], widgets.Widget]]
) -> widgets.VBox:
    macros = markup.macros()
    overview = markup.render("generation/overview.html", **report.overview(run), answers=[])
    answers = markup.render("generation/answers.html", answers=report.answers(run))
    pages = {
        "Overview": [panel(overview)],
        "Answers": [panel(macros.chart(charts.divergence(run))), panel(answers)],
        "Steps and memory": [
            panel(macros.chart(charts.steps(run))),
            panel(macros.bars(charts.memory(run))),
        ],
        **{name: [] for name in phases},
    }
    tabs = widgets.Tab([widgets.VBox(page) for page in pages.values()], titles=tuple(pages))

    def fill(_: object) -> None:
        opened = tabs.selected_index or 0
        if not tabs.children[opened].children:
            tabs.children[opened].children = [phases[tabs.titles[opened]]()]

    tabs.observe(fill, "selected_index")
    return styled(tabs)
