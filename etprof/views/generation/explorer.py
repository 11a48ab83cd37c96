"""The explorer for a language model. Each phase's tab is built when it is first opened."""

from collections.abc import Callable, Mapping
from functools import partial

import ipywidgets as widgets

from etprof.analysis.generation.tables import GenerationTables
from etprof.views import markup
from etprof.views.explorer.frame import Explorer, Panel, tabbed
from etprof.views.generation import charts, report


def explore(run: GenerationTables, phases: Mapping[str, Callable[[], widgets.Widget]]) -> Explorer:
    draw = markup.draw()
    overview = markup.render("generation/overview.html", **report.overview(run), answers=[])
    answers = markup.render("generation/answers.html", answers=report.answers(run))
    speed = draw.chart(charts.steps(run)) + draw.bars(charts.memory(run))
    pages = {
        "Overview": partial(Panel, overview),
        "Answers": partial(Panel, f"{draw.chart(charts.divergence(run))}{answers}"),
        "Steps and memory": partial(Panel, speed),
    }
    return tabbed(partial(report.cell, run), {**pages, **phases})
