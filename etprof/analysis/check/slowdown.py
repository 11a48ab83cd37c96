"""How much slower a program became, with the machine's drift taken out. docs/comparing.md gives the method."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from etprof.analysis.comparison import layers
from etprof.analysis.tables import Tables

_FLOOR = 0.02  # no two runs are trusted to agree better than this
_FEW = 5  # with fewer samples their spread says nothing
_FEW_NOISE = 0.25
_TICK_MS = 0.001  # XNNPACK counts whole microseconds
_WITNESS = 0.25  # of the time: less unchanged work than this cannot speak for the machine
_NAMED_SHARE, _NAMED_CHANGE = (
    0.01,
    0.1,
)  # a layer is named if it moves the whole by the first, and itself by the second


@dataclass(frozen=True)
class Level:
    """Other work on the machine only ever adds time, so the fast end of the samples is the steadiest."""

    value: float = 0.0
    noise: float = 0.0

    @classmethod
    def of(cls, samples: Sequence[float] | np.ndarray, tick: float = 0.0) -> "Level":
        values = np.asarray(samples, float)
        values = np.sort(values[~np.isnan(values)])
        if not values.size:
            return cls()
        low, fastest = float(np.percentile(values, 10)), values[: max(_FEW, values.size // 10 + 1)]
        return cls(low, max(float(np.ptp(fastest)), tick, _FEW_NOISE * low * (values.size < _FEW)))


@dataclass(frozen=True)
class Slowdown:
    """In percent of the baseline's time."""

    pct: float
    noise_pct: float
    drift: float  # PyTorch's time for unchanged work, new over old; NaN where nothing tells
    layers: dict[str, float]  # what each layer that moved adds, largest first


def samples(tables: Tables) -> tuple[float, ...]:
    measurement = tables.measurement
    if tables.untraced:
        return measurement.timings["et"]
    return measurement.trace.totals if measurement.trace else ()


def slowdown(new: Tables, old: Tables) -> Slowdown:
    """The surer of two readings: the whole run against PyTorch, and the layers against each other."""
    merged = layers.groups([old, new])
    before, after = _work(old, merged), _work(new, merged)
    unchanged = [layer for layer, work in before.items() if after.get(layer) == work]
    drift = _drift(new, old, merged, unchanged, before == after) if new.untraced else math.nan
    # PyTorch reacts to a busy machine more than the runtime does. So it can excuse a slowdown, but never make one.
    slowest, fastest = (1.0, 1.0) if math.isnan(drift) else (max(drift, 1), min(drift, 1))

    was, now = Level.of(samples(old)), Level.of(samples(new))
    whole = now.value / was.value / slowest
    readings = [(whole - 1, _FLOOR + math.hypot(was.noise, now.noise / slowest) / was.value)]
    moved = {}
    if old.measurement.trace and new.measurement.trace and before and after:
        olds, news = _kernel_levels(old, merged), _kernel_levels(new, merged)
        total = Level.of(old.measurement.trace.totals).value or math.inf
        common = _common_ratio(news, olds, unchanged)
        machine = (
            1.0 if math.isnan(common) else max(common, fastest)
        )  # most layers may truly have become faster
        if not math.isnan(common):
            changes = _changes(news, olds, machine).values()
            noise = math.hypot(*(each.noise for each in changes))
            readings.append((sum(each.value for each in changes) / total, _FLOOR + noise / total))
        for layer, change in _changes(news, olds, min(machine, slowest)).items():
            if abs(change.value) - change.noise > max(
                _NAMED_SHARE * total, _NAMED_CHANGE * olds[layer].value
            ):
                moved[layer] = 100 * change.value / total
    change_of_whole, noise = max(readings, key=lambda reading: reading[0] - reading[1])
    return Slowdown(
        100 * change_of_whole,
        100 * noise,
        drift,
        dict(sorted(moved.items(), key=lambda each: -each[1])),
    )


def _work(tables: Tables, merged: Mapping[str, str]) -> dict[str, list[object]]:
    found: dict[str, list[object]] = defaultdict(list)
    for call in tables.measurement.calls:
        found[merged[call.id]].append((call.id, call.shape, call.macs if call.macs > 0 else 0))
    return dict(found)


def _drift(
    new: Tables, old: Tables, merged: Mapping[str, str], unchanged: list[str], same: bool
) -> float:
    """A layer that grew slows PyTorch's total as well, so the total speaks only for a model that did not change."""
    was, now = (Level.of(each.measurement.timings.get("torch", ())).value for each in (old, new))
    if same and was and now:
        return now / was
    olds, news = (_levels([(merged.get(op.call, op.module), op.durations) for op in each.measurement.eager])
                  for each in (old, new))  # fmt: skip
    return _common_ratio(news, olds, unchanged)


def _kernel_levels(tables: Tables, merged: Mapping[str, str]) -> dict[str, Level]:
    series = zip(tables.kernels["layer"], tables.attribution.kernels)
    tick = _TICK_MS if tables.measurement.trace and tables.measurement.trace.unit == "ms" else 0
    return _levels([(merged[layer], kernel.event.durations) for layer, kernel in series], tick)


def _levels(series: Sequence[tuple[str, Sequence[float]]], tick: float = 0.0) -> dict[str, Level]:
    grouped = defaultdict(list)
    for layer, durations in series:
        grouped[layer].append(durations)
    return defaultdict(
        Level, {layer: Level.of(np.nansum(each, axis=0), tick) for layer, each in grouped.items()}
    )


def _common_ratio(
    news: Mapping[str, Level], olds: Mapping[str, Level], among: Sequence[str]
) -> float:
    """The median of new over old, weighted by time."""
    pairs = [(news[layer].value, olds[layer].value) for layer in among]
    ratios = sorted((now / was, was) for now, was in pairs if now and was)
    weights = np.cumsum([weight for _, weight in ratios])
    if not ratios or weights[-1] < _WITNESS * sum(each.value for each in olds.values()):
        return math.nan
    return ratios[int(np.searchsorted(weights, weights[-1] / 2))][0]


def _changes(
    news: Mapping[str, Level], olds: Mapping[str, Level], machine: float
) -> dict[str, Level]:
    pairs = {layer: (news[layer], olds[layer]) for layer in [*olds, *news]}
    return {
        layer: Level(now.value / machine - was.value, math.hypot(now.noise / machine, was.noise))
        for layer, (now, was) in pairs.items()
    }
