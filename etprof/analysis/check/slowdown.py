"""How much slower a program became, with the machine's drift taken out.

docs/comparing.md gives the method.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from etprof.analysis import clocks
from etprof.analysis.comparison.layers import groups
from etprof.analysis.tables import Tables

FLOOR = 0.02  # no two runs are trusted to agree better than this
_FEW = 5  # with fewer samples their spread says nothing
_FEW_NOISE = 0.25
_TICK_MS = 0.001  # a delegate may count whole microseconds
_WITNESS = 0.25  # of the time: less unchanged work than this cannot speak for the machine
_NAMED_SHARE = 0.01  # a layer is named if it moves the whole by this much,
_NAMED_CHANGE = 0.1  # and itself by this much


@dataclass(frozen=True)
class Level:
    """A time, or a change of time, and how far it may be off."""

    value: float = 0.0
    noise: float = 0.0

    @classmethod
    def of(cls, samples: Sequence[float] | np.ndarray, tick: float = 0.0) -> "Level":
        """Other work only ever adds time, so the fast end of the samples is the steadiest."""
        values = np.asarray(samples, float)
        values = np.sort(values[~np.isnan(values)])
        if not values.size:
            return cls()
        low = float(np.percentile(values, 10))
        fastest = values[: max(_FEW, values.size // 10 + 1)]
        noise = max(float(np.ptp(fastest)), tick)
        if values.size < _FEW:
            noise = max(noise, _FEW_NOISE * low)
        return cls(low, noise)

    def since(self, was: "Level", machine: float) -> "Level":
        """The change from `was`, if the machine has become `machine` times as slow."""
        return Level(self.value / machine - was.value, math.hypot(self.noise / machine, was.noise))

    def share_of(self, whole: float) -> "Level":
        return Level(self.value / whole, FLOOR + self.noise / whole)


Levels = Mapping[str, Level]  # by merged layer; one that is not there takes no time


@dataclass(frozen=True)
class Slowdown:
    readings: list[Level]  # as shares of the baseline's time; the first is of the whole run
    drift: float  # PyTorch's time for unchanged work, new over old; NaN where nothing tells
    layers: dict[str, float]  # what each layer that moved adds, in percent


def run_level(tables: Tables) -> Level:
    """Of whole runs: the untraced ones if there are any, and else those of the trace."""
    measurement = tables.measurement
    if tables.untraced:
        return Level.of(measurement.timings["et"])
    return Level.of(measurement.trace.totals if measurement.trace else ())


def slowdown(new: Tables, old: Tables) -> Slowdown:
    """Two readings: the whole run against PyTorch, and the layers against each other."""
    old_rows, new_rows = groups([old, new]).row_of
    before, after = _work(old, old_rows), _work(new, new_rows)
    unchanged = [layer for layer, work in before.items() if after.get(layer) == work]
    drift = math.nan
    if clocks.beside_pytorch(new.measurement):
        # A layer that grew slows PyTorch too, so its total speaks only for an unchanged model.
        drift = _whole_drift(new, old) if before == after else math.nan
        if math.isnan(drift):
            eager = _eager_levels(new, new_rows), _eager_levels(old, old_rows)
            drift = _common_ratio(*eager, unchanged)
    # PyTorch reacts to a busy machine more than the runtime does. So it can excuse a slowdown,
    # but never make one.
    slowest, fastest = (1.0, 1.0) if math.isnan(drift) else (max(drift, 1), min(drift, 1))

    was = run_level(old)
    readings = [run_level(new).since(was, slowest).share_of(was.value)]
    moved = {}
    if old.measurement.trace and new.traced and before and after:
        olds, news = _kernel_levels(old, old_rows), _kernel_levels(new, new_rows)
        total = Level.of(old.measurement.trace.totals).value or math.inf
        machine, common = 1.0, _common_ratio(news, olds, unchanged)
        if not math.isnan(common):
            machine = max(common, fastest)  # most layers may truly have become faster
            readings.append(_sum(_changes(news, olds, machine).values()).share_of(total))
        for layer, change in _changes(news, olds, min(machine, slowest)).items():
            least = max(_NAMED_SHARE * total, _NAMED_CHANGE * olds[layer].value)
            if abs(change.value) - change.noise > least:
                moved[layer] = 100 * change.value / total
    return Slowdown(readings, drift, moved)


def _work(tables: Tables, merged: Mapping[str, str]) -> dict[str, list[object]]:
    """By merged layer, a value that is equal where two models compute the same."""
    found: dict[str, list[object]] = defaultdict(list)
    for call in tables.measurement.calls:
        found[merged[call.id]].append((call.op, call.shape, call.macs if call.macs > 0 else 0))
    return dict(found)


def _whole_drift(new: Tables, old: Tables) -> float:
    was, now = (Level.of(each.measurement.timings.get("torch", ())).value for each in (old, new))
    return now / was if was and now else math.nan


def _eager_levels(tables: Tables, merged: Mapping[str, str]) -> Levels:
    eager = tables.measurement.eager
    return _levels((merged.get(op.call, op.module), op.durations) for op in eager)


def _kernel_levels(tables: Tables, merged: Mapping[str, str]) -> Levels:
    trace = tables.measurement.trace
    layers = tables.kernels["layer"].map(merged)
    durations = [kernel.event.durations for kernel in tables.attribution.kernels]
    return _levels(zip(layers, durations), _TICK_MS if trace and trace.unit == "ms" else 0)


def _levels(series: Iterable[tuple[str, Sequence[float]]], tick: float = 0.0) -> Levels:
    grouped = defaultdict(list)
    for layer, durations in series:
        grouped[layer].append(durations)
    levels = {layer: Level.of(np.nansum(each, axis=0), tick) for layer, each in grouped.items()}
    return defaultdict(Level, levels)


def _common_ratio(news: Levels, olds: Levels, among: Sequence[str]) -> float:
    """The median of new over old, weighted by time."""
    timed = [layer for layer in among if olds[layer].value and news[layer].value]
    weights = [olds[layer].value for layer in timed]
    if not timed or sum(weights) < _WITNESS * _sum(olds.values()).value:
        return math.nan
    ratios = [news[layer].value / olds[layer].value for layer in timed]
    return float(np.quantile(ratios, 0.5, weights=weights, method="inverted_cdf"))


def _changes(news: Levels, olds: Levels, machine: float) -> Levels:
    return {layer: news[layer].since(olds[layer], machine) for layer in [*olds, *news]}


def _sum(levels: Collection[Level]) -> Level:
    """Their noises are taken to be independent."""
    noise = math.hypot(*(level.noise for level in levels))
    return Level(sum(level.value for level in levels), noise)
