"""The ipywidgets explorer.

Its panels are the report's HTML, which is quick to draw and follows the theme.
"""

import ipywidgets as widgets

from etprof.analysis.tables import Tables
from etprof.views import markup, report, rows, sources
from etprof.views.charts import blocks, timing
from etprof.views.explorer import detail
from etprof.views.explorer.browser import (
    Browser,
    error_measure,
    latency_measure,
    panel,
    set_visible,
    styled,
)


def explore(tables: Tables, tensors: detail.Tensors) -> widgets.VBox:
    table, macros = rows.of(tables), markup.macros()
    picked = panel("", "etprof-detail")

    def pick(row: rows.Row) -> None:
        picked.value = detail.render(tables, row, tensors)

    error = blocks.error(tables, table)
    pages = {
        "Overview": [panel(markup.render("overview.html", **report.overview(tables, table)))],
        "Latency": [Browser(tables, table, latency_measure(tables, table), pick).box],
        "Error": [panel(macros.chart(error))],
        "Timeline": [panel(macros.chart(timing.timeline(tables)))],
    }
    if not error.why:
        pages["Error"].append(Browser(tables, table, error_measure(table), pick).box)
    tabs = widgets.Tab([widgets.VBox(page) for page in pages.values()], titles=tuple(pages))
    caption = f"{sources.per_layer_source(tables)} {sources.resolution(tables)}"
    source = panel(macros.caption(caption))

    def turn(_: object = None) -> None:
        page = tabs.titles[tabs.selected_index or 0]
        set_visible(picked, page in ("Latency", "Error"))
        set_visible(source, page != "Overview")  # the overview states it itself

    tabs.observe(turn, "selected_index")
    turn()
    return styled(tabs, source, picked)
