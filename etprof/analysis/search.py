"""Which modules to keep in float.

The search works on any function from a set of quantized modules to the output's SQNR.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache

from etprof.records.graph import Call
from etprof.records.measurement import Sensitivity, Trial

_BOUND_DB = 300  # stands in for infinity when decibels become noise


def _lineage(module: str) -> list[str]:
    """From the root, which is "", down to `module` itself."""
    path = module.split(".") if module else []
    return [".".join(path[:depth]) for depth in range(len(path) + 1)]


class Search:
    """`modules` are those with quantized operators of their own.

    Keeping one in float keeps all under it too.
    """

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
            for ancestor in _lineage(module):
                self._under[ancestor].add(module)
        self._macs: Counter[str] = Counter()
        for call in calls:
            if call.macs > 0:
                self._macs[call.module] += int(call.macs)

    def sensitivity(self) -> tuple[Sensitivity, ...]:
        """For every module that holds something quantized, the most gain first."""
        names = []
        for module in self._order:
            names += _lineage(module)[1:] or [""]  # the root has a row only for its own operators
        macs: Counter[str] = Counter()
        for module, count in self._macs.items():
            macs.update(dict.fromkeys(_lineage(module), count))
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
            wider = quantized | self._modules.intersection(_lineage(module))
            if wider != quantized and self._sqnr(wider) >= target_db:
                quantized = wider
                steps.append(self.trial(quantized))
        return steps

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
            return next((name for name in _lineage(module) if name in blocks), module)

        return tuple(dict.fromkeys(outermost(module) for module in self._order if module in kept))
