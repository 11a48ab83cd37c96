"""What to keep in float.

The search works on any function from a set of quantized places to the output's SQNR. A place is
what a recipe can name: a module, or a layer.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache

from etprof.analysis.attribution.calls import lineage
from etprof.records.graph import Call
from etprof.records.measurement import Sensitivity, Trial

_BOUND_DB = 300  # stands in for infinity when decibels become noise


def _split(group: list[str]) -> list[list[str]]:
    """Into the places that do the same job in different blocks, or else into halves."""
    roles = defaultdict(list)
    for place in group:
        roles[re.sub(r"(^|\.)\d+(?=[.:]|$)", "*", place)].append(place)
    if 1 < len(roles) <= len(group) / 2:
        return list(roles.values())
    middle = len(group) // 2
    return [group[:middle], group[middle:]] if middle else []


class FloatSelection:
    """`modules` are the places with quantized operators of their own."""

    def __init__(
        self,
        modules: Sequence[str],
        calls: Sequence[Call],
        simulate: Callable[[Collection[str]], float],
    ) -> None:
        self._modules, self._sqnr = frozenset(modules), cache(simulate)
        self._order = list(modules)
        # Those of `modules` that lie under each one of them, and under each of its ancestors.
        self._under: dict[str, set[str]] = defaultdict(set)
        for module in modules:
            for ancestor in lineage(module):
                self._under[ancestor].add(module)
        self._macs: Counter[str] = Counter()
        for call in calls:
            if call.macs > 0:
                place = call.id if call.id in self._modules else call.module
                self._macs[place] += int(call.macs)

    def sensitivity(self) -> tuple[Sensitivity, ...]:
        """For every module that holds something quantized, the most gain first."""
        names = []
        for module in self._order:
            names += lineage(module)[1:] or [""]  # the root has a row only for its own operators
        macs: Counter[str] = Counter()
        for module, count in self._macs.items():
            macs.update(dict.fromkeys(lineage(module), count))
        start, rows = self._sqnr(self._modules), []
        for name in dict.fromkeys(names):
            under = frozenset(self._under[name])
            kept = self._sqnr(self._modules - under)
            gain = kept - start if kept != start else 0.0  # infinity less infinity is no gain
            rows.append(Sensitivity(name, self._sqnr(under), kept, gain, macs[name]))
        return tuple(sorted(rows, key=lambda row: (-row.gain_db, row.alone_sqnr_db)))

    def cheapest(self, target_db: float) -> list[Trial]:
        """The steps from all in float to the most that can be quantized within the target.

        The last step is the answer. Modules are quantized in order of the noise that they add for
        the MACs that they bring. Going this way round finds faults that hide each other: with two
        ruinous blocks, keeping either one in float gains nothing.
        """
        if self._sqnr(self._modules) >= target_db:
            return [self.everything()]

        def price(module: str) -> float:
            alone = max(min(self._sqnr(frozenset([module])), _BOUND_DB), -_BOUND_DB)
            return 10 ** (-alone / 10) / (self._macs[module] + 1)

        quantized: frozenset[str] = frozenset()
        steps = [self.trial(quantized)]
        for module in sorted(self._order, key=price):
            wider = quantized | self._modules.intersection(lineage(module))
            if wider != quantized and self._sqnr(wider) >= target_db:
                quantized = wider
                steps.append(self.trial(quantized))
        return steps

    def quickly(self, target_db: float, may_go_on: Callable[[], bool]) -> Trial:
        """The most that can be quantized within the target, in far fewer tries than `cheapest`.

        It adds whole groups, those with the most MACs first, and splits one that adds too much
        noise. It has an answer whenever `may_go_on` stops it.
        """
        quantized: frozenset[str] = frozenset()
        groups = [self._order]
        while groups:
            group = max(groups, key=lambda each: sum(self._macs[place] for place in each))
            groups.remove(group)
            if self._sqnr(quantized.union(group)) >= target_db:
                quantized = quantized.union(group)
            else:
                groups += _split(group)
            if not may_go_on():
                break
        return self.trial(quantized)

    def trial(self, quantized: frozenset[str]) -> Trial:
        kept = self._modules - quantized
        in_float = sum(self._macs[module] for module in kept)
        whole = sum(self._macs[module] for module in self._modules)
        return Trial(self._shortest(kept), 100 * in_float / (whole or 1), self._sqnr(quantized))

    def everything(self) -> Trial:
        return self.trial(self._modules)

    def _shortest(self, kept: frozenset[str]) -> tuple[str, ...]:
        """The same set in few names: a block stands for its parts if all of them are kept."""
        blocks = {name for name, under in self._under.items() if len(under) > 1 and under <= kept}

        def outermost(module: str) -> str:
            return next((name for name in lineage(module) if name in blocks), module)

        return tuple(dict.fromkeys(outermost(module) for module in self._order if module in kept))
