"""The two kinds of chart, in the data's own coordinates."""

import math
from collections.abc import Sequence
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


@dataclass(frozen=True)
class Axis:
    label: str = ""
    low: float = 0.0
    high: float = 1.0
    ticks: Sequence[tuple[float, str]] = ()

    def percent(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 3)


def axis(label: str, low: float, high: float, margin: float = 0.0, whole: bool = False) -> Axis:
    """With up to six ticks at round numbers."""
    if high - low <= 1e-9 * max(abs(low), abs(high)):
        low, high = (low - abs(low) / 10, high + abs(high) / 10) if low else (0, 1)
    low, high = low - margin * (high - low), high + margin * (high - low)
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = max(
        next(power * each for each in (1, 2, 5, 10, 20) if (high - low) / (power * each) < 6), whole
    )
    values = [step * each for each in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return Axis(label, low, high, [(value, _tick(value)) for value in values])


def _tick(value: float) -> str:
    scale, suffix = next(
        ((s, name) for s, name in ((1e6, "M"), (1e3, "k")) if 10 * s <= abs(value) < 1e12), (1, "")
    )
    return f"{value / scale:zg}{suffix}"


@dataclass(frozen=True)
class Dot:
    colour: str
    x: float
    y: float
    tip: str = ""
    tag: str = ""  # written under it


@dataclass(frozen=True)
class Line:
    colour: str
    points: Sequence[tuple[float, float]]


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
class Chart:
    """Marks on two axes. With nothing to draw, `why` says why."""

    title: str
    why: str = ""
    caption: str = ""
    x: Axis = Axis()
    y: Axis = Axis()
    legend: dict[str, str] = field(default_factory=dict)  # by colour
    lines: Sequence[Line] = ()
    dots: Sequence[Dot] = ()
    boxes: Sequence[Box] = ()
    sections: Sequence[tuple[float, float, str]] = ()  # named stretches of the x axis
    margin: Sequence[tuple[float, str]] = ()  # remarks at heights, right of a plot
    inches: float = 3.0  # the height of the axes

    def fitting(self, name: str, width: float, characters: float) -> str:
        """`name`, or its last parts, if that fits in `width` of an x axis that has room for `characters`."""
        room, parts = characters * width / (self.x.high - self.x.low) - 1, name.split(".")
        choices = (".".join(parts[start:]) for start in range(max(len(parts) - 1, 1)))
        return next((choice for choice in choices if len(choice) <= room), "")


@dataclass(frozen=True)
class Bar:
    parts: dict[str, float]  # lengths by colour, end to end
    text: str

    @property
    def length(self) -> float:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Bars:
    """Named rows of one or two horizontal bars. With no rows, `why` says why."""

    title: str
    why: str = ""
    caption: str = ""
    label: str = ""
    legend: dict[str, str] = field(default_factory=dict)
    rows: Sequence[tuple[str, Sequence[Bar]]] = ()

    @property
    def longest(self) -> float:
        return max((bar.length for _, bars in self.rows for bar in bars), default=0) or 1.0
