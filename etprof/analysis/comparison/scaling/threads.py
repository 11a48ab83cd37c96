"""Which thread count to use, and which layers do not speed up with more threads."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import pandas as pd

from etprof.analysis.comparison.scaling import times
from etprof.analysis.comparison.scaling.times import Layer, Time
from etprof.analysis.findings.finding import WORTH_PCT, Finding
from etprof.analysis.layers import NAN, frame
from etprof.analysis.summary import ratio
from etprof.analysis.tables import Tables
from etprof.analysis.words import count, listed, milliseconds

_LEAST_SPEEDUP = 1.1  # a layer that gains less than this does not speed up
_MOST_WITH_NOISE = 1.3  # if noise could hide a gain this large, the layer gets no verdict
_NOISY = 0.1  # as a share of a run's time
_NAMED = 3


class ThreadScaling:
    """One program at several thread counts. `positions` has each variant's count, rising."""

    def __init__(self, variants: Mapping[str, Tables]) -> None:
        counts = {name: int(each.environment["threads"] or 1) for name, each in variants.items()}
        self.positions = {name: counts[name] for name in sorted(counts, key=counts.__getitem__)}
        self.variants = {name: variants[name] for name in self.positions}
        self.runs = {name: times.run_time(each) for name, each in self.variants.items()}
        self.first = next(iter(self.positions))
        is_emulated = any(each.summary["emulated"] for each in variants.values())
        is_timed = all(run.ms > 0 for run in self.runs.values())
        self._can_judge = len(set(counts.values())) > 1 and is_timed and not is_emulated

    @cached_property
    def last(self) -> str:
        """The variant that layers are compared at: the fastest of those with more threads."""
        others = list(self.runs)[1:]
        return min(others, key=lambda name: self.runs[name].ms, default=self.first)

    @cached_property
    def recommended(self) -> str:
        """The variant with the fewest threads that no other beats by more than the noise."""
        if not self._can_judge:
            return ""
        return next(name for name in self.runs if not self._is_beaten(name))

    def _is_beaten(self, name: str) -> bool:
        return any(other.beats(self.runs[name]) for other in self.runs.values())

    @cached_property
    def layers(self) -> list[Layer]:
        return times.layers(self.variants)

    def speedup(self, layer: Layer, variant: str) -> float:
        before, after = layer.times[self.first], layer.times[variant]
        is_measurable = self._can_judge and before.ms >= times.SHORTEST_MS
        return ratio(before.ms, after.ms) if is_measurable else NAN

    def _speeds_up(self, layer: Layer) -> bool | None:
        """None if the times are too small or too noisy to tell."""
        before, after = layer.times[self.first], layer.times[self.last]
        speedup = self.speedup(layer, self.last)
        if speedup >= _LEAST_SPEEDUP:
            return True if after.beats(before) else None
        at_most = ratio(before.ms + before.noise, after.ms - after.noise)
        if speedup < _LEAST_SPEEDUP and at_most < _MOST_WITH_NOISE:
            return False
        return None

    @cached_property
    def table(self) -> pd.DataFrame:
        rows = [
            layer.cells(self.first, self.last)
            | {"speedup": self.speedup(layer, self.last), "speeds_up": self._speeds_up(layer)}
            for layer in self.layers
        ]
        table = frame(rows, times.COLUMNS | {"speedup": NAN, "speeds_up": None})
        return table.astype({"speeds_up": "boolean"})

    def variant_columns(self) -> dict[str, dict[str, object]]:
        return {"recommended": {name: name == self.recommended for name in self.variants}}

    def notes(self) -> Iterator[str]:
        if not self._can_judge:
            yield "No thread count is recommended: that takes two counts, timed on real hardware."

    def findings(self) -> Iterator[Finding]:
        if self._can_judge:
            yield self._recommendation()
            yield from self._serial_layers()

    def _recommendation(self) -> Finding:
        name, threads = self.recommended, self.positions[self.recommended]
        run = self.runs[name]
        message = f"Use {count(threads, 'thread')}, which takes {_with_noise(run)}."
        if name != self.first:
            message += f" That is {self.runs[self.first].ms / run.ms:.2f}× as fast as {self.first}."
        more = [other for other, each in self.positions.items() if each > threads]
        if more:
            fastest = min(more, key=lambda other: self.runs[other].ms)
            verdict = "slower" if run.beats(self.runs[fastest]) else "no faster beyond the noise"
            message += f" More threads are {verdict}: {fastest} take "
            message += f"{_with_noise(self.runs[fastest])}."
        else:
            message += " No higher count was timed."
        if any(each.noise > _NOISY * each.ms for each in self.runs.values()):
            message += " These times are noisy, so compare again on a quiet machine."
        fix = f"Give the runtime's thread pool {count(threads, 'thread')}."
        if not self.variants[name].measurement.device:
            fix += " The best count depends on the processor, so check it on yours with device=."
        return Finding("thread-count", "info", message, fix)

    def _serial_layers(self) -> Iterator[Finding]:
        serial = self.table[~self.table["speeds_up"].fillna(True)]
        serial = serial.sort_values("last_pct", ascending=False, kind="stable")
        share = serial["last_pct"].sum()
        if share < WORTH_PCT:
            return
        names = [f"{row.layer} ({row.speedup:.2f}×)" for row in serial.head(_NAMED).itertuples()]
        if len(serial) > _NAMED:
            names.append(f"{len(serial) - _NAMED} more")
        message = (
            f"From {self.first} to {self.last}, there is no speed-up in {listed(names)}. That is "
            f"{share:.0f}% of the traced run with {self.last}."
        )
        fix = "More threads do not shorten that part of the run."
        if serial["backend"].eq("portable").any():
            fix += " Start with the layers that run outside the delegate."
        first, *others = serial["layer"]
        yield Finding("no-thread-speedup", "info", message, fix, share, first).naming(others)


def _with_noise(time: Time) -> str:
    return f"{milliseconds(time.ms)} ± {time.noise / time.ms:.0%}"
