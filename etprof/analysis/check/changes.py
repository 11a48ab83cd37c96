"""How each figure changed from a baseline, and in which layers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import pandas as pd

from etprof.analysis import clocks
from etprof.analysis.accuracy import quality
from etprof.analysis.accuracy.sample_noise import held_to_target
from etprof.analysis.check.slowdown import run_level, slowdown
from etprof.analysis.comparison import matching
from etprof.analysis.comparison.layers import difference_table
from etprof.analysis.intervals import BETWEEN_PROCESSES
from etprof.analysis.memory import sram_by_layer
from etprof.analysis.tables import Tables
from etprof.errors import EtprofError
from etprof.records.measurement import DEVICE, ESTIMATE, HOST, REMOTE, Output

FIGURES = {
    "max_slowdown": "et_ms",
    "max_sqnr_drop": "sqnr_db",
    "max_size_growth": "pte_bytes",
    "max_memory_growth": "arena_bytes",
    "max_cycles_growth": "et_cycles",
    "max_sram_growth": "sram_peak_bytes",
    "max_rss_growth": "peak_rss_bytes",
    "max_kl_rise": "kl",
}
NON_FINITE = "non_finite"  # every check tests this figure, so it has no limit argument
_ADVICE = {
    "et_ms": "use profiles that were run, or give each a dump from a device",
    "sqnr_db": "profile both with the float model, so that errors are measured",
    "pte_bytes": "pass pte= when inspecting",
    "arena_bytes": "pass pte= when inspecting",
    "et_cycles": "profile both for an Ethos-U backend, or give each a dump in cycles",
    "sram_peak_bytes": "profile both for an Ethos-U backend",
    "peak_rss_bytes": "use profiles that were run, on this machine or on a device",
}
_ORIGINS = {
    HOST: "the host",
    REMOTE: "a device",
    DEVICE: "a device's dump",
    ESTIMATE: "an estimate",
}
_EXACT_DB = 100.0  # above this only float32's rounding is left, and it differs between CPUs
_NAMED_DB = 1.0  # a layer is listed if its local SQNR moved by more than this
_SAME_RMS = 0.01  # outputs whose RMS differs by less than this fraction count as the same
_HIDDEN_PCT = 10  # a check is undecided if noise could hide a change this far over the limit

PASSED, UNDECIDED, FAILED = range(3)  # from best to worst


@dataclass(frozen=True)
class Change:
    """How one figure changed. A positive `change` is worse: dB for SQNR, nats for KL, else %."""

    figure: str
    baseline: float
    new: float
    change: float
    noise: float = 0.0
    layers: dict[str, float] = field(default_factory=dict)  # each layer's share, worst first
    remark: str = ""
    drift: float = math.nan  # the change in the machine's speed that was corrected for, if known
    at_most: float = -math.inf  # for a time: the largest change that the noise allows

    def outcome(self, limit: float) -> int:
        """Return PASSED or FAILED, or UNDECIDED if the noise is too large to tell."""
        if self.change - self.noise > limit:
            return FAILED
        if self.change > limit + 100 * BETWEEN_PROCESSES:
            return UNDECIDED
        if self.at_most > limit + _HIDDEN_PCT:
            return UNDECIDED
        return PASSED


class Changes:
    def __init__(self, new: Tables, old: Tables) -> None:
        self._new, self._old = new, old

    def of(self, figure: str, limit: float) -> Change:
        """Return the change in `figure`. If it is measured in several ways, return the worst.

        Raises if either profile lacks what is needed, because a check that could not be made must
        not pass.
        """
        if figure in ("et_ms", "et_cycles"):
            self._check_origins()
        if figure in ("et_ms", "peak_rss_bytes"):
            self._check_devices()
        key = figure
        if figure == "et_ms":
            self._check_clocks()
            if "cycles" in (self._old.unit, self._new.unit):
                key = "et_cycles"
        was, now = (each.summary.get(key, math.nan) for each in (self._old, self._new))
        for name, value in (("the baseline", was), ("the new profile", now)):
            if pd.isna(value):
                raise _cannot_check(
                    f"{name} has no {key}", f"{_ADVICE[figure]}; or leave that limit out"
                )

        if figure == "et_ms":
            readings = self._time(key, was, now)
            return max(readings, key=lambda each: (each.outcome(limit), each.change - each.noise))
        if figure == "sqnr_db":
            return self._sqnr(was, now)
        if figure == "et_cycles":
            return self._cycles(was, now)
        return Change(figure, was, now, _growth(was, now), layers=self._sizes(figure, was, now))

    def _sizes(self, figure: str, was: float, now: float) -> dict[str, float]:
        """Return the layers behind a change in size or memory, each with its bytes."""
        layers = self._new.layers
        if figure == "pte_bytes" and was != now:
            return self._changed_layers("weight_bytes", 0)
        if figure == "sram_peak_bytes" and now > was and "sram_bytes" in layers:
            needs = sram_by_layer(layers)
            return worst_first(needs[(needs > was) | (needs == needs.max())])
        if figure == "arena_bytes" and now > was:
            memory = self._new.memory
            live = memory[memory["at_peak"] & (memory["layer"] != "")]
            return worst_first(live.groupby("layer")["bytes"].sum())
        return {}

    def _check_origins(self) -> None:
        was, now = self._old.origin, self._new.origin
        if was and now and was != now:
            raise _cannot_check(
                f"the baseline's times are from {_ORIGINS[was]}, and the new ones from "
                f"{_ORIGINS[now]}",
                "a baseline that was measured in the same way",
            )

    def _check_devices(self) -> None:
        was, now = _where_it_ran(self._old), _where_it_ran(self._new)
        if was != now:
            cause = f"the baseline ran on {was}, and the new profile on {now}"
            raise _cannot_check(cause, "a baseline from the same device, with the same threads")

    def _check_clocks(self) -> None:
        old, new = self._old, self._new
        if new.summary["emulated"]:
            raise _cannot_check(
                "the times are an emulator's", "real hardware, or leave that limit out"
            )
        if new.origin == ESTIMATE:
            raise _cannot_check("the times are estimates, not measurements", "max_cycles_growth=")
        if old.origin == new.origin == DEVICE and old.clock != new.clock:
            raise _cannot_check(
                "the two dumps differ in unit or clock", "the same time_unit= and clock_hz="
            )
        if old.origin and new.origin and old.untraced != new.untraced:
            raise _cannot_check("only one of the two has untraced times", "etprof.profile for both")

    def _time(self, key: str, was: float, now: float) -> list[Change]:
        if not run_level(self._old).value:
            raise _cannot_check("the baseline's runs took no time", _ADVICE["et_ms"])
        found = slowdown(self._new, self._old)
        remark = self._describe_drift(found.drift)
        layers = worst_first(found.layers)
        same_runs = run_level(self._old) == run_level(self._new)
        at_most = 0 if same_runs else 100 * found.at_most
        change = Change(key, was, now, 0, 0, layers, remark, found.drift, at_most)
        return [
            replace(change, change=100 * reading.value, noise=100 * reading.noise)
            for reading in found.readings
        ]

    def _describe_drift(self, drift: float) -> str:
        if not math.isnan(drift):
            return f"The machine took {drift:.2f} times as long as before for a fixed workload."
        was, now = self._old.measurement.fixed_workload, self._new.measurement.fixed_workload
        consequence = "so a slower machine looks like a slowdown"
        if now is None or self._new.origin == DEVICE:
            return f"No fixed workload was timed beside the new runs, {consequence}."
        if was is None:
            cause = "The baseline has no times of a fixed workload"
        else:
            cause = f"The fixed workloads differ ({was.name}; {now.name})"
        return f"{cause}, {consequence}. Profile the baseline again to allow for the machine."

    def non_finite(self) -> list[Change]:
        """Return a change that fails any check, if the new outputs have NaN or a new infinity."""
        was, now = (quality.non_finite(each.measurement.outputs) for each in (self._old, self._new))
        if not now:
            return []
        remark = (
            f"The output {next(iter(now))!r} contains NaN, or infinity in only one of the "
            "program and the float model. That fails "
            "every check, whatever its limits."
        )
        return [Change(NON_FINITE, sum(was.values()), sum(now.values()), math.inf, remark=remark)]

    def _sqnr(self, was: float, now: float) -> Change:
        """Return the change of the output or part whose SQNR fell the most."""
        remark = ""
        outputs = self._old.measurement.outputs, self._new.measurement.outputs
        for before, after in quality.paired(*outputs):
            if _drop(before.sqnr_db, after.sqnr_db) > _drop(was, now):
                was, now = before.sqnr_db, after.sqnr_db
                remark = f"{after.subject} lost the most, so its SQNR is the one shown."
        for name, before_db, after_db in _worst_samples(*outputs):
            if _drop(before_db, after_db) > _drop(was, now):
                was, now = before_db, after_db
                remark = f"One sample of {name!r} reads far below the rest, so the SQNR is its own."
        if lost := _lost_outputs(*outputs):
            was, now = lost[0].sqnr_db, -math.inf
            remark = f"{lost[0].subject} has no finite value left to compare."
        remark = f"{remark} {_describe_other_samples(*outputs)}".strip()
        # NaN fails the check even if the baseline had it too.
        drop = math.inf if quality.non_finite(outputs[1]) else _drop(was, now)
        return Change("sqnr_db", was, now, drop, 0, self.local_drops(), remark)

    def local_drops(self) -> dict[str, float]:
        """Return the drop in local SQNR of each layer where it changed."""
        old, new = (each["local_sqnr_db"] for each in self._layers)
        drops = old.combine(new, _drop)
        return worst_first(drops[drops.abs() > _NAMED_DB])

    def _cycles(self, was: float, now: float) -> Change:
        """Return the change in cycles.

        Estimates count only NPU cycles, so a layer that leaves the NPU must not pass as a saving.
        """
        moved = {
            layer: 100 * cycles / (was or 1)
            for layer, cycles in self._changed_layers("et_cycles", 0.001 * was).items()
        }
        old, new = (each["kind"].eq("layer") & each["et_cycles"].isna() for each in self._layers)
        lost = new.index[new & ~old]
        if lost.empty:
            return Change("et_cycles", was, now, _growth(was, now), layers=moved)
        remark = (
            f"The new cycle count leaves out {len(lost)} of the layers that ran, such as "
            f"{lost[0]}, so it fails."
        )
        moved = dict.fromkeys(lost, math.inf) | moved
        return Change("et_cycles", was, now, math.inf, layers=moved, remark=remark)

    def _changed_layers(self, column: str, least: float) -> dict[str, float]:
        old, new = (
            each[column].mask(each["kind"].isin(["absent", "removed"]), 0) for each in self._layers
        )
        changes = new - old
        return worst_first(changes[changes.abs() > least])

    @cached_property
    def _layers(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The layer rows of the baseline and of the new profile, with the same index."""
        table = difference_table({"old": self._old, "new": self._new}).set_index("layer")
        return table[table["variant"] == "old"], table[table["variant"] == "new"]

    def notes(self) -> list[str]:
        old, new, found = self._old, self._new, []
        machines = clocks.machine_changes(old.measurement, new.measurement)
        if machines and HOST in (old.origin, new.origin):
            found.append(
                f"The profiles come from different machines or thread counts ({machines}), so a "
                "verdict on time is rough. Profile the baseline on the same machine."
            )
        elif HOST in (old.origin, new.origin) and (
            doubt := clocks.machine_doubt(old.measurement, new.measurement)
        ):
            found.append(f"The profiles {doubt}, so a verdict on time is rough.")
        if _where_it_ran(old) != _where_it_ran(new):
            found.append(
                f"The baseline ran on {_where_it_ran(old)}, and the new profile on "
                f"{_where_it_ran(new)}."
            )
        if matching.is_ambiguous(old.measurement.calls, new.measurement.calls):
            found.append(
                "A layer was added or removed among others of the same shape and size, so the one "
                "that is named may be any of them."
            )
        if versions := clocks.software_changes(old.measurement, new.measurement):
            found.append(f"The versions differ ({versions}).")
        was, now = _describe_build(old), _describe_build(new)
        if was != now:
            found.append(f"The baseline is {was}, and the new profile is {now}.")
        return found


def _worst_samples(old: Sequence[Output], new: Sequence[Output]) -> list[tuple[str, float, float]]:
    """Each new output that has a sample far below the rest, with each side's worst sample."""
    before = {output.name: output.by_sample for output in old}
    found = []
    for output in new:
        whole_db = output.metrics["sqnr_db"]
        worst_db = held_to_target(whole_db, output.by_sample, output.in_order)
        earlier = [each for each in before.get(output.name, ()) if not math.isnan(each)]
        if worst_db < whole_db and earlier:
            found.append((output.name, min(earlier), worst_db))
    return found


def _lost_outputs(old: Sequence[Output], new: Sequence[Output]) -> list[quality.Reading]:
    """Return the baseline's readings of the outputs that now have no finite value."""
    lost = {
        output.name
        for output in new
        if math.isnan(output.metrics["sqnr_db"]) and 0 not in output.shape
    }
    return [each for each in quality.readings(old) if each.output in lost and not each.part]


def _describe_other_samples(old: Sequence[Output], new: Sequence[Output]) -> str:
    """Warn if the samples seem to differ. Only their count and the outputs' RMS are saved."""
    if not (old and new):
        return ""
    was, now = (each[0].metrics.get("samples") for each in (old, new))
    if was and now and was != now:
        return (
            f"The samples differ ({was:.0f} in the baseline, {now:.0f} now), and that alone can "
            "move an SQNR."
        )
    was, now = (each[0].metrics.get("reference_rms") for each in (old, new))
    if was and now and abs(was - now) > _SAME_RMS * was:
        return (
            "The float model's outputs differ, so the model or the samples changed. Other samples "
            "alone can move an SQNR."
        )
    return ""


def _where_it_ran(tables: Tables) -> str:
    device = tables.measurement.device
    return clocks.describe_device(device) if device else "the host"


def _cannot_check(cause: str, advice: str) -> EtprofError:
    return EtprofError("Checking", cause, advice)


def _growth(was: float, now: float) -> float:
    if was:
        return 100 * (now - was) / was
    return math.inf if now else 0.0


def _describe_build(tables: Tables) -> str:
    backend = tables.measurement.recipe.backend  # a dump alone names none
    return f"{tables.title} as {tables.recipe.label}" + (f" on {backend}" if backend else "")


def _drop(was: float, now: float) -> float:
    was, now = min(was, _EXACT_DB), min(now, _EXACT_DB)  # this argument order keeps NaN
    return 0.0 if was == now else was - now


def worst_first(changes: dict[str, float] | pd.Series) -> dict[str, float]:
    return dict(sorted(changes.items(), key=lambda each: -each[1]))
