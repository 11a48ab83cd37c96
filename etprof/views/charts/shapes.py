"""The records that describe a chart, with positions in data coordinates.

`drawing` draws them with matplotlib, and templates/charts.html as HTML and SVG.
"""

import colorsys
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

# Each colour has one meaning in every chart. They are from the Okabe-Ito colour-blind palette.
COLOURS = {
    "delegate": "#1f7fc1",
    "portable": "#cc79a7",
    "overhead": "#999999",
    "torch": "#e69f00",
    "drift": "#009e73",
    "local": "#d55e00",
    "memory": "#56b4e9",
    "peak": "#7a5fc7",
    "limit": "#999999",
}
_SERIES = ("limit", "delegate", "torch", "drift", "portable", "local", "memory", "peak")
_GOLDEN_TURN = 0.382  # stepping the hue by the golden angle spreads colours evenly
_MOST_TICKS = 6
# Long tags that are closer than this, in percent of the axes, can overlap.
_TAG_WIDTH_PCT, _TAG_HEIGHT_PCT = 60, 6
_TAG_REACH_PCT = 10  # a tag can hide a dot this close below it, in percent of the y axis
_CHARACTER_PCT = 0.8  # the width of one character, in percent of the x axis


def paint(colour: str) -> str:
    """Return the "#rrggbb" value for a key of `COLOURS`. A "#rrggbb" value is returned as is."""
    return COLOURS.get(colour, colour)


def series_colour(number: int) -> str:
    """Return a distinct colour for the variant with this index. The baseline, 0, is grey."""
    if number < len(_SERIES):
        return COLOURS[_SERIES[number]]
    channels = colorsys.hsv_to_rgb(number * _GOLDEN_TURN % 1, 0.75, 170)
    return "#" + bytes(map(round, channels)).hex()


@dataclass(frozen=True)
class Axis:
    label: str = ""
    low: float = 0.0
    high: float = 1.0
    ticks: Sequence[tuple[float, str]] = ()
    slanted: bool = False  # for ticks with long names

    def percent(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 3)


def axis(label: str, low: float, high: float, margin: float = 0.0, whole: bool = False) -> Axis:
    """Make an axis with ticks at round numbers, or only at integers if `whole` is true.

    `margin` is the padding at each end, as a fraction of the range.
    """
    if math.isclose(low, high):
        low, high = (low - abs(low) / 10, high + abs(high) / 10) if low else (0, 1)
    extra = margin * (high - low)
    low, high = low - extra, high + extra
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    steps = [power * factor for factor in (1, 2, 5, 10, 20)]
    step = min(step for step in steps if (high - low) / step < _MOST_TICKS)
    if whole:
        step = max(step, 1)
    values = [step * each for each in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return Axis(label, low, high, [(value, _tick(value)) for value in values])


def _tick(value: float) -> str:
    for scale, suffix in ((1e6, "M"), (1e3, "k")):
        if 10 * scale <= abs(value) < 1e12:
            return f"{value / scale:zg}{suffix}"
    if 0 < abs(value) < 1e-4:
        return f"{value:.12f}".rstrip("0") if abs(value) > 1e-8 else f"{value:g}"
    return f"{value:zg}"


def named_axis(names: Sequence[str], most: int = 24) -> Axis:
    """Make an axis with one position for each name. At most `most` of them are labelled."""
    ticks = list(enumerate(names))[:: math.ceil(len(names) / most)]
    return Axis("", -0.5, len(names) - 0.5, ticks, slanted=True)


@dataclass(frozen=True)
class Dot:
    colour: str
    x: float
    y: float
    tip: str = ""
    tag: str = ""  # a label written under the dot
    scale: float = 1.0  # a multiple of the default radius
    hollow: bool = False

    @property
    def long_tag(self) -> bool:
        return len(self.tag) > 3


@dataclass(frozen=True)
class Line:
    colour: str
    points: Sequence[tuple[float, float]]
    dotted: bool = False


@dataclass(frozen=True)
class Box:
    colour: str
    x: float
    y: float
    width: float
    height: float
    tip: str = ""
    name: str = ""  # written inside the box, if it fits
    pale: bool = False  # set on alternate boxes, which may be too thin for an outline


@dataclass(frozen=True)
class Bar:
    parts: dict[str, float]  # the length of each stacked segment, by its colour
    text: str

    @property
    def length(self) -> float:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Titled:
    """The fields that all charts share. If there is nothing to draw, `why` gives the reason."""

    title: str = ""
    why: str = ""
    caption: str = ""
    legend: dict[str, str] = field(default_factory=dict)  # colour: label


@dataclass(frozen=True)
class Chart(Titled):
    """Lines, dots and boxes on an x and a y axis."""

    x: Axis = Axis()
    y: Axis = Axis()
    lines: Sequence[Line] = ()
    dots: Sequence[Dot] = ()
    boxes: Sequence[Box] = ()
    sections: Sequence[tuple[float, float, str]] = ()  # labelled ranges of the x axis
    margin: Sequence[tuple[float, str]] = ()  # (y, text), written right of the plot
    inches: float = 3.0  # the height of the axes

    def fitting(self, name: str, width: float, characters: float) -> str:
        """Shorten a dotted name from the left until it fits in `width`, or return "" if it cannot.

        `width` is in data units, and `characters` is how many fit across the whole x axis.
        """
        room = characters * width / (self.x.high - self.x.low) - 1
        while len(name) > room and name.count(".") > 1:
            name = name.partition(".")[2]
        return name if len(name) <= room else ""

    def scale_of(self, dot: Dot) -> float:
        """Return a dot's size factor, which is smaller in a chart with many dots."""
        return 0.55 * dot.scale if len(self.dots) > 200 else dot.scale

    def tag_height(self, dot: Dot) -> float:
        """Return the y to write a dot's tag under.

        A long tag moves down past dots it would hide.
        """
        if not dot.long_tag:
            return dot.y
        start = self.x.percent(dot.x)
        width = _CHARACTER_PCT * len(dot.tag)
        if start > 50:  # on the right half, a tag extends to the left
            start -= width
        passed = [each.y for each in self.dots if 0 <= self.x.percent(each.x) - start <= width]
        height = dot.y
        for y in sorted(passed, reverse=True):
            if 0 < self.y.percent(height) - self.y.percent(y) < _TAG_REACH_PCT:
                height = y
        return height

    def tag_line(self, dot: Dot) -> int:
        """Return how many lines to lower a long tag so that it clears the tags just above it."""
        if not dot.long_tag:
            return 0
        heights = {each: self.tag_height(each) for each in self.dots if each.long_tag}
        tagged = sorted(heights, key=lambda each: (-heights[each], -each.y))
        lines = 0
        for above in tagged[: tagged.index(dot)]:
            across = abs(self.x.percent(above.x) - self.x.percent(dot.x))
            down = self.y.percent(heights[above]) - self.y.percent(heights[dot])
            if across < _TAG_WIDTH_PCT and down < _TAG_HEIGHT_PCT:
                lines += 1
        return lines


@dataclass(frozen=True)
class Bars(Titled):
    """Named rows of horizontal bars."""

    label: str = ""
    rows: Sequence[tuple[str, Sequence[Bar]]] = ()

    @property
    def longest(self) -> float:
        return max((bar.length for _, bars in self.rows for bar in bars), default=0) or 1.0

    @property
    def longest_text(self) -> int:
        return max((len(bar.text) for _, bars in self.rows for bar in bars), default=0)


@dataclass(frozen=True)
class Panels(Titled):
    """Charts that share a title and a legend. They stand side by side, unless `stacked`."""

    charts: Sequence[Chart] = ()
    stacked: bool = False


def steps(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the corners of a step line: each value stays constant until the next point."""
    corners = list(points[:1])
    for (_, before), (x, y) in itertools.pairwise(points):
        corners += [(x, before), (x, y)]
    return corners


def legend_for(marks: Iterable[Dot | Box], names: dict[str, str]) -> dict[str, str]:
    """Return the entries of `names` whose colour is used by at least one mark."""
    used = {mark.colour for mark in marks}
    return {colour: name for colour, name in names.items() if colour in used}
