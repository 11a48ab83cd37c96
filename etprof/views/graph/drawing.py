"""Draws one level of the graph with matplotlib."""

import textwrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch, Polygon, Rectangle
from matplotlib.path import Path

from etprof.analysis.tables import Tables
from etprof.errors import EtprofError
from etprof.views import drawing, findings, rows, verdict
from etprof.views.charts.shapes import Titled
from etprof.views.graph import layout, levels
from etprof.views.graph.boxes import COLOURINGS, Box
from etprof.views.wording import printable, shortened

_PIXELS_PER_INCH = 100
_LEAST_WIDTH = 620
_TITLE_PIXELS, _LINE_PIXELS = 34, 15
_GREY = "#808080"
_CENTRED: dict[str, Any] = {"ha": "center", "va": "center", "parse_math": False, "usetex": False}


def draw(tables: Tables, module: str, by: str | None, ax: Axes | None) -> Figure:
    by = by or levels.default_colouring(tables)
    drawing.check_axes(ax)
    if by not in COLOURINGS:
        advice = f"one of {', '.join(map(repr, COLOURINGS))}"
        raise EtprofError("Drawing the graph", f"by is {by!r}", advice)
    graph, subject = levels.Graph(tables, rows.of(tables)), verdict.subject(tables)
    if graph.whole is None:
        return drawing.draw(Titled("Graph", levels.NO_LAYERS), subject, ax=ax)

    level = graph.level(graph.find(module))
    width = max(level.width, _LEAST_WIDTH)
    caption = f"{COLOURINGS[by]} {graph.caption} {tables.timing_source}"
    lines = textwrap.wrap(caption, int(width / 6.4))
    height = _TITLE_PIXELS + level.height + _LINE_PIXELS * (len(lines) + 1)
    if ax is None:
        inches = width / _PIXELS_PER_INCH, height / _PIXELS_PER_INCH
        ax = drawing.NotebookFigure(inches).add_axes((0, 0, 1, 1))
    left = (level.width - width) / 2
    ax.set(xlim=(left, left + width), ylim=(height - _TITLE_PIXELS, -_TITLE_PIXELS), aspect="equal")
    ax.set_axis_off()

    pen = _Pen(ax, min(ax.bbox.width / width, ax.bbox.height / height) * 72 / ax.figure.dpi)
    title = f"Graph of {module}: {subject}" if module else f"Graph: {subject}"
    title = shortened(title, int(width / 9))
    pen.write(left + 8, -_TITLE_PIXELS / 2, title, 14, ha="left", weight="bold")
    for number, line in enumerate(lines, 1):
        pen.write(left + 8, level.height + _LINE_PIXELS * number, line, 11, ha="left", c=_GREY)
    _draw_level(pen, level, by)
    return ax.figure.figure


class _Pen:
    """Draws in the layout's pixel coordinates. One pixel is `points` typographic points long."""

    def __init__(self, ax: Axes, points: float) -> None:
        self.ax, self._points = ax, points

    def write(self, x: float, y: float, text: str, pixels: float, **look: Any) -> None:
        self.ax.text(x, y, printable(text), fontsize=pixels * self._points, **_CENTRED | look)

    def outline(self, place: layout.Rectangle, fill: str, edge: str = _GREY) -> None:
        corner = place.x, place.y
        self.ax.add_patch(Rectangle(corner, place.width, place.height, fc=fill, ec=edge, lw=0.7))


def _draw_level(pen: _Pen, level: levels.Level, by: str) -> None:
    for title, place in level.frames:
        pen.outline(place, "#88888812", "#88888866")
        side = level.title_side(title, place)
        x = place.x + 5 if side == "left" else place.x + place.width - 5
        pen.write(x, place.y + 9, title, 10, ha=side, c=_GREY)
    for arrow, crosses in level.arrows:
        codes = [Path.MOVETO] + [Path.CURVE4] * (len(arrow.curve) - 1)
        dashes = "--" if crosses else "-"
        pen.ax.add_patch(PathPatch(Path(arrow.curve, codes), fc="none", ec=_GREY, ls=dashes))
        pen.ax.add_patch(Polygon(arrow.head, color=_GREY, lw=0))
    for name, place in level.ports:
        pen.write(place.x + place.width / 2, place.y + place.height / 2, name, 11, c=_GREY)
    for box, place in level.boxes:
        _draw_box(pen, box, place, by)


def _draw_box(pen: _Pen, box: Box, place: layout.Rectangle, by: str) -> None:
    middle, strip = place.x + place.width / 2, levels.STRIP_HEIGHT
    top = place.y + strip if box.above else place.y
    for text, y in ((box.above, place.y), (box.below, top + levels.BOX_HEIGHT)):
        if text:
            pen.outline(place._replace(y=y, height=strip), "#88888833")
            pen.write(middle, y + strip / 2 + 1, text, 10)
    pen.outline(place._replace(y=top, height=levels.BOX_HEIGHT), box.fills[by])
    pen.write(middle, top + 13, box.label, 12, weight="bold" if box.part.parts else "normal")
    pen.write(middle, top + 29, box.texts[by], 11)
    if box.severity:
        disc = {"boxstyle": "circle,pad=0.2", "fc": findings.COLOURS[box.severity], "lw": 0}
        pen.write(place.x + 12, top + 12, "!", 10, c="white", weight="bold", bbox=disc)
