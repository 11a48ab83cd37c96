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
from etprof.analysis.intervals import BETWEEN_PROCESSES, FEW_RUNS_NOISE, FEWEST_RUNS
from etprof.analysis.tables import Tables
from etprof.records.measurement import DEVICE

_TICK_MS = 0.001  # a delegate may count whole microseconds
# The unchanged layers must take this share of the time to be a measure of the machine's speed.
_LEAST_UNCHANGED = 0.25
# A layer is listed if its change is at least this share of the total time, and of its own time.
_NAMED_SHARE = 0.01
_NAMED_CHANGE = 0.1


@dataclass(frozen=True)
class Level:
    """A time, or a change in time, with its uncertainty."""

    value: float = 0.0
    noise: float = 0.0

    @classmethod
    def of(cls, samples: Sequence[float] | np.ndarray, tick: float = 0.0) -> "Level":
        """Use the 10th percentile: other processes only add time, so fast runs are steadiest."""
        values = np.asarray(samples, float)
        values = np.sort(values[~np.isnan(values)])
        if not values.size:
            return cls()
        low = float(np.percentile(values, 10))
        fastest = values[: max(FEWEST_RUNS, values.size // 10 + 1)]
        noise = max(float(np.ptp(fastest)), tick)
        if values.size < FEWEST_RUNS:
            noise = max(noise, FEW_RUNS_NOISE * low)
        return cls(low, noise)

    def since(self, was: "Level", machine: float) -> "Level":
        """Return the change from `was`, corrected for a machine that is `machine` times as slow."""
        return Level(self.value / machine - was.value, math.hypot(self.noise / machine, was.noise))

    def share_of(self, whole: float) -> "Level":
        return Level(self.value / whole, BETWEEN_PROCESSES + self.noise / whole)


Levels = Mapping[str, Level]  # by merged layer; a missing layer takes no time


@dataclass(frozen=True)
class Slowdown:
    readings: list[Level]  # as shares of the baseline's time; the first is of the whole run
    at_most: float  # the largest slowdown of the whole run that the noise allows, as a share
    drift: float  # the fixed workload's new time divided by its old time; NaN if unknown
    layers: dict[str, float]  # the percentage that each changed layer adds to the run time


def run_level(tables: Tables) -> Level:
    """Return the time of a whole run, from the untraced runs if any, or else from the trace."""
    return Level.of(clocks.whole_runs(tables.measurement))


def slowdown(new: Tables, old: Tables) -> Slowdown:
    """Measure the slowdown in two ways, each with its own correction for the machine's speed.

    The whole run is corrected by the fixed workload, and the sum of the layers by the layers that
    did not change.
    """
    old_rows, new_rows = groups([old, new]).row_of
    before, after = _work_signatures(old, old_rows), _work_signatures(new, new_rows)
    unchanged = [layer for layer, work in before.items() if after.get(layer) == work]
    drift = _machine_drift(new, old)
    assumed = drift or Level(1.0)
    slowest, fastest = max(assumed.value, 1), min(assumed.value, 1)

    whole_run, at_most = _whole_run(run_level(new), run_level(old), assumed)
    readings = [whole_run]
    moved = {}
    if old.measurement.trace and new.traced and before and after:
        olds, news = _kernel_levels(old, old_rows), _kernel_levels(new, new_rows)
        total = Level.of(old.measurement.trace.totals).value or math.inf
        machine, common = 1.0, _common_ratio(news, olds, unchanged)
        if not math.isnan(common):
            # If most layers were made faster, their common ratio overstates the machine's gain.
            machine = max(common, fastest)
            readings.append(_sum(_changes(news, olds, machine).values()).share_of(total))
        for layer, change in _changes(news, olds, min(machine, slowest)).items():
            least = max(_NAMED_SHARE * total, _NAMED_CHANGE * olds[layer].value)
            if abs(change.value) - change.noise > least:
                moved[layer] = 100 * change.value / total
    return Slowdown(readings, at_most, drift.value if drift else math.nan, moved)


def _work_signatures(tables: Tables, merged: Mapping[str, str]) -> dict[str, list[object]]:
    """Return a signature of each merged layer's work, for comparing two models."""
    found: dict[str, list[object]] = defaultdict(list)
    for call in tables.measurement.calls:
        found[merged[call.id]].append((call.op, call.shape, call.macs if call.macs > 0 else 0))
    return dict(found)


def _machine_drift(new: Tables, old: Tables) -> Level | None:
    """Return the fixed workload's new time over its old time, or None unless both timed it."""
    if DEVICE in (old.origin, new.origin):  # the workload was not timed along with a dump's runs
        return None
    was, now = old.measurement.fixed_workload, new.measurement.fixed_workload
    if was is None or now is None or was.name != now.name:
        return None
    before, after = Level.of(was.durations), Level.of(now.durations)
    if not (before.value and after.value):
        return None
    ratio = after.value / before.value
    return Level(ratio, ratio * math.hypot(before.noise / before.value, after.noise / after.value))


def _whole_run(now: Level, was: Level, drift: Level) -> tuple[Level, float]:
    """Return the whole run's slowdown, corrected for the machine's speed, and its upper bound."""
    change = now.since(was, drift.value)
    corrected = now.value / drift.value
    noise = math.hypot(change.noise, corrected * drift.noise / drift.value)
    at_most = (change.value + noise) / was.value
    if drift.value < 1:
        # A program may gain less from a quieter machine than the fixed workload does. So the
        # correction counts as noise: it can prevent a pass, but never cause a failure.
        noise += corrected - now.value
    return Level(change.value, noise).share_of(was.value), at_most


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
    """Return the median ratio of new to old layer time, weighted by time."""
    timed = [layer for layer in among if olds[layer].value and news[layer].value]
    weights = [olds[layer].value for layer in timed]
    if not timed or sum(weights) < _LEAST_UNCHANGED * _sum(olds.values()).value:
        return math.nan
    ratios = [news[layer].value / olds[layer].value for layer in timed]
    return float(np.quantile(ratios, 0.5, weights=weights, method="inverted_cdf"))


def _changes(news: Levels, olds: Levels, machine: float) -> Levels:
    return {layer: news[layer].since(olds[layer], machine) for layer in [*olds, *news]}


def _sum(levels: Collection[Level]) -> Level:
    """Add up times, assuming that their noise is independent."""
    noise = math.hypot(*(level.noise for level in levels))
    return Level(sum(level.value for level in levels), noise)
