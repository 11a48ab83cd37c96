"""What the plots of several series share: a titled figure, a style for each series, and an SQNR axis."""

import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from etprof.views.charts.shapes import COLOURS, axis
from etprof.views.drawing import GRID, LITERAL, MUTED, frame, titled
from etprof.views.wording import printable, shortened

_COLOURS = [
    COLOURS[name]
    for name in ("limit", "delegate", "torch", "drift", "portable", "local", "memory", "peak")
]
_MARKERS = "osD^vPX"
_NEAR_EXACT_DB = 100


def figure(title: str, caption: str, inches: float) -> Figure:
    return titled(shortened(title, 100), textwrap.fill(printable(caption), 145), inches)


def tidy(ax: Axes, across: str, up: str) -> None:
    frame(ax)
    ax.grid(**GRID)
    ax.set_xlabel(printable(across), fontsize=9, **LITERAL)
    ax.set_ylabel(up, fontsize=9, **LITERAL)


def name_places(ax: Axes, names: Sequence[str], most: int, **look: Any) -> None:
    """Slanted names under the places 0, 1, 2 and so on, thinned out to at most `most`."""
    step = math.ceil(len(names) / most)
    ax.set_xticks(
        range(0, len(names), step),
        names[::step],
        ha="right",
        rotation_mode="anchor",
        **look,
        **LITERAL,
    )


def style(number: int) -> dict[str, Any]:
    return {"color": _COLOURS[number % len(_COLOURS)], "marker": _MARKERS[number % len(_MARKERS)]}


def legend(ax: Axes, entries: Sequence[tuple[str, dict[str, Any]]]) -> None:
    """The names are set afterwards, since a legend drops one that starts with an underscore."""
    keys = [Line2D([], [], linestyle="", **look) for _, look in entries]
    made = ax.legend(
        keys,
        ["-"] * len(keys),
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        frameon=False,
        fontsize=8.5,
        labelspacing=0.8,
    )
    for text, (name, _) in zip(made.get_texts(), entries):
        text.set(text=name, **LITERAL)


def sqnr_axis(ax: Axes, values: Iterable[float]) -> Callable[[float], float]:
    """Where each SQNR goes. Float32's 120 dB would squash the rest, so it sits on a top line of its own."""
    known = [value for value in values if not math.isnan(value)]
    finite = [value for value in known if math.isfinite(value)]
    usual = [value for value in finite if value < _NEAR_EXACT_DB] or [0.0, _NEAR_EXACT_DB - 10.0]
    scale = axis("", min(usual) - 1, max(usual) + 1, 0.08)
    step = (scale.high - scale.low) / 8
    low, high, ticks = scale.low, scale.high, list(scale.ticks)
    if above := [value for value in known if value > max(usual)]:
        ticks.append(
            (
                high := high + step,
                "exact" if min(above) == math.inf else f"≥ {math.floor(min(above))}",
            )
        )
        ax.axhline(high - step / 2, color=MUTED, linewidth=0.6, linestyle=":")
    if -math.inf in known:
        ticks.append((low := low - step, "−∞"))
    ax.set_yticks([value for value, _ in ticks], [name for _, name in ticks])
    ax.set_ylim(low - step / 2, high + step)
    return lambda value: high if value > max(usual) else low if value == -math.inf else value
