"""What the size of an input is, and the exponent with which a time grows with it."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from etprof.analysis.comparison.scaling.times import SHORTEST_MS, Time
from etprof.analysis.layers import NAN
from etprof.analysis.words import listed
from etprof.records.graph import Shape

_LEAST_SPAN = 1.5  # the largest size over the smallest
# With a larger standard error, an exponent of 1 could not be told from one of 1.5.
_MOST_ERROR = 0.25


class Sizes(NamedTuple):
    by_variant: dict[str, int]
    meaning: str  # completes the sentence "Size is ..."


class Exponent(NamedTuple):
    """The k of time ∝ size^k, and how far noise may have moved it either way."""

    value: float = NAN
    error: float = NAN


def measure_sizes(shapes: Mapping[str, Sequence[Shape]]) -> Sizes:
    """Size is the product of the axes that vary, such as an image's height and width.

    If several inputs grow together, the one with the fewest such axes gives it. So token ids [1, n]
    with a mask [n, n] have the size n. If they do not, size is their total number of elements.
    """
    lengths: dict[int, dict[int, np.ndarray]] = {}  # by input and axis, the length in each variant
    for number, own_shapes in enumerate(zip(*shapes.values())):
        for axis, own in enumerate(zip(*own_shapes)):
            if len(set(own)) > 1:
                lengths.setdefault(number, {})[axis] = np.array(own)
    if lengths:
        number = min(lengths, key=lambda each: len(lengths[each]))
        axes = lengths[number]
        every_axis = [each for own in lengths.values() for each in own.values()]
        if all(any(_grow_together(each, own) for own in axes.values()) for each in every_axis):
            sizes = np.prod(list(axes.values()), axis=0).tolist()
            what = "the length of axis" if len(axes) == 1 else "the product of axes"
            meaning = f"{what} {listed(list(map(str, axes)))} of input {number}"
            return Sizes(dict(zip(shapes, sizes)), meaning)
    elements = {name: sum(map(math.prod, own)) for name, own in shapes.items()}
    return Sizes(elements, "the number of elements in all inputs")


def _grow_together(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether the lengths are proportional, or differ by a constant, as n and n + 1 do."""
    return bool((one * other[0] == other * one[0]).all() or np.ptp(one - other) == 0)


def time_exponent(sizes: Mapping[str, int], times: Mapping[str, Time]) -> Exponent:
    """Fit a line to log time against log size, leaving out the times that are too short."""
    usable = {name: time for name, time in times.items() if time.ms >= SHORTEST_MS}
    weights = _slope_weights([sizes[name] for name in usable])
    if weights is None:
        return Exponent()
    slope = weights @ np.log([time.ms for time in usable.values()])
    error = math.hypot(*(weights * [time.noise / time.ms for time in usable.values()]))
    return Exponent(float(slope), error) if error <= _MOST_ERROR else Exponent()


def macs_exponent(sizes: Mapping[str, int], macs: Mapping[str, float]) -> float:
    usable = {name: value for name, value in macs.items() if value > 0}
    weights = _slope_weights([sizes[name] for name in usable])
    return NAN if weights is None else float(weights @ np.log(list(usable.values())))


def _slope_weights(sizes: Sequence[int]) -> np.ndarray | None:
    """A least-squares slope is the sum of the values times these. None if the sizes are close."""
    if not sizes or not min(sizes) or max(sizes) < _LEAST_SPAN * min(sizes):
        return None
    centred = np.log(sizes) - np.log(sizes).mean()
    return np.asarray(centred / (centred @ centred))
