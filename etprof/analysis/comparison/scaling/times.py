"""The times of whole runs and of layers in each variant, with their noise."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from etprof.analysis import clocks, intervals
from etprof.analysis.comparison.layers import groups
from etprof.analysis.layers import NAN, Cells, total
from etprof.analysis.tables import Tables

SHORTEST_MS = 0.005  # a delegate may count whole microseconds, so shorter times are too coarse
_TICK_MS = 0.001


@dataclass(frozen=True)
class Time:
    """A median time, and how far noise may have moved it either way."""

    ms: float = NAN
    noise: float = NAN

    @classmethod
    def of(cls, ms: float, runs: Sequence[float] | np.ndarray, tick: float = 0.0) -> "Time":
        if np.isnan(runs).all():
            return cls(ms, NAN)
        margin = intervals.margin(runs)
        if math.isnan(margin):
            margin = intervals.FEW_RUNS_NOISE * ms
        return cls(ms, max(margin, intervals.BETWEEN_PROCESSES * ms, tick / 2))

    def beats(self, other: "Time") -> bool:
        """Whether it is shorter than `other` by more than their noise."""
        return other.ms - self.ms > math.hypot(self.noise, other.noise)


@dataclass(frozen=True)
class Layer:
    """One layer in every variant. Each dict is by the variant's name."""

    name: str
    module: str
    op: str
    backend: str
    times: dict[str, Time]
    shares: dict[str, float]  # percentages of the traced run
    macs: dict[str, float]

    def cells(self, first: str, last: str) -> Cells:
        """The columns that the tables of both kinds of scaling start with."""
        return {
            "layer": self.name,
            "module": self.module,
            "op": self.op,
            "backend": self.backend,
            "first_ms": self.times[first].ms,
            "last_ms": self.times[last].ms,
            "first_pct": self.shares[first],
            "last_pct": self.shares[last],
        }


COLUMNS: Cells = {
    **dict.fromkeys(["layer", "module", "op", "backend"], ""),
    **dict.fromkeys(["first_ms", "last_ms", "first_pct", "last_pct"], NAN),
}


def run_time(tables: Tables) -> Time:
    return Time.of(tables.summary["et_ms"], clocks.whole_runs(tables.measurement))


def layers(variants: Mapping[str, Tables]) -> list[Layer]:
    """The layers that have a time, in run order. Without layer names, they are the kernels."""
    merged = groups(list(variants.values()))
    found: dict[str, Layer] = {}
    for (variant, tables), merged_row in zip(variants.items(), merged.row_of):
        has_names = tables.layers["kind"].eq("layer").any()
        row_of = merged_row if has_names else {}
        runs = defaultdict(list)
        for layer, kernel in zip(tables.kernels["layer"], tables.attribution.kernels):
            runs[row_of.get(layer, layer)].append(kernel.event.durations)
        rows = defaultdict(list)
        for row in tables.layers.dropna(subset="et_ms").to_dict("records"):
            rows[row_of.get(row["layer"], row["layer"])].append(row)

        whole = tables.summary["traced_ms"]
        for name, parts in rows.items():
            if name not in found:
                found[name] = _without_times(name, parts, list(variants))
            ms = total(part["et_ms"] for part in parts)
            summed = np.nansum(runs[name], axis=0) if runs[name] else ()
            found[name].times[variant] = Time.of(ms, summed, _TICK_MS)
            found[name].shares[variant] = 100 * ms / whole if whole else NAN
            found[name].macs[variant] = total(part["macs"] for part in parts)
    return list(found.values())


def _without_times(name: str, parts: list[Cells], variants: list[str]) -> Layer:
    """`parts` are the rows of one variant's layer table that were merged into this layer."""
    own = next((part for part in parts if part["layer"] == name), None)
    module, op = (own["module"], own["op"]) if own else ("", name.strip("()"))
    backends = {part["backend"] for part in parts} - {""}
    return Layer(
        name,
        module,
        op,
        "mixed" if len(backends) > 1 else "".join(backends),
        times=dict.fromkeys(variants, Time()),
        shares=dict.fromkeys(variants, NAN),
        macs=dict.fromkeys(variants, NAN),
    )
