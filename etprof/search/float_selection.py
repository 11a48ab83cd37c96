"""Chooses which modules to keep in float so that a quantized model meets its accuracy target.

The search needs only a function from a set of quantized places to the output's SQNR. A place is
anything that a recipe can name: a module or a single layer.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache

from etprof.analysis.attribution.calls import lineage
from etprof.records.graph import Call
from etprof.records.measurement import Sensitivity, Trial

_BOUND_DB = 300  # replaces an infinite SQNR when converting decibels to noise power


class FloatSelection:
    """Searches over `modules`, the places that directly contain quantized operators."""

    def __init__(
        self,
        modules: Sequence[str],
        calls: Sequence[Call],
        simulate: Callable[[Collection[str]], float],
    ) -> None:
        self._modules, self._sqnr = frozenset(modules), cache(simulate)
        self._order = list(modules)
        # Maps each module, and each of its ancestors, to the `modules` at or below it.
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
        """Measure each module's effect on the SQNR, sorted by the gain from keeping it in float."""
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
            gain = kept - start if kept != start else 0.0  # avoids inf - inf, which is NaN
            rows.append(Sensitivity(name, self._sqnr(under), kept, gain, macs[name]))
        return tuple(sorted(rows, key=lambda row: (-row.gain_db, row.alone_sqnr_db)))

    def cheapest(self, target_db: float) -> list[Trial]:
        """Start with everything in float, and quantize as much as the target allows.

        Returns each step; the last one is the answer. Modules are quantized in order of noise added
        per MAC. Starting from float finds problems that mask each other: if two blocks each ruin
        the output, keeping only one of them in float gains nothing.
        """
        if self._sqnr(self._modules) >= target_db:
            return [self.everything()]

        def noise_per_mac(module: str) -> float:
            alone = max(min(self._sqnr(frozenset([module])), _BOUND_DB), -_BOUND_DB)
            return 10 ** (-alone / 10) / (self._macs[module] + 1)

        quantized: frozenset[str] = frozenset()
        steps = [self.trial(quantized)]
        for module in sorted(self._order, key=noise_per_mac):
            wider = quantized | self._modules.intersection(lineage(module))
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
        """Shorten the list of names, by naming a whole block if all of its parts are kept."""
        blocks = {name for name, under in self._under.items() if len(under) > 1 and under <= kept}

        def outermost(module: str) -> str:
            return next((name for name in lineage(module) if name in blocks), module)

        return tuple(dict.fromkeys(outermost(module) for module in self._order if module in kept))
