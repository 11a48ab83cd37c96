"""A list of layers to group, search, sort and drill into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import ipywidgets as widgets

from etprof.analysis.blocks import MANY_BLOCKS
from etprof.analysis.layers import total
from etprof.analysis.tables import Tables
from etprof.views import findings, markup, rows
from etprof.views.charts import accuracy, blocks, timing
from etprof.views.charts.shapes import Bar
from etprof.views.explorer.frame import Panel, Side, button, set_visible, strip
from etprof.views.rows import Row

PAGE = 10
_GROUPINGS = {"Layer": "layer", "Module": "module", "Operator": "op", "Category": "category"}
_ORDERS: dict[str, Callable[[Sequence[Row]], list[Row]]] = {
    "ExecuTorch time": partial(rows.ranked, key="time"),
    "PyTorch time": partial(rows.ranked, key="torch_ms"),
    "Lowest GMAC/s": partial(rows.ranked, key="gmacs_per_s", descending=False),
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
    remark: str = ""  # explains how a group's bars are computed
    folds_from: int = 0  # with at least this many rows, repeated blocks start folded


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
        lambda row: row.has_error,
        "A group shows the worst of its layers.",
        blocks.MAX_UNFOLDED_LAYERS,  # unfolded, the top row names the exact layer at fault
    )


def _keywords(tables: Tables) -> dict[str, str]:
    """What else finds a layer: its folded name, the calls fused into it and its findings' codes."""
    named, keywords = findings.by_layer(tables), {}
    for layer, fused in zip(tables.layers["layer"], tables.layers["fused"]):
        codes = [finding["code"] for finding in named.get(layer, [])]
        keywords[layer] = " ".join([tables.blocks.fold(layer), *fused, *codes])
    return keywords


class Browser:
    """A paged list of layers, with controls.

    Layer names appear only in escaped HTML, because ipywidgets typesets labels as TeX.
    """

    def __init__(self, tables: Tables, table: Sequence[Row], measure: Measure, side: Side) -> None:
        self._table = [row for row in table if measure.keeps(row)]
        self._folded = rows.folded(self._table, tables.blocks)
        self._measure, self._side = measure, side
        self._numbers = {id(row): number for number, row in enumerate(table)}
        for row, folded in zip(self._table, self._folded):
            self._numbers[id(folded)] = self._numbers[id(row)]
        self._keywords = _keywords(tables)
        self._trail: list[Row] = []  # the groups that the user has opened, outermost first
        self._return_pages: list[int] = []  # the page to go back to, for each of those groups
        self._severities = findings.severities(tables)
        self._shown: list[Row] = []
        self._picked: Row | None = None
        self._page = 0

        deepest = max((rows.depth_of(row.module) for row in self._table), default=1)
        self._by = widgets.Dropdown(options=_GROUPINGS, description="Group by")
        self._depth = widgets.Dropdown(options=range(1, deepest + 1), description="Depth")
        self._order = widgets.Dropdown(options=list(_ORDERS), description="Sort by")
        self._order.value = measure.order
        self._search = widgets.Text(placeholder="Search by name")
        self._fold = widgets.Checkbox(
            description="Fold blocks", indent=False, layout={"width": "auto"}
        )
        has_many_blocks = tables.blocks.most_repeats >= MANY_BLOCKS
        self._fold.value = has_many_blocks and len(self._table) >= measure.folds_from
        set_visible(self._fold, tables.blocks.most_repeats > 0)
        for control in (self._by, self._depth, self._fold):
            control.observe(lambda _: self._navigate([]), "value")
        for control in (self._order, self._search):
            control.observe(lambda _: self._navigate(self._trail), "value")
        self._back = button("← Back", self._go_back)
        self._previous = button("Previous", lambda: self._navigate(self._trail, self._page - 1))
        self._next = button("Next", lambda: self._navigate(self._trail, self._page + 1))
        self._status = Panel("", "etprof-status")
        self._list = side.panel("", row=self._clicked)
        controls = strip("controls", self._by, self._depth, self._order, self._search, self._fold)
        footer = strip("controls", self._back, self._status, self._previous, self._next)
        self.box = widgets.VBox([controls, self._list, footer])
        self.box.add_class(f"etprof-{measure.name}")
        self._navigate([])

    def _all(self) -> list[Row]:
        return self._folded if self._fold.value else self._table

    def _clicked(self, place: int) -> None:
        if place >= len(self._shown):  # the list was updated before the click arrived
            return
        row = self._shown[place]
        if row.members:
            self._return_pages[len(self._trail) :] = [self._page]
            self._navigate([*self._trail, self._whole_group(row)])
        else:
            self._picked = row
            self._navigate(self._trail, self._page)
            self._side.show(self._numbers[id(row)])

    def _whole_group(self, group: Row) -> Row:
        """Return the group with all its members, including those that the search has hidden."""
        by = self._by.value
        depth = rows.depth_of(group.module) if self._trail else self._depth.value
        for whole in rows.grouped(self._all(), by, depth):
            if any(member is group.members[0] for member in whole.members):
                return whole
        return group

    def _go_back(self) -> None:
        if self._trail:
            self._navigate(self._trail[:-1], self._return_pages[len(self._trail) - 1])

    def _matches(self, row: Row) -> bool:
        text = f"{row.name} {row.alias} {row.op} {self._keywords.get(row.layer, '')}".lower()
        return all(word in text for word in self._search.value.lower().split())

    def _listed(self) -> list[Row]:
        inside = self._trail[-1] if self._trail else None
        found = list(filter(self._matches, inside.members if inside else self._all()))
        if not inside:
            found = rows.grouped(found, self._by.value, self._depth.value)
        elif self._by.value == "module":
            found = rows.children(found, inside.module)
        return _ORDERS[self._order.value](found)

    def _navigate(self, trail: list[Row], page: int = 0) -> None:
        self._trail = trail
        listed = self._listed()
        last_page = max(len(listed) - 1, 0) // PAGE
        self._page = min(max(page, 0), last_page)
        self._shown = listed[self._page * PAGE :][:PAGE]
        longest = max((bar.length for row in listed for bar in self._measure.bars(row)), default=0)
        self._list.value = markup.render(
            "row_list.html",
            legend=self._measure.legend,
            lines=[self._line(row) for row in self._shown],
            longest=longest or 1,
        )
        set_visible(self._depth, self._by.value == "module")
        set_visible(self._back, bool(trail))
        self._previous.disabled, self._next.disabled = self._page == 0, self._page == last_page
        self._status.value = markup.macros().caption(self._status_text(len(listed)))

    def _line(self, row: Row) -> dict[str, object]:
        return {
            "name": f"{row.name} ({len(row.members)}) ▸" if row.members else row.name,
            "is_picked": row is self._picked,
            "bars": self._measure.bars(row),
            "severity": findings.worst_severity(self._severities, row.members or [row]),
        }

    def _status_text(self, listed: int) -> str:
        where = f" in {self._trail[-1].name}" if self._trail else ""
        if not self._table:
            return "There are no layers or kernels."
        if not listed:
            return f"Nothing{where} matches the search."
        advice = "Click a name for its detail."
        if any(row.members for row in self._shown):
            advice = f"Click a group to open it. {self._measure.remark}"
        first = self._page * PAGE
        return f"{first + 1}–{first + len(self._shown)} of {listed}{where}. {advice}"
