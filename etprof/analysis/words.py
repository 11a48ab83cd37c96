"""Numbers and names inside sentences."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from etprof.records.recipe import count_places

T = TypeVar("T")


def count(number: object, noun: str) -> str:
    """As in "1 layer" and "2 layers"."""
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def listed(names: Sequence[str]) -> str:
    """As in "a, b and c"."""
    *most, last = names
    return f"{', '.join(most)} and {last}" if most else last


def numbered(named: Iterable[tuple[str, T]]) -> dict[str, T]:
    """By name. One that comes again becomes "name (2)", so that none is lost."""
    found: dict[str, T] = {}
    for name, value in named:
        unique, number = name, 1
        while unique in found:
            number += 1
            unique = f"{name} ({number})"
        found[unique] = value
    return found


def places(names: Sequence[str]) -> str:
    """Modules and layers by name if they are few, and else by number."""
    if 0 < len(names) <= 2 and all(names):
        return listed(names)
    return count_places(tuple(names)) or "nothing"
