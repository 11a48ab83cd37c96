"""The explorer for a language model."""

from collections.abc import Callable, Mapping
from functools import partial

import ipywidgets as widgets

from etprof.analysis.generation.tables import GenerationTables
from etprof.views import markup
from etprof.views.explorer.frame import Explorer, Panel, pages_of, tabbed
from etprof.views.generation import report


def explore(run: GenerationTables, phases: Mapping[str, Callable[[], widgets.Widget]]) -> Explorer:
    """`phases` has each phase's own explorer, by the phase's name."""
    overview = markup.render("generation/overview.html", **report.overview(run), answers=[])
    pages = pages_of(partial(Panel, overview), report.sections_of(run), phases)
    return tabbed(partial(report.cell, run), pages)
