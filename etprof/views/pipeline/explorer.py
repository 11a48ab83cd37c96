"""The explorer for a pipeline. Each part's tab is built when it is first opened."""

from collections.abc import Callable, Mapping
from functools import partial

import ipywidgets as widgets

from etprof.analysis.pipeline.tables import PipelineTables
from etprof.views import markup
from etprof.views.explorer.frame import Explorer, Tabs, panel
from etprof.views.pipeline import charts, report


def explore(run: PipelineTables, parts: Mapping[str, Callable[[], widgets.Widget]]) -> Explorer:
    overview = markup.render("pipeline/overview.html", **report.overview(run))
    pages = {
        "Overview": partial(panel, overview),
        "Time by part": partial(panel, markup.draw().bars(charts.times(run))),
    }
    tabs = Tabs({**pages, **parts})
    return Explorer(partial(report.cell, run), tabs.bar, tabs.pages)
