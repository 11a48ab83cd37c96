"""Formats numbers and names for use in sentences."""

import math
from collections.abc import Container, Iterable, Sequence
from numbers import Integral
from typing import Any, TypeVar

from etprof.records.places import count_places

T = TypeVar("T")


def number(value: float) -> str:
    """Format to three significant digits, with an exponent only for extreme values."""
    size = abs(value)
    if not size or not 1e-4 <= size < 1e12:
        return f"{value:.3g}"
    magnitude = math.floor(math.log10(float(f"{size:.3g}")))  # after rounding: 9.996 is 10.0
    return f"{value:,.{max(2 - magnitude, 0)}f}"


def milliseconds(value: float) -> str:
    """Format a time in a suitable unit, as in "2.81 s", "0.250 ms" and "969 ns"."""
    size = float(f"{abs(value):.3g}")
    if size >= 1000:
        return f"{number(value / 1e3)} s"
    if size >= 0.1 or not size:
        return f"{number(value)} ms"
    if size >= 0.001:
        return f"{number(value * 1e3)} µs"
    return f"{number(value * 1e6)} ns"


def byte_size(amount: float) -> str:
    """Format a number of bytes, as in "12.5 KiB" and "3.0 MiB"."""
    return f"{amount / 2**20:,.1f} MiB" if amount >= 2**20 else f"{amount / 1024:,.1f} KiB"


def count(amount: Any, noun: str) -> str:
    """Format a count with its noun, as in "1 layer" and "2 layers"."""
    if amount == 1:
        return f"1 {noun}"
    return f"{amount:,} {noun}s" if isinstance(amount, Integral) else f"{amount} {noun}s"


def listed(names: Sequence[str]) -> str:
    """Join names, as in "a, b and c"."""
    *most, last = names
    return f"{', '.join(most)} and {last}" if most else last


def unused(name: str, taken: Container[str]) -> str:
    """Return `name`, or "name (2)" and so on if that is taken."""
    free, repeat = name, 1
    while free in taken:
        repeat += 1
        free = f"{name} ({repeat})"
    return free


def numbered(named: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Build a dict from (name, value) pairs, numbering repeated names so that none is lost."""
    found: dict[str, T] = {}
    for name, value in named:
        found[unused(name, found)] = value
    return found


def places(names: Sequence[str]) -> str:
    """List modules and layers by name if there are one or two, or else count them."""
    if 0 < len(names) <= 2 and all(names):
        return listed(names)
    return count_places(tuple(names)) or "nothing"
