"""Draws a chart with matplotlib, without pyplot and without touching the user's settings."""

import io
import textwrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from etprof.errors import EtprofError
from etprof.views.charts.shapes import COLOURS, Bars, Chart
from etprof.views.wording import printable, shortened

_INCHES = 9.5
_NAME = 46
_CHARACTERS_AN_INCH = 15
MUTED = "#707070"
LITERAL: dict[str, Any] = {
    "parse_math": False,
    "usetex": False,
}  # a module's name may hold dollar signs
_SMALL: dict[str, Any] = LITERAL | {"fontsize": 8}
GRID: dict[str, Any] = {"color": "#888888", "alpha": 0.15}


class NotebookFigure(Figure):
    """IPython learns to show figures only when pyplot starts its backend, so this one shows itself."""

    def _repr_png_(self) -> bytes:
        return png(self)


def png(figure: Figure, **options: Any) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", **options)
    return picture.getvalue()


def checked(top: int | None) -> int | None:
    if top is not None and (not isinstance(top, int) or top < 1):
        raise EtprofError(
            "Plotting", f"top is {top!r}", "a whole number from 1, or None for every row"
        )
    return top


def titled(title: str, caption: str, inches: float) -> Figure:
    """An empty figure. `caption` is already wrapped, and each further line of it adds to the height."""
    figure = NotebookFigure((_INCHES, inches + 0.14 * caption.count("\n")), layout="constrained")
    figure.suptitle(title, x=0.008, ha="left", fontsize=11, fontweight="bold", **LITERAL)
    figure.supxlabel(caption, x=0.008, ha="left", color=MUTED, **_SMALL)
    return figure


def frame(ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color("#bbbbbb")
    ax.tick_params(labelsize=8.5, color="#bbbbbb")
    ax.set_axisbelow(True)


def draw(chart: Chart | Bars, subject: str, source: str, ax: Axes | None = None) -> Figure:
    """`subject` ends the title and `source` ends the caption."""
    title = printable(f"{chart.title}: {shortened(subject, 64)}")
    width = ax.bbox.width / ax.figure.dpi if ax else _INCHES
    remarks = " ".join(filter(None, [chart.caption, source if source != chart.why else ""]))
    caption = textwrap.fill(printable(remarks), max(int(width * _CHARACTERS_AN_INCH), 30))
    if ax is None:
        height = 0.6 if chart.why else 0.85 + _height(chart)
        ax, columns = titled(title, caption, height + 0.55).add_subplot(), 4
    else:
        columns = 4 if width > 7 else 2
        pad = 8 + 14 * -(-len(chart.legend) // columns)
        ax.set_title(
            textwrap.fill(title, max(int(width * 11), 20)),
            loc="left",
            fontsize=10,
            pad=pad,
            **LITERAL,
        )
        below = ("axes fraction", "axes fraction" if chart.why else ax.xaxis.label)
        ax.annotate(
            caption, (0, 0), (0, -6), below, "offset points", va="top", color=MUTED, **_SMALL
        )

    if chart.why:
        ax.set_axis_off()
        why = textwrap.fill(printable(chart.why), max(int(width * 11), 20))
        ax.text(
            0.5, 0.5, why, ha="center", va="center", transform=ax.transAxes, fontsize=10, **LITERAL
        )
    else:
        frame(ax)
        if isinstance(chart, Bars):
            _bars(ax, chart)
        else:
            _marks(ax, chart, width)
        if chart.legend:
            keys = [
                Patch(color=COLOURS[colour], label=name) for colour, name in chart.legend.items()
            ]
            spacing = {
                "handlelength": 0.8,
                "handletextpad": 0.4,
                "columnspacing": 1.1,
                "borderaxespad": 0.1,
            }
            where = {"loc": "lower right", "bbox_to_anchor": (1, 1), "ncols": columns}
            ax.legend(handles=keys, frameon=False, fontsize=8, **where, **spacing)  # type: ignore[call-overload]
    return ax.figure.figure  # through a subfigure, if the axes are in one


def _height(chart: Chart | Bars) -> float:
    if isinstance(chart, Chart):
        return chart.inches
    return max(len(chart.rows) * (0.1 + 0.13 * max(len(bars) for _, bars in chart.rows)), 0.5)


def _bars(ax: Axes, chart: Bars) -> None:
    thickness = 0.8 / max(len(bars) for _, bars in chart.rows)
    for place, (_, bars) in enumerate(chart.rows):
        for lane, bar in enumerate(bars):
            y, left = place + (lane - (len(bars) - 1) / 2) * thickness, 0.0
            for colour, length in bar.parts.items():
                ax.barh(y, length, 0.92 * thickness, left, color=COLOURS[colour], linewidth=0)
                left += length
            ax.annotate(
                bar.text, (left, y), (3, -0.5), textcoords="offset points", va="center", **_SMALL
            )
    ax.set_yticks(
        range(len(chart.rows)), [shortened(name, _NAME) for name, _ in chart.rows], **LITERAL
    )
    ax.set(xlim=(0, 1.3 * chart.longest), ylim=(len(chart.rows) - 0.4, -0.6))
    ax.set_xlabel(chart.label, fontsize=9, **LITERAL)
    ax.tick_params(axis="y", length=0)
    ax.grid(axis="x", **GRID)


def _marks(ax: Axes, chart: Chart, inches: float) -> None:
    room = (inches - 1.2 - 3.4 * bool(chart.margin)) * (_CHARACTERS_AN_INCH - 1)
    for place, (start, end, name) in enumerate(chart.sections):
        ax.axvspan(start, end, color="#888888", alpha=0.09 * (place % 2), linewidth=0)
        fitted = printable(chart.fitting(name, end - start, room))
        where = ax.get_xaxis_transform()
        ax.text(
            (start + end) / 2,
            0.99,
            fitted,
            transform=where,
            ha="center",
            va="top",
            color=MUTED,
            **_SMALL,
        )
    if chart.boxes:
        shapes = [Rectangle((box.x, box.y), box.width, box.height) for box in chart.boxes]
        colours = [COLOURS[box.colour] + ("b8" if box.pale else "ff") for box in chart.boxes]
        ax.add_collection(PatchCollection(shapes, facecolors=colours, linewidths=0))
    for box in chart.boxes:
        if fitted := printable(chart.fitting(box.name, box.width, room)):
            ink = "white" if box.colour in ("delegate", "peak") else "black"
            ax.text(
                box.x + box.width / 2,
                box.y + box.height / 2,
                fitted,
                ha="center",
                va="center",
                c=ink,
                **_SMALL,
            )
    for line in chart.lines:
        ax.plot(*zip(*line.points), color=COLOURS[line.colour], linewidth=1.2)
    for colour in dict.fromkeys(dot.colour for dot in chart.dots):
        across, up = zip(*((dot.x, dot.y) for dot in chart.dots if dot.colour == colour))
        size, marker = 10 if len(chart.dots) > 200 else 36, "D" if colour == "local" else "o"
        ax.scatter(
            across,
            up,
            size * (0.5 if marker == "D" else 1),
            COLOURS[colour],
            marker=marker,
            lw=0,
            zorder=3,
        )
    for dot in chart.dots:
        if dot.tag:
            side = "right" if chart.x.percent(dot.x) > 50 else "left"
            ax.annotate(
                dot.tag,
                (dot.x, dot.y),
                (0, -6),
                textcoords="offset points",
                ha=side,
                va="top",
                **_SMALL,
            )
    for drawn, axis in ((ax.xaxis, chart.x), (ax.yaxis, chart.y)):
        names = [shortened(name, _NAME) for _, name in axis.ticks]
        drawn.set_ticks([value for value, _ in axis.ticks], names, **LITERAL)
        drawn.set_label_text(axis.label, fontsize=9, **LITERAL)
    for height, remark in chart.margin:
        ax.annotate(
            remark,
            (1, height),
            (5, 0),
            ax.get_yaxis_transform(),
            "offset points",
            va="center",
            **_SMALL,
        )
    ax.set(xlim=(chart.x.low, chart.x.high), ylim=(chart.y.low, chart.y.high))
    ax.grid(axis="y" if chart.y.label else "x", **GRID)
