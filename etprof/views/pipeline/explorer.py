"""The explorer for a pipeline. Each part's tab is built when it is first opened."""

from collections.abc import Callable, Mapping
from functools import partial

import ipywidgets as widgets

from etprof.analysis.pipeline.tables import PipelineTables
from etprof.views import markup
from etprof.views.explorer.frame import Explorer, Panel, tabbed
from etprof.views.pipeline import charts, report


def explore(run: PipelineTables, parts: Mapping[str, Callable[[], widgets.Widget]]) -> Explorer:
    overview = markup.render("pipeline/overview.html", **report.overview(run))
    pages = {
        "Overview": partial(Panel, overview),
        "Time by part": partial(Panel, markup.draw().bars(charts.times(run))),
    }
    return tabbed(partial(report.cell, run), {**pages, **parts})
