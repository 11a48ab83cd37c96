"""Which modules to keep in float. Works on any function from a set of quantized modules to the output's SQNR."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache

from etprof.records.graph import Call
from etprof.records.measurement import Sensitivity, Trial
from etprof.records.recipe import inside

_BOUND_DB = 300  # stands in for infinity when decibels become noise


class Search:
    """`modules` are those with quantized operators of their own. Keeping one in float keeps all under it too."""

    def __init__(
        self, modules: Sequence[str], calls: Sequence[Call], simulate: Callable[[Collection[str]], float]
    ) -> None:
        self._modules, self._sqnr = frozenset(modules), cache(simulate)
        self._order = list(modules)
        self._macs: Counter[str] = Counter()
        for call in calls:
            self._macs[call.module] += int(call.macs) if call.macs > 0 else 0

    def _under(self, ancestors: Iterable[str]) -> frozenset[str]:
        return frozenset(module for ancestor in ancestors for module in self._modules if inside(module, ancestor))

    def sensitivity(self) -> tuple[Sensitivity, ...]:
        """For every module that holds something quantized, the most gain first."""
        paths = (module.split(".") for module in self._order)
        names = dict.fromkeys(".".join(path[:depth]) for path in paths for depth in range(1, len(path) + 1))
        start, rows = self._sqnr(self._modules), []
        for name in names:
            under = self._under([name])
            kept = self._sqnr(self._modules - under)
            macs = sum(count for module, count in self._macs.items() if inside(module, name))
            rows.append(Sensitivity(name, self._sqnr(under), kept, kept - start if kept != start else 0.0, macs))
        return tuple(sorted(rows, key=lambda row: (-row.gain_db, row.alone_sqnr_db)))

    def cheapest(self, target_db: float) -> list[Trial]:
        """The steps from all in float to the most that can be quantized within the target; the last is the answer.

        Modules are quantized in order of the noise that they add for the MACs that they bring. Going this way round
        finds faults that hide each other: with two ruinous blocks, keeping either one in float gains nothing.
        """
        if self._sqnr(self._modules) >= target_db:
            return [self.trial(self._modules)]

        def price(module: str) -> float:
            alone = max(min(self._sqnr(frozenset([module])), _BOUND_DB), -_BOUND_DB)
            return 10 ** (-alone / 10) / (self._macs[module] + 1)

        quantized: frozenset[str] = frozenset()
        steps = [self.trial(quantized)]
        for module in sorted(self._order, key=price):
            wider = quantized | {above for above in self._modules if inside(module, above)}
            if wider != quantized and self._sqnr(wider) >= target_db:
                quantized = wider
                steps.append(self.trial(quantized))
        return steps

    def trial(self, quantized: frozenset[str]) -> Trial:
        kept = self._modules - quantized
        share = (
            100
            * sum(self._macs[module] for module in kept)
            / (sum(self._macs[module] for module in self._modules) or 1)
        )
        return Trial(self._shortest(kept), share, self._sqnr(quantized))

    def everything(self) -> Trial:
        return self.trial(self._modules)

    def _shortest(self, kept: frozenset[str]) -> tuple[str, ...]:
        """The same set in few names: a block stands for its parts if all of them are kept."""
        names = []
        for module in (each for each in self._order if each in kept):
            path = module.split(".")
            ancestors = (".".join(path[:depth]) for depth in range(len(path) + 1))
            whole = (each for each in ancestors if self._under([each]) <= kept and len(self._under([each])) > 1)
            names.append(next(whole, module))
        return tuple(dict.fromkeys(names))
