"""Shows a history as text, and as a chart with one panel for each metric."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace

import pandas as pd

from etprof.views.charts import shapes
from etprof.views.charts.accuracy import decibel_axis
from etprof.views.charts.shapes import Box, Chart, Dot, Line, Panels
from etprof.views.comparison.check import NAMES
from etprof.views.grids import Grid
from etprof.views.terminal import aligned, joined, wrapped
from etprof.views.wording import known, printable, shortened, show

_FIGURES = (
    "et_ms",
    "p10_ms",
    "et_cycles",
    "kl",
    "sqnr_db",
    "pte_bytes",
    "arena_bytes",
    "peak_rss_bytes",
    "sram_peak_bytes",
)
_PANELS = {
    "et_ms": "Time (ms)",
    "et_cycles": "Cycles",
    "kl": "KL (nats per token)",
    "sqnr_db": "SQNR (dB)",
    "pte_bytes": "Size (KiB)",
    "arena_bytes": "Arena (KiB)",
    "peak_rss_bytes": "Peak memory (KiB)",
    "sram_peak_bytes": "SRAM (KiB)",
}
_CHANGES_IN_CAPTION = 4  # the caption describes only this many of the latest changes
_RINGS = {"worse": "local", "better": "drift", "cannot_tell": "overhead"}
_CAPTION = (
    "Time is the 10th percentile of the runs, with a bar up to their median. It is measured on the "
    "host unless the series says otherwise. A ring marks a change beyond the noise: red is worse "
    "and green is better. A grey ring means that the times were too noisy to tell. A dotted line "
    "marks a change of machine, across which times are not compared."
)


def text(table: pd.DataFrame, notes: Sequence[str]) -> str:
    blocks = []
    for name, own in table.groupby("series", sort=False):
        columns = {"Label": own["label"]}
        for figure in _FIGURES:
            if own[figure].notna().any():
                columns[NAMES[figure]] = [show(figure, value) for value in own[figure]]
        columns["Moved"] = [_mark(row) for _, row in own.iterrows()]
        lines = [name, *aligned(Grid.of_texts(columns, last_is_text=True))]
        # The details go under the table, because a cell would truncate the layer names.
        for _, row in own.iterrows():
            if details := _moved(row):
                lines += wrapped(f"{row['label']}: {details}")
        blocks.append(lines)
    blocks.append([line for note in notes for line in wrapped(f"Note: {note}")])
    return joined(blocks)


def _mark(row: pd.Series) -> str:
    return ", ".join(way.replace("_", " ") for way in _RINGS if row[way])


def _moved(row: pd.Series) -> str:
    remarks = []
    for way in ("worse", "better"):
        if row[way]:
            remarks.append(f"{way}: {', '.join(NAMES[figure] for figure in row[way])}")
    if row["layers"]:
        remarks.append(f"most at {', '.join(row['layers'])}")
    if row["cannot_tell"]:
        remarks.append(f"cannot tell: {', '.join(NAMES[figure] for figure in row['cannot_tell'])}")
    if row["other_machine"]:
        remarks.append("another machine")
    return "; ".join(remarks)


def chart(table: pd.DataFrame) -> Panels:
    # Results with the same label share an x position. If one series uses a label twice, the second
    # result gets a position of its own.
    points = list(zip(table["label"], table.groupby(["series", "label"]).cumcount()))
    places = {point: place for place, point in enumerate(dict.fromkeys(points))}
    names = table["series"].unique()
    colours = {name: shapes.series_colour(number) for number, name in enumerate(names, 1)}
    table = table.assign(
        place=[places[point] for point in points],
        colour=table["series"].map(colours),
        **{key: table[key] / 1024 for key in _PANELS if key.endswith("_bytes")},
        # The line shows the 10th percentile, which is what regressions are judged on. An estimate
        # has no percentiles, so it appears only in the panel for cycles.
        et_ms=table["p10_ms"],
        median_ms=table["et_ms"].where(table["p10_ms"].notna()),
    )
    figures = [figure for figure in _PANELS if table[figure].notna().any()]
    if not figures:
        return Panels("History", "No profile has a time, an SQNR or a size.")
    x = shapes.named_axis([shortened(label, 24) for label, _ in places], 30)
    unnamed = shapes.Axis("", x.low, x.high)
    charts = [_panel(table, figure, x if figure == figures[-1] else unnamed) for figure in figures]
    legend = {colour: textwrap.fill(printable(name), 44) for name, colour in colours.items()}
    moves = [f" {row['label']}: {_moved(row)}." for _, row in table.iterrows() if row["layers"]]
    caption = _CAPTION + "".join(moves[-_CHANGES_IN_CAPTION:])
    return Panels("History", caption=caption, legend=legend, charts=charts, stacked=True)


def _panel(table: pd.DataFrame, figure: str, x: shapes.Axis) -> Chart:
    height: Callable[[float], float] = float
    if figure == "sqnr_db":
        y, height = decibel_axis(table[figure])
    else:
        highest = table["median_ms" if figure == "et_ms" else figure].max()
        y = shapes.axis(_PANELS[figure], 0, 1.2 * highest)
    dots, lines, median_bars = [], [], []
    latest: dict[str, Dot] = {}  # by series
    for row in table.dropna(subset=figure).to_dict("records"):
        dot = Dot(row["colour"], row["place"], height(row[figure]), scale=0.85)
        dots.append(dot)
        if last := latest.get(row["series"]):
            lines.append(Line(dot.colour, [(last.x, last.y), (dot.x, dot.y)], row["other_machine"]))
        latest[row["series"]] = dot
        for way, colour in _RINGS.items():
            if figure in row[way]:
                dots.append(replace(dot, colour=colour, scale=2.2, hollow=True))
        if figure == "et_ms" and known(median := row["median_ms"]):
            width = (x.high - x.low) / 200
            median_bars.append(
                Box(dot.colour, dot.x - width / 2, dot.y, width, median - dot.y, pale=True)
            )
    return Chart(x=x, y=y, lines=lines, dots=dots, boxes=median_bars, inches=1.4)
