"""The `Goal` of a search: what to minimize, and the limits that the result must stay within."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

TIME, SIZE, MEMORY = "time", "size", "memory"
FLOAT_MACS = "float_macs"  # what `tune` minimizes: the share of the MACs that stay in float
SQNR = "sqnr_db"
_MEMORY_FIGURES = ("peak_rss_bytes", "ram_bytes", "arena_bytes")
_LARGEST_BOUND = 1e12


def memory_figure(figures: Mapping[str, float]) -> str:
    """The name of what `minimize="memory"` lowers: the first of those that the program has."""
    known = (name for name in _MEMORY_FIGURES if not math.isnan(figures.get(name, math.nan)))
    return next(known, _MEMORY_FIGURES[-1])


@dataclass(frozen=True)
class Limit:
    """A bound on one figure, such as "top1_agreement" or "et_ms"."""

    name: str
    bound: float
    is_lower: bool  # True for `at_least`, and False for `at_most`

    def holds(self, value: float) -> bool:
        """Whether the value is within the limit. A value that was not measured (NaN) is not."""
        return bool(value >= self.bound if self.is_lower else value <= self.bound)

    def shortfall(self, value: float) -> float:
        """How far the value is outside the limit, as a fraction of the bound. 0 if it holds."""
        if self.holds(value):
            return 0.0
        bound = self.bound
        if math.isinf(bound):  # so that values can still be ranked by their distance from it
            bound = math.copysign(_LARGEST_BOUND, bound)
        distance = abs(value - bound) / (abs(bound) or 1)
        return math.inf if math.isnan(distance) else distance


@dataclass(frozen=True)
class Goal:
    minimize: str
    at_least: dict[str, float] = field(default_factory=dict)
    at_most: dict[str, float] = field(default_factory=dict)

    @property
    def limits(self) -> list[Limit]:
        lower = [Limit(name, bound, True) for name, bound in self.at_least.items()]
        return lower + [Limit(name, bound, False) for name, bound in self.at_most.items()]

    @property
    def names(self) -> list[str]:
        """The names of the figures that have a limit."""
        return list(self.at_least | self.at_most)

    @property
    def min_sqnr_db(self) -> float:
        """The lower limit on the SQNR, or minus infinity if there is none."""
        return self.at_least.get(SQNR, -math.inf)

    def missed(self, figures: Mapping[str, float]) -> list[Limit]:
        """The limits that these figures do not meet. A missing figure meets none."""
        return [each for each in self.limits if not each.holds(figures.get(each.name, math.nan))]

    def shortfall(self, figures: Mapping[str, float]) -> float:
        """The sum of every limit's shortfall. It ranks programs that all miss the goal."""
        return sum(each.shortfall(figures.get(each.name, math.nan)) for each in self.limits)

    def worst(self, name: str, values: Iterable[float]) -> float:
        """Return the worst of a figure's values, such as one for each output, given its limits."""
        found = list(values)
        if not found or any(map(math.isnan, found)):
            return math.nan
        if name in self.at_least and max(found) <= self.at_most.get(name, math.inf):
            return min(found)
        return max(found)
