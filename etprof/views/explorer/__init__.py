"""The explorer of a profile.

Its panels are the report's HTML, which is quick to draw and follows the theme.
"""

from functools import partial

import ipywidgets as widgets

from etprof.analysis.tables import Tables
from etprof.views import markup, report, rows, sources
from etprof.views.explorer import detail
from etprof.views.explorer.browser import Browser, error_measure, latency_measure
from etprof.views.explorer.frame import Explorer, Panel, Parts, Side, Tabs, pages_of, set_visible
from etprof.views.graph import levels


def explore(tables: Tables, tensors: detail.Tensors) -> Explorer:
    return Explorer(partial(report.cell, tables), partial(_parts, tables, tensors))


def _parts(tables: Tables, tensors: detail.Tensors) -> Parts:
    table = rows.of(tables)
    side = Side(lambda number: detail.render(tables, table[number], tensors))

    def overview() -> widgets.Widget:
        return side.panel(markup.render("overview.html", **report.overview(tables, table)))

    def graph() -> widgets.Widget:
        drawn = levels.for_page(tables, table, "graph")
        return side.panel(markup.render("graph.html", graph=drawn))

    def latency() -> widgets.Widget:
        return Browser(tables, table, latency_measure(tables, table), side).box

    def error() -> widgets.Widget:
        parts = [side.panel(report.error_section(tables, table))]
        if any(row.has_error for row in table):
            parts.insert(0, Browser(tables, table, error_measure(table), side).box)
        return widgets.VBox(parts)

    source = Panel()

    def on_open(title: str) -> None:
        side.close()
        caption = sources.per_layer_source(tables)
        if title != "Timeline":  # the timeline's caption already says this
            caption += f" {sources.resolution(tables)}"
        source.value = markup.macros().caption(caption)
        set_visible(source, title in ("Latency", "Error", "Timeline"))

    interactive = {"graph": graph, "latency": latency, "error": error}
    pages = pages_of(overview, report.sections_of(tables, table), interactive)
    tabs = Tabs(pages, on_open)
    return tabs, [side.beside(tabs.pages), source]
