"""Draws a chart with matplotlib, without pyplot and without touching the user's settings."""

import io
import math
import textwrap
from numbers import Integral
from typing import Any

from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from etprof.errors import EtprofError
from etprof.views.charts.shapes import Bars, Chart, Panels, Titled, paint
from etprof.views.wording import printable, shortened

_INCHES = 9.5  # a new figure's width
_LINE_INCHES = 0.15
_SMALL_CHARACTERS, _LARGE_CHARACTERS = 15, 11  # characters per inch
_MAX_NAME_LENGTH = 46
_RADIUS = 3  # a dot's radius, in points
_TAG_POINTS = 11  # line spacing of tags
_MUTED = "#707070"
_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}  # names may contain "$"
_SMALL: dict[str, Any] = _LITERAL | {"fontsize": 8}
_CENTRED: dict[str, Any] = _SMALL | {"ha": "center", "va": "center"}
# A white background keeps a tag readable on top of lines and dots.
_BACKING = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}
_GRID: dict[str, Any] = {"color": "#888888", "alpha": 0.15}
_TIGHT: dict[str, Any] = {"handlelength": 0.8, "handletextpad": 0.4, "columnspacing": 1.1}


class NotebookFigure(Figure):
    """A figure that displays itself in a notebook.

    IPython displays plain figures only after pyplot has started its backend.
    """

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def checked(top: int | None) -> int | None:
    """Return `top`, after checking that it is a positive integer or None."""
    if top is not None and (not isinstance(top, Integral) or top < 1):
        advice = "a whole number from 1, or None for every row"
        raise EtprofError("Plotting", f"top is {top!r}", advice)
    return top


def check_axes(ax: Axes | None) -> None:
    if ax is not None and not isinstance(ax, Axes):
        advice = "a matplotlib Axes, or None. Pass other options by name, as in fold=True or top=5"
        raise EtprofError("Plotting", f"ax is {ax!r:.60}", advice)


def draw(chart: Titled, subject: str = "", source: str = "", ax: Axes | None = None) -> Figure:
    """Draw a chart, appending `subject` to its title and `source` to its caption.

    If `ax` is given, only the first panel is drawn.
    """
    check_axes(ax)
    width = ax.bbox.width / ax.figure.dpi if ax else _INCHES
    title = f"{chart.title}: {shortened(subject, 64)}" if subject else chart.title
    caption = chart.caption if source == chart.why else f"{chart.caption} {source}".strip()
    caption = _wrapped(caption, width * _SMALL_CHARACTERS)
    panels = chart.charts if isinstance(chart, Panels) and chart.charts else [chart]
    if ax:
        axes = [ax]
        _label_axes(ax, chart, _wrapped(title, width * _LARGE_CHARACTERS), caption, width)
    else:
        axes = _new_axes(chart, title, caption)

    if chart.why:
        axes[0].set_axis_off()
        why = _wrapped(chart.why, width * _LARGE_CHARACTERS)
        axes[0].text(
            0.5, 0.5, why, transform=axes[0].transAxes, ha="center", va="center", **_LITERAL
        )
    else:
        for each, panel in zip(axes, panels):
            _draw_frame(each)
            if isinstance(panel, Bars):
                _draw_bars(each, panel)
            elif isinstance(panel, Chart):
                _draw_chart(each, panel, width)
        _draw_legend(axes, chart, width)
    return axes[0].figure.figure  # the second `.figure` goes from a subfigure to its root


def _wrapped(text: str, characters: float) -> str:
    return textwrap.fill(printable(text), max(int(characters), 20))


def _new_axes(chart: Titled, title: str, caption: str) -> list[Axes]:
    """Create a figure with the title and the caption, and return its axes."""
    inches = _height(chart) + _LINE_INCHES * caption.count("\n") + 1.4
    figure = NotebookFigure((_INCHES, inches), layout="constrained")
    figure.suptitle(title, x=0.008, ha="left", fontsize=11, fontweight="bold", **_LITERAL)
    figure.supxlabel(caption, x=0.008, ha="left", color=_MUTED, **_SMALL)
    shape = (1, 1)
    if isinstance(chart, Panels) and chart.charts:
        shape = (len(chart.charts), 1) if chart.stacked else (1, len(chart.charts))
    return list(figure.subplots(*shape, squeeze=False).flat)


def _height(chart: Titled) -> float:
    """Return the chart's height in inches, without the title and the caption."""
    if isinstance(chart, Bars) and chart.rows:
        lanes = max(len(bars) for _, bars in chart.rows)
        return max(len(chart.rows) * (0.1 + 0.13 * lanes), 0.5)
    if isinstance(chart, Panels) and chart.charts:
        heights = list(map(_height, chart.charts))
        legend = 1.3 * _LINE_INCHES * sum(name.count("\n") + 1 for name in chart.legend.values())
        return max(sum(heights) if chart.stacked else max(heights), legend)
    if isinstance(chart, Chart) and not chart.why:
        return chart.inches + 1 if chart.x.slanted else chart.inches
    return 0


def _label_axes(ax: Axes, chart: Titled, title: str, caption: str, inches: float) -> None:
    """Put the title and the caption on the user's axes, leaving the rest of their figure alone."""
    legend_rows = math.ceil(len(chart.legend) / _legend_columns(chart, inches))
    pad = 8 if isinstance(chart, Panels) else 8 + 14 * legend_rows
    ax.set_title(title, loc="left", fontsize=10, pad=pad, **_LITERAL)
    below: Any = ("axes fraction", "axes fraction" if chart.why else ax.xaxis.get_tightbbox)
    ax.annotate(caption, (0, 0), (0, -6), below, "offset points", va="top", c=_MUTED, **_SMALL)


def _legend_columns(chart: Titled, inches: float) -> int:
    longest = max(map(len, chart.legend.values()), default=0)
    return max(int(inches * _SMALL_CHARACTERS / (longest + 5)), 1)


def _draw_legend(axes: list[Axes], chart: Titled, inches: float) -> None:
    """Draw the legend above a single chart, or to the right of several panels."""
    if not chart.legend:
        return
    look: dict[str, Any] = {"loc": "lower right", "ncols": _legend_columns(chart, inches)}
    ax = axes[0]
    if isinstance(chart, Panels):
        look = {"loc": "upper left"}
        ax = axes[0] if chart.stacked else axes[-1]
    keys = [Patch(color=paint(colour), label="-") for colour in chart.legend]
    legend = ax.legend(
        handles=keys, bbox_to_anchor=(1, 1), frameon=False, fontsize=8, **look, **_TIGHT
    )
    # The names are set afterwards, since a legend drops one that starts with an underscore.
    for text, name in zip(legend.get_texts(), chart.legend.values()):
        text.set(text=name, **_LITERAL)


def _draw_frame(ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color("#bbbbbb")
    ax.tick_params(labelsize=8.5, color="#bbbbbb")
    ax.set_axisbelow(True)


def _write(ax: Axes, text: str, at: Any, offset: tuple[float, float], **look: Any) -> None:
    """Write small text at `offset` points from the position `at`."""
    ax.annotate(
        text, at, offset, textcoords="offset points", annotation_clip=False, **_SMALL, **look
    )


def _draw_bars(ax: Axes, chart: Bars) -> None:
    thickness = 0.8 / max(len(bars) for _, bars in chart.rows)
    for place, (_, bars) in enumerate(chart.rows):
        for lane, bar in enumerate(bars):
            y = place + (lane - (len(bars) - 1) / 2) * thickness
            left = 0.0
            for colour, length in bar.parts.items():
                ax.barh(y, length, 0.92 * thickness, left, color=paint(colour), linewidth=0)
                left += length
            _write(ax, bar.text, (left, y), (3, -0.5), va="center")
    names = [shortened(name, _MAX_NAME_LENGTH) for name, _ in chart.rows]
    room = 1.3 + 0.02 * max(chart.longest_text - 20, 0)
    ax.set_yticks(range(len(names)), names, **_LITERAL)
    ax.set(xlim=(0, room * chart.longest), ylim=(len(names) - 0.4, -0.6))
    ax.set_xlabel(chart.label, fontsize=9, **_LITERAL)
    ax.tick_params(axis="y", length=0)
    ax.grid(axis="x", **_GRID)


def _draw_chart(ax: Axes, chart: Chart, inches: float) -> None:
    inches -= 4.6 if chart.margin else 1.2  # the width used by labels on both sides
    characters = inches * (_SMALL_CHARACTERS - 1)
    for place, (start, end, name) in enumerate(chart.sections):
        if place % 2:
            ax.axvspan(start, end, color="#888888", alpha=0.09, linewidth=0)
        name, top = printable(chart.fitting(name, end - start, characters)), chart.y.high
        _write(ax, name, ((start + end) / 2, top), (0, -2), ha="center", va="top", c=_MUTED)
    _draw_boxes(ax, chart, characters)
    for line in chart.lines:
        dashes = ":" if line.dotted else "-"
        ax.plot(*zip(*line.points), color=paint(line.colour), linestyle=dashes, linewidth=1.2)
    _draw_dots(ax, chart)
    for height, remark in chart.margin:
        _write(ax, remark, (chart.x.high, height), (5, 0), va="center")

    for drawn, axis in ((ax.xaxis, chart.x), (ax.yaxis, chart.y)):
        slant: dict[str, Any] = {}
        if axis.slanted:
            slant = {"rotation": 45, "rotation_mode": "anchor", "ha": "right", "fontsize": 7.5}
        names = [shortened(name, _MAX_NAME_LENGTH) for _, name in axis.ticks]
        drawn.set_ticks([value for value, _ in axis.ticks], names, **slant, **_LITERAL)
        drawn.set_label_text(printable(axis.label), fontsize=9, **_LITERAL)
    ax.set(xlim=(chart.x.low, chart.x.high), ylim=(chart.y.low, chart.y.high))
    ax.grid(axis="y" if chart.y.label else "x", **_GRID)


def _draw_boxes(ax: Axes, chart: Chart, characters: float) -> None:
    if not chart.boxes:
        return
    shapes = [Rectangle((box.x, box.y), box.width, box.height) for box in chart.boxes]
    colours = [(paint(box.colour), 0.72 if box.pale else 1) for box in chart.boxes]
    ax.add_collection(PatchCollection(shapes, facecolors=colours, linewidths=0))
    for box in chart.boxes:
        if name := printable(chart.fitting(box.name, box.width, characters)):
            ink = "white" if box.colour in ("delegate", "peak") else "black"
            ax.text(box.x + box.width / 2, box.y + box.height / 2, name, c=ink, **_CENTRED)


def _draw_dots(ax: Axes, chart: Chart) -> None:
    if not chart.dots:
        return
    ax.scatter(
        [dot.x for dot in chart.dots],
        [dot.y for dot in chart.dots],
        [(2 * _RADIUS * chart.scale_of(dot)) ** 2 for dot in chart.dots],
        facecolors=["none" if dot.hollow else paint(dot.colour) for dot in chart.dots],
        edgecolors=[paint(dot.colour) if dot.hollow else "none" for dot in chart.dots],
        zorder=3,
    )
    for dot in chart.dots:
        if dot.tag:
            side = "right" if chart.x.percent(dot.x) > 50 else "left"
            below = 0, -3 - _RADIUS * dot.scale - _TAG_POINTS * chart.tag_line(dot)
            height = chart.tag_height(dot)
            if height != dot.y:
                ax.vlines(dot.x, height, dot.y, "black", "dotted", linewidth=0.8)
            _write(ax, dot.tag, (dot.x, height), below, ha=side, va="top", bbox=_BACKING)
