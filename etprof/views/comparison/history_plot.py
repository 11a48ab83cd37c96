"""A history as a plot: a panel for each figure, with a ring where it moved."""

from collections.abc import Callable

import pandas as pd
from matplotlib.figure import Figure

from etprof.views.charts.shapes import COLOURS
from etprof.views.comparison import canvas
from etprof.views.wording import shortened

_PANELS = {
    "et_ms": "Time (ms)",
    "et_cycles": "Cycles",
    "sqnr_db": "SQNR (dB)",
    "pte_bytes": "Size (KiB)",
}
_RINGS = {
    "worse": {"markeredgecolor": COLOURS["local"]},
    "better": {"markeredgecolor": COLOURS["drift"]},
}
_RING = {"marker": "o", "markersize": 13, "markerfacecolor": "none", "markeredgewidth": 1.6}


def plot(table: pd.DataFrame) -> Figure:
    # Series that were saved under one label share a place. A label that a series repeats gets another.
    points = list(zip(table["label"], table.groupby(["series", "label"]).cumcount()))
    places = {point: index for index, point in enumerate(dict.fromkeys(points))}
    table = table.assign(
        place=[places[point] for point in points], pte_bytes=table["pte_bytes"] / 1024
    )
    # The line follows what was judged. An estimate has no such level, and is shown as its cycles.
    table = table.assign(
        et_ms=table["p10_ms"], median=table["et_ms"].where(table["p10_ms"].notna())
    )
    panels = [figure for figure in _PANELS if table[figure].notna().any()] or ["et_ms"]
    caption = (
        "Time is the 10th percentile of the runs, with a stalk up to their median, on the host unless the series says "
        "otherwise. A ring marks a move beyond the noise. A dotted step is a change of machine: its time is not judged."
    )
    made = canvas.figure("History", caption, 1.6 + 1.5 * len(panels))
    axes = made.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    styles = {
        name: canvas.style(number + 1) for number, name in enumerate(table["series"].unique())
    }
    for ax, figure in zip(axes, panels):
        canvas.tidy(ax, "", _PANELS[figure])
        height: Callable[[float], float] = (
            canvas.sqnr_axis(ax, table[figure]) if figure == "sqnr_db" else float
        )
        for name, own in table.groupby("series", sort=False):
            across, up = own["place"].tolist(), own[figure].map(height).tolist()
            ax.plot(across, up, linestyle="", markersize=5, **styles[name])
            if figure == "et_ms":
                ax.vlines(across, up, own["median"], styles[name]["color"], alpha=0.3, linewidth=3)
            for end, row in enumerate(own.itertuples()):
                step, dashes = slice(max(end - 1, 0), end + 1), ":" if row.other_machine else "-"
                ax.plot(
                    across[step],
                    up[step],
                    linestyle=dashes,
                    linewidth=1.2,
                    color=styles[name]["color"],
                )
                for way in (way for way in _RINGS if figure in getattr(row, way)):
                    ax.plot(across[end], up[end], **_RING, **_RINGS[way])
        if (
            figure != "sqnr_db"
            and (most := table["median" if figure == "et_ms" else figure].max()) > 0
        ):
            ax.set_ylim(0, 1.2 * most)
    canvas.name_places(axes[-1], [shortened(label, 24) for label, _ in places], 30, rotation=35)
    keys = [(shortened(name, 44), look) for name, look in styles.items()]
    canvas.legend(
        axes[0], keys + [(way, _RING | {"markersize": 9} | look) for way, look in _RINGS.items()]
    )
    return made
