"""The explorer of a profile.

Its panels are the report's HTML, which is quick to draw and follows the theme.
"""

from functools import partial

import ipywidgets as widgets

from etprof.analysis.tables import Tables
from etprof.views import markup, report, rows, sources
from etprof.views.charts import blocks, timing
from etprof.views.explorer import detail
from etprof.views.explorer.browser import Browser, error_measure, latency_measure
from etprof.views.explorer.frame import Explorer, Panel, Side, Tabs, set_visible
from etprof.views.graph import levels


def explore(tables: Tables, tensors: detail.Tensors) -> Explorer:
    return Explorer(partial(report.cell, tables), partial(_parts, tables, tensors))


def _parts(tables: Tables, tensors: detail.Tensors) -> list[widgets.Widget]:
    table, draw = rows.of(tables), markup.draw()
    side = Side(lambda number: detail.render(tables, table[number], tensors))

    def overview() -> widgets.Widget:
        return side.panel(markup.render("overview.html", **report.overview(tables, table)))

    def graph() -> widgets.Widget:
        drawn = levels.for_page(tables, table, "graph")
        return side.panel(markup.render("graph.html", graph=drawn))

    def latency() -> widgets.Widget:
        return Browser(tables, table, latency_measure(tables, table), side).box

    def error() -> widgets.Widget:
        chart = blocks.error(tables, table)
        parts = [side.panel(draw.chart(chart))]
        if not chart.why:
            parts.insert(0, Browser(tables, table, error_measure(table), side).box)
        return widgets.VBox(parts)

    def timeline() -> widgets.Widget:
        return Panel(draw.chart(timing.timeline(tables)))

    source = Panel()

    def on_open(title: str) -> None:
        side.close()
        caption = sources.per_layer_source(tables)
        if title != "Timeline":  # the timeline's caption already says this
            caption += f" {sources.resolution(tables)}"
        source.value = markup.macros().caption(caption)
        set_visible(source, title not in ("Overview", "Graph"))  # those pages show their own

    pages = {
        "Overview": overview,
        "Graph": graph,
        "Latency": latency,
        "Error": error,
        "Timeline": timeline,
    }
    tabs = Tabs(pages, on_open)
    for title in pages:  # build every tab now, so that clicks respond at once
        tabs.make(title)
    return [tabs.bar, side.beside(tabs.pages), source]
