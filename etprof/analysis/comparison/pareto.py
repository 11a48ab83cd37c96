"""The Pareto front of a search's candidates, in time, size and accuracy."""

import math
from collections.abc import Mapping, Sequence


def front(costs: Mapping[str, Sequence[float]]) -> set[str]:
    """The names that no other beats: as low in every cost, and lower in one.

    A cost that was not measured (NaN) is left out if both lack it. If only one does, the two cannot
    be compared.
    """
    return {
        name for name, own in costs.items() if not any(_beats(each, own) for each in costs.values())
    }


def _beats(one: Sequence[float], other: Sequence[float]) -> bool:
    pairs = [pair for pair in zip(one, other) if not all(map(math.isnan, pair))]
    return all(a <= b for a, b in pairs) and any(a < b for a, b in pairs)
