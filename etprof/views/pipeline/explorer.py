"""The explorer for a pipeline."""

from collections.abc import Callable, Mapping
from functools import partial

import ipywidgets as widgets

from etprof.analysis.pipeline.tables import PipelineTables
from etprof.views import markup
from etprof.views.explorer.frame import Explorer, Panel, pages_of, tabbed
from etprof.views.pipeline import report


def explore(run: PipelineTables, parts: Mapping[str, Callable[[], widgets.Widget]]) -> Explorer:
    overview = markup.render("pipeline/overview.html", **report.overview(run))
    interactive = {anchor: parts[name] for name, anchor in report.anchors(run).items()}
    pages = pages_of(partial(Panel, overview), report.sections_of(run), interactive)
    return tabbed(partial(report.cell, run), pages)
