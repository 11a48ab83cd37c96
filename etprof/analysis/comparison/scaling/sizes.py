"""How each layer's time grows with the input, and which layers take over at the largest size."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property

import pandas as pd

from etprof.analysis.comparison.scaling import growth, times
from etprof.analysis.comparison.scaling.growth import Exponent
from etprof.analysis.comparison.scaling.times import Layer, Time
from etprof.analysis.findings.finding import WORTH_PCT, Finding
from etprof.analysis.layers import NAN, frame
from etprof.analysis.tables import Tables
from etprof.analysis.words import count, listed, milliseconds

_NAMED = 3
_EXPONENTS = ["exponent", "exponent_error", "macs_exponent"]


class SizeScaling:
    """One program at several input sizes. `positions` has each variant's size, rising."""

    def __init__(self, variants: Mapping[str, Tables]) -> None:
        shapes = {name: each.measurement.input_shapes for name, each in variants.items()}
        sizes, self.meaning = growth.measure_sizes(shapes)
        self.positions = {name: sizes[name] for name in sorted(sizes, key=sizes.__getitem__)}
        self.variants = {name: variants[name] for name in self.positions}
        self.runs = {name: times.run_time(each) for name, each in self.variants.items()}
        names = list(self.positions)
        self.first, self.last = names[0], names[-1]
        self._is_emulated = any(each.summary["emulated"] for each in variants.values())

    @cached_property
    def layers(self) -> list[Layer]:
        return times.layers(self.variants)

    def exponent(self, by_variant: Mapping[str, Time]) -> Exponent:
        if self._is_emulated:
            return Exponent()
        return growth.time_exponent(self.positions, by_variant)

    @cached_property
    def table(self) -> pd.DataFrame:
        rows = []
        for layer in self.layers:
            values = *self.exponent(layer.times), growth.macs_exponent(self.positions, layer.macs)
            rows.append(layer.cells(self.first, self.last) | dict(zip(_EXPONENTS, values)))
        return frame(rows, times.COLUMNS | dict.fromkeys(_EXPONENTS, NAN))

    def variant_columns(self) -> dict[str, dict[str, object]]:
        return {"input_size": dict(self.positions)}

    def notes(self) -> Iterator[str]:
        yield f"Size is {self.meaning}. An exponent of k means that time grows as size^k."
        if missing := int(self.table["exponent"].isna().sum()):
            reason = "their times are too short or too noisy, or the sizes too close"
            if self._is_emulated:
                reason = "the times are an emulator's"
            yield f"There is no exponent for {missing} of {len(self.table)} layers: {reason}."
        yield "The arena is planned for the program's upper bounds, so it is the same at each size."

    def findings(self) -> Iterator[Finding]:
        whole = self.exponent(self.runs)
        if not math.isnan(whole.value):
            first, last = self.runs[self.first].ms, self.runs[self.last].ms
            message = (
                f"A run grows from {milliseconds(first)} at {self.first} to {milliseconds(last)} "
                f"at {self.last}, with an exponent of {whole.value:z.2f} ± {whole.error:.2f}."
            )
            yield Finding("growth", "info", message, "")
        yield from self._taking_over()

    def _taking_over(self) -> Iterator[Finding]:
        """The layers that grow faster than the whole traced run, by more than their noise."""
        traced = {
            name: Time(each.summary["traced_ms"], 0.0) for name, each in self.variants.items()
        }
        table = self.table.assign(gain=self.table["last_pct"] - self.table["first_pct"])
        is_faster = table["exponent"] - table["exponent_error"] > self.exponent(traced).value
        growing = table[is_faster & (table["gain"] > 0)]
        growing = growing.sort_values("gain", ascending=False, kind="stable")
        if growing["gain"].sum() < WORTH_PCT:
            return
        names = [
            f"{row.layer} (exponent {row.exponent:z.2f})"
            for row in growing.head(_NAMED).itertuples()
        ]
        if len(growing) > _NAMED:
            names.append(count(len(growing) - _NAMED, "more layer"))
        before, after = growing["first_pct"].sum(), growing["last_pct"].sum()
        message = (
            f"The share of {listed(names)} rises from {before:.0f}% of the traced run at "
            f"{self.first} to {after:.0f}% at {self.last}."
        )
        fix = "Optimize at the size that you will use: a small input understates this cost."
        first, *others = growing["layer"]
        yield Finding("takes-over", "info", message, fix, after, first).naming(others)
