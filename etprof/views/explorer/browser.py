"""A list of layers to group, search, sort and drill into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ipywidgets as widgets

from etprof.analysis.layers import total
from etprof.analysis.tables import Tables
from etprof.views import markup, rows
from etprof.views.charts import accuracy, timing
from etprof.views.charts.shapes import Bar
from etprof.views.rows import Row
from etprof.views.wording import known, pathless, printable

PAGE = 10  # each row is a few widgets, and the browser slows with their number; so a page of them is reused
_GROUPINGS = {"Layer": "layer", "Module": "module", "Operator": "op", "Category": "category"}
_ORDERS: dict[str, Callable[[Sequence[Row]], list[Row]]] = {
    "ExecuTorch time": partial(rows.ranked, key="time"),
    "PyTorch time": partial(rows.ranked, key="torch_ms"),
    "Lowest local SQNR": partial(rows.ranked, key="local_sqnr_db", descending=False),
    "Largest SQNR drop": partial(rows.ranked, key="sqnr_drop_db"),
    "Lowest SQNR": partial(rows.ranked, key="sqnr_db", descending=False),
    "Run order": list,
    "Name": partial(sorted, key=lambda row: row.name),
}


@dataclass(frozen=True)
class Measure:
    """What a browser's bars show."""

    name: str
    order: str
    legend: dict[str, str]
    bars: Callable[[Row], list[Bar]]
    keeps: Callable[[Row], bool] = lambda row: True
    remark: str = ""  # on how a group's bars are made


def latency_measure(tables: Tables, table: Sequence[Row]) -> Measure:
    whole = total(row.time for row in table)
    bars = partial(timing.bars, tables, whole=whole)
    colours = {colour for row in table for bar in bars(row) for colour in bar.parts}
    return Measure("latency", "ExecuTorch time", timing.legend(tables, colours), bars)


def error_measure(table: Sequence[Row]) -> Measure:
    ceiling = accuracy.ceiling(value for row in table for value in (row.sqnr_db, row.local_sqnr_db))
    return Measure(
        "error",
        "Lowest local SQNR",
        accuracy.ERROR_LEGEND,
        partial(accuracy.error_bars, ceiling=ceiling),
        lambda row: known(row.sqnr_db) or known(row.local_sqnr_db),
        "A group shows the worst of its layers.",
    )


def panel(html: str, *classes: str) -> widgets.HTML:
    widget = widgets.HTML(html)
    for name in ("etprof", "mathjax_ignore", *classes):
        widget.add_class(name)
    return widget


def styled(*parts: widgets.Widget) -> widgets.VBox:
    """The outermost box of an explorer, which carries the style sheets."""
    style = "".join(map(markup.asset, ("parts.css", "charts.css", "explorer.css")))
    sheet = widgets.HTML(f"<style>{style}</style>", layout={"display": "none"})
    return widgets.VBox([sheet, *parts]).add_class("etprof-explorer")


class Browser:
    """Names go only on buttons and in escaped HTML, since labels and descriptions are typeset as TeX."""

    def __init__(
        self, tables: Tables, table: Sequence[Row], measure: Measure, pick: Callable[[Row], None]
    ) -> None:
        self._table, self._measure, self._pick = (
            [row for row in table if measure.keeps(row)],
            measure,
            pick,
        )
        self._fused = dict(zip(tables.layers["layer"], map(" ".join, tables.layers["fused"])))
        self._trail: list[Row] = []  # the groups drilled into
        self._shown: list[Row] = []
        self._picked: Row | None = None
        self._page = 0

        deepest = max((row.module.count(".") + 1 for row in self._table), default=1)
        self._by = widgets.Dropdown(options=_GROUPINGS, description="Group by")
        self._depth = widgets.Dropdown(options=range(1, deepest + 1), description="Depth")
        self._order = widgets.Dropdown(
            options=list(_ORDERS), value=measure.order, description="Sort by"
        )
        self._search = widgets.Text(placeholder="Search by name")
        for control in (self._by, self._depth, self._order, self._search):
            control.observe(partial(self._changed, control in (self._by, self._depth)), "value")
        self._back = _button("← Back", lambda: self._go(self._trail[:-1]))
        self._previous = _button("Previous", lambda: self._go(self._trail, self._page - 1))
        self._next = _button("Next", lambda: self._go(self._trail, self._page + 1))
        self._status = panel("", "etprof-status")
        self._lines = [
            widgets.HBox([_button("", partial(self._clicked, place)), panel("")]).add_class(
                "etprof-row"
            )
            for place in range(min(PAGE, len(self._table)))
        ]
        controls = widgets.HBox([self._by, self._depth, self._order, self._search]).add_class(
            "etprof-controls"
        )
        footer = widgets.HBox([self._back, self._status, self._previous, self._next]).add_class(
            "etprof-controls"
        )
        legend = panel(markup.macros().legend(measure.legend))
        self.box = widgets.VBox([controls, legend, *self._lines, footer]).add_class(
            f"etprof-{measure.name}"
        )
        self._go([])

    def _changed(self, regrouped: bool, _: Any) -> None:
        self._go([] if regrouped else self._trail)

    def _clicked(self, place: int) -> None:
        if place >= len(self._shown):  # the click crossed an update on its way here
            return
        row = self._shown[place]
        if row.members:
            whole = rows.grouped(self._table, self._by.value, row.module.count(".") + 1)
            self._go([*self._trail, next(group for group in whole if group.name == row.name)])
        else:
            self._picked = row
            self._go(self._trail, self._page)
            self._pick(row)

    def _listed(self) -> list[Row]:
        words, inside = self._search.value.lower().split(), self._trail[-1] if self._trail else None
        found = [
            row
            for row in (inside.members if inside else self._table)
            if all(
                word in f"{row.name} {row.op} {self._fused.get(row.layer, '')}".lower()
                for word in words
            )
        ]
        if not inside:
            found = rows.grouped(found, self._by.value, self._depth.value)
        elif self._by.value == "module":
            found = rows.children(found, inside.module)
        return _ORDERS[self._order.value](found)

    def _go(self, trail: list[Row], page: int = 0) -> None:
        self._trail = trail
        listed, macros = self._listed(), markup.macros()
        self._page = min(max(page, 0), max(len(listed) - 1, 0) // PAGE)
        first = self._page * PAGE
        self._shown = listed[first : first + PAGE]
        longest = (
            max((bar.length for row in listed for bar in self._measure.bars(row)), default=0) or 1
        )
        for line in self._lines[len(self._shown) :]:
            line.layout.display = "none"
        for line, row in zip(self._lines, self._shown):
            button, bars = line.children
            name = pathless(row.name)
            with button.hold_sync():
                button.description = printable(name) + f"  ({len(row.members)}) ▸" * bool(
                    row.members
                )
                button.tooltip, button.button_style = (
                    printable(name),
                    "primary" if row is self._picked else "",
                )
            bars.value = macros.lanes(self._measure.bars(row), longest)
            line.layout.display = None

        self._depth.layout.display = None if self._by.value == "module" else "none"
        self._back.layout.display = None if trail else "none"
        self._previous.disabled, self._next.disabled = not first, first + PAGE >= len(listed)
        where = f" in {trail[-1].name}" if trail else ""
        grouped = any(row.members for row in self._shown)
        advice = (
            f"Click a group to open it. {self._measure.remark}"
            if grouped
            else "Click a name for its detail."
        )
        found = f"{first + 1}–{first + len(self._shown)} of {len(listed)}{where}. {advice}"
        nothing = (
            f"Nothing{where} matches the search."
            if self._table
            else "There are no layers or kernels."
        )
        self._status.value = macros.caption(found if listed else nothing)


def _button(text: str, action: Callable[[], None]) -> widgets.Button:
    button = widgets.Button(description=text)
    button.on_click(lambda _: action())
    return button
