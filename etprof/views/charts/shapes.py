"""The kinds of chart, in the data's own coordinates.

`drawing` draws them with matplotlib, and templates/charts.html as HTML and SVG.
"""

import colorsys
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

# One colour a meaning, from Okabe and Ito's palette for colour-blind readers.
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
_GOLDEN_TURN = 0.382  # hues that are this far apart never repeat, and spread evenly
_MOST_TICKS = 6
_TAG_WIDTH_PCT, _TAG_HEIGHT_PCT = 60, 6  # of the axes: long tags nearer than this can touch
_TAG_REACH_PCT = 10  # of the y axis: a tag can cover a dot that is nearer than this below its own
_CHARACTER_PCT = 0.8  # of the x axis


def paint(colour: str) -> str:
    """A mark's colour is a meaning in `COLOURS`, or "#rrggbb" already."""
    return COLOURS.get(colour, colour)


def series_colour(number: int) -> str:
    """A colour of its own for each of any number of variants. Number 0, the baseline, is grey."""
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
    """With ticks at round numbers, or at `whole` ones. `margin` is a share of the range."""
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
    """The places 0, 1, 2 and so on, of which at most `most` show their name."""
    ticks = list(enumerate(names))[:: math.ceil(len(names) / most)]
    return Axis("", -0.5, len(names) - 0.5, ticks, slanted=True)


@dataclass(frozen=True)
class Dot:
    colour: str
    x: float
    y: float
    tip: str = ""
    tag: str = ""  # written under it
    scale: float = 1.0  # of the usual radius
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
    name: str = ""  # written inside, where it fits
    pale: bool = False  # tells neighbours apart where they are too thin for an outline


@dataclass(frozen=True)
class Bar:
    parts: dict[str, float]  # lengths by colour, end to end
    text: str

    @property
    def length(self) -> float:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Titled:
    """What every kind of chart has. With nothing to draw, `why` says why."""

    title: str = ""
    why: str = ""
    caption: str = ""
    legend: dict[str, str] = field(default_factory=dict)  # by colour


@dataclass(frozen=True)
class Chart(Titled):
    """Marks on two axes."""

    x: Axis = Axis()
    y: Axis = Axis()
    lines: Sequence[Line] = ()
    dots: Sequence[Dot] = ()
    boxes: Sequence[Box] = ()
    sections: Sequence[tuple[float, float, str]] = ()  # named stretches of the x axis
    margin: Sequence[tuple[float, str]] = ()  # remarks at heights, right of a plot
    inches: float = 3.0  # the height of the axes

    def fitting(self, name: str, width: float, characters: float) -> str:
        """`name`, or its last parts, if that fits in `width` of an x axis of `characters`."""
        room = characters * width / (self.x.high - self.x.low) - 1
        while len(name) > room and name.count(".") > 1:
            name = name.partition(".")[2]
        return name if len(name) <= room else ""

    def scale_of(self, dot: Dot) -> float:
        """Dots shrink in a crowd."""
        return 0.55 * dot.scale if len(self.dots) > 200 else dot.scale

    def tag_height(self, dot: Dot) -> float:
        """The y under which a tag is written: the dot's, or for a long one the next clear space."""
        if not dot.long_tag:
            return dot.y
        start = self.x.percent(dot.x)
        width = _CHARACTER_PCT * len(dot.tag)
        if start > 50:  # it is written to the left
            start -= width
        passed = [each.y for each in self.dots if 0 <= self.x.percent(each.x) - start <= width]
        height = dot.y
        for y in sorted(passed, reverse=True):
            if 0 < self.y.percent(height) - self.y.percent(y) < _TAG_REACH_PCT:
                height = y
        return height

    def tag_line(self, dot: Dot) -> int:
        """How many lines lower a long tag is written, to clear those of the dots just above."""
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
    """A line through the points that is level between them, since nothing happens there."""
    corners = list(points[:1])
    for (_, before), (x, y) in itertools.pairwise(points):
        corners += [(x, before), (x, y)]
    return corners


def legend_for(marks: Iterable[Dot | Box], names: dict[str, str]) -> dict[str, str]:
    """Of `names`, those whose colour some mark has."""
    used = {mark.colour for mark in marks}
    return {colour: name for colour, name in names.items() if colour in used}
