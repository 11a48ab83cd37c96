"""Numbers and names inside sentences."""

from collections.abc import Sequence


def count(number: object, noun: str) -> str:
    """As in "1 layer" and "2 layers"."""
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def listed(names: Sequence[str]) -> str:
    """As in "a, b and c"."""
    *most, last = names
    return f"{', '.join(most)} and {last}" if most else last
