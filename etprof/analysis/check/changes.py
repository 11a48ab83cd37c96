"""How each figure changed from a baseline, and in which layers."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import pandas as pd

from etprof.analysis import clocks
from etprof.analysis.check import slowdown as gate_timing
from etprof.analysis.comparison import layers
from etprof.analysis.tables import Tables
from etprof.errors import EtprofError
from etprof.records.measurement import DEVICE, ESTIMATE, HOST

FIGURES = {
    "max_slowdown": "et_ms",
    "max_sqnr_drop": "sqnr_db",
    "max_size_growth": "pte_bytes",
    "max_memory_growth": "arena_bytes",
    "max_cycles_growth": "et_cycles",
    "max_sram_growth": "sram_peak_bytes",
}
_ADVICE = {
    "et_ms": "profile both so that they run, or give each a device's dump",
    "sqnr_db": "profile both with the float model, so that errors are measured",
    "pte_bytes": "pass pte= when inspecting",
    "arena_bytes": "pass pte= when inspecting",
    "et_cycles": "profile both for an Ethos-U backend, or give each a dump in cycles",
    "sram_peak_bytes": "profile both for an Ethos-U backend",
}
_ORIGINS = {HOST: "the host", DEVICE: "a device's dump", ESTIMATE: "an estimate"}
_EXACT_DB = 100.0  # above this only float32's rounding is left, and it differs between CPUs
_NAMED_DB = 1.0


@dataclass(frozen=True)
class Change:
    """`change` is positive for the worse: in dB for SQNR, and otherwise in percent of the baseline."""

    figure: str
    baseline: float
    new: float
    change: float
    noise: float = 0.0
    layers: dict[str, float] = field(default_factory=dict)  # each one's part in it, worst first
    remark: str = ""
    drift: float = math.nan  # of the machine, if it is known and so allowed for

    def exceeds(self, limit: float) -> bool:
        return self.change - self.noise > limit


class Changes:
    def __init__(self, new: Tables, old: Tables) -> None:
        self._new, self._old = new, old

    def of(self, figure: str) -> Change:
        """Raises if the two profiles cannot answer, since a gate that cannot look must not pass."""
        key = (
            "et_cycles"
            if figure == "et_ms" and "cycles" in (self._old.unit, self._new.unit)
            else figure
        )
        was, now = (each.summary.get(key) for each in (self._old, self._new))
        if figure in ("et_ms", "et_cycles"):
            self._check_clocks(figure)
        for name, value in (("the baseline", was), ("the new profile", now)):
            if pd.isna(value):
                raise EtprofError(
                    "Checking",
                    f"{name} has no {key}",
                    f"{_ADVICE[figure]}; or leave that limit out",
                )
        assert was is not None and now is not None
        if figure == "et_ms":
            return self._time(key, was, now)
        if figure == "sqnr_db":
            return self._sqnr(was, now)
        growth = 100 * (now - was) / was if was else math.inf if now else 0.0
        if figure == "et_cycles":
            return self._cycles(was, now, growth)
        if figure == "pte_bytes":
            moved = self._moved("weight_bytes", 0) if growth else {}
            return Change(figure, was, now, growth, layers=moved)
        return Change(figure, was, now, growth)

    def _check_clocks(self, figure: str) -> None:
        was, now = self._old.origin, self._new.origin
        if was and now and was != now:
            cause = f"the baseline's times are from {_ORIGINS[was]}, and the new ones from {_ORIGINS[now]}"
            raise EtprofError("Checking", cause, "a baseline that was measured in the same way")
        if figure == "et_ms" and now == ESTIMATE:
            raise EtprofError(
                "Checking", "the times are estimates, not measurements", "max_cycles_growth"
            )
        if figure == "et_ms" and was == now == DEVICE and self._old.clock != self._new.clock:
            raise EtprofError(
                "Checking",
                "the two dumps differ in unit or clock",
                "the same time_unit and clock_hz",
            )
        if (
            figure == "et_ms"
            and was
            and now
            and len({p.untraced for p in (self._old, self._new)}) > 1
        ):
            raise EtprofError(
                "Checking", "only one of the two has untraced times", "etprof.profile for both"
            )

    def _time(self, key: str, was: float, now: float) -> Change:
        if not gate_timing.Level.of(gate_timing.samples(self._old)).value:
            raise EtprofError("Checking", "the baseline's runs took no time", _ADVICE["et_ms"])
        found = gate_timing.slowdown(self._new, self._old)
        remark = (
            "There are no PyTorch times for unchanged work, so a slower machine reads as a slowdown."
            if math.isnan(found.drift)
            else f"PyTorch took {found.drift:.2f} times as long as in the baseline for the work that did not change."
        )
        return Change(key, was, now, found.pct, found.noise_pct, found.layers, remark, found.drift)

    def _sqnr(self, was: float, now: float) -> Change:
        """The output that fell most, which need not be the worst one."""
        olds, news = (
            {o.name: o.metrics["sqnr_db"] for o in p.measurement.outputs}
            for p in (self._old, self._new)
        )
        pairs = [(was, now), *((olds[name], news[name]) for name in olds if name in news)]
        was, now = max(
            (pair for pair in pairs if not math.isnan(_drop(*pair))), key=lambda pair: _drop(*pair)
        )
        old, new = self._layers
        drops = {
            layer: _drop(old["local_sqnr_db"][layer], value)
            for layer, value in new["local_sqnr_db"].items()
        }
        moved = {layer: drop for layer, drop in drops.items() if abs(drop) > _NAMED_DB}
        return Change("sqnr_db", was, now, _drop(was, now), layers=_worst_first(moved))

    def _cycles(self, was: float, now: float, growth: float) -> Change:
        """An estimate counts the NPU alone, so a layer that leaves it would otherwise read as a saving."""
        old, new = (each["kind"].eq("layer") & each["et_cycles"].isna() for each in self._layers)
        moved = {
            layer: 100 * cycles / (was or 1)
            for layer, cycles in self._moved("et_cycles", 0.001 * was).items()
        }
        if lost := list(new.index[new & ~old]):
            remark = f"The new cycle count leaves out {len(lost)} of the layers that ran, such as {lost[0]}, so it fails."
            return Change(
                "et_cycles",
                was,
                now,
                math.inf,
                layers=dict.fromkeys(lost, math.inf) | moved,
                remark=remark,
            )
        return Change("et_cycles", was, now, growth, layers=moved)

    def _moved(self, column: str, least: float) -> dict[str, float]:
        old, new = (
            each[column].mask(each["kind"].isin(["absent", "removed"]), 0) for each in self._layers
        )
        return _worst_first(
            {layer: change for layer, change in (new - old).items() if abs(change) > least}
        )

    @cached_property
    def _layers(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        table = layers.table({"old": self._old, "new": self._new}).set_index("layer")
        return table[table["variant"] == "old"], table[table["variant"] == "new"]

    def notes(self) -> list[str]:
        old, new, found = self._old, self._new, []
        if HOST in (old.origin, new.origin) and (
            changes := clocks.machine_changes(old.measurement, new.measurement)
        ):
            found.append(
                f"The profiles come from different machines or thread counts ({changes}), so a verdict on time is "
                "rough. Profile the baseline on the same machine."
            )
        if changes := clocks.software_changes(old.measurement, new.measurement):
            found.append(f"The versions differ ({changes}).")
        was, now = _build(old), _build(new)
        if was != now:
            found.append(f"The baseline is {was}, and the new profile is {now}.")
        return found


def _build(tables: Tables) -> str:
    backend = tables.measurement.recipe.backend  # a dump alone names none
    return f"{tables.title} as {tables.recipe.label}" + (f" on {backend}" if backend else "")


def _drop(was: float, now: float) -> float:
    was, now = min(was, _EXACT_DB), min(now, _EXACT_DB)  # in this order, NaN stays NaN
    return 0.0 if was == now else was - now


def _worst_first(changes: dict[str, float]) -> dict[str, float]:
    return dict(sorted(changes.items(), key=lambda each: -each[1]))
