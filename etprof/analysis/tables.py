"""Every table of one measurement, each computed when it is first read."""

import math
from collections.abc import Hashable
from dataclasses import asdict, fields
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from etprof.analysis import clocks, findings, layers, memory, quantization, rollups, summary
from etprof.analysis.attribution import Attribution, attribute
from etprof.errors import EtprofError
from etprof.records.measurement import Fact, Measurement, Sensitivity, Trial
from etprof.records.program import Program
from etprof.records.recipe import Recipe


class Tables:
    def __init__(self, measurement: Measurement) -> None:
        self.measurement = measurement

    @property
    def title(self) -> str:
        return self.measurement.title

    @property
    def recipe(self) -> Recipe:
        return self.measurement.recipe

    @property
    def program(self) -> Program | None:
        """What the .pte holds: its methods with their inputs, outputs and instructions, and its weights' size."""
        return self.measurement.program

    @property
    def environment(self) -> dict[str, Fact]:
        return dict(self.measurement.environment)

    @cached_property
    def attribution(self) -> Attribution:
        return attribute(self.measurement)

    @cached_property
    def kernels(self) -> pd.DataFrame:
        return layers.kernel_table(self.measurement, self.attribution)

    @cached_property
    def torch_ops(self) -> pd.DataFrame:
        return layers.torch_table(self.measurement, self.attribution)

    @cached_property
    def layers(self) -> pd.DataFrame:
        return layers.layer_table(self.measurement, self.attribution, self.kernels, self.torch_ops)

    @cached_property
    def outputs(self) -> pd.DataFrame:
        rows = [
            {"output": o.name, "shape": o.shape, "dtype": o.dtype} | o.metrics
            for o in self.measurement.outputs
        ]
        table = layers.frame(rows, {"output": "", "shape": None, "dtype": "", "sqnr_db": math.nan})
        return table.astype(
            dict.fromkeys(
                table.columns.intersection(["samples", "worst_sample", "non_finite"]), int
            )
        )

    @cached_property
    def quantization(self) -> pd.DataFrame:
        return quantization.table(self.measurement, self.attribution)

    @cached_property
    def memory(self) -> pd.DataFrame:
        return memory.table(self.measurement, self.attribution)

    @cached_property
    def sensitivity(self) -> pd.DataFrame:
        """By module, the simulated cost of quantizing it. `etprof.sensitivity` and `etprof.tune` fill it."""
        return _records(self.measurement.sensitivity, Sensitivity)

    @cached_property
    def trials(self) -> pd.DataFrame:
        """The sets of float modules that `etprof.tune` tried."""
        return _records(self.measurement.trials, Trial)

    @cached_property
    def summary(self) -> dict[str, Any]:
        return summary.figures(self.measurement, self.layers, self.kernels)

    @cached_property
    def findings(self) -> pd.DataFrame:
        return findings.table(self)

    @cached_property
    def notes(self) -> list[str]:
        return [
            *self.measurement.notes,
            *self.attribution.notes,
            *summary.gaps(self.measurement, self.layers),
        ]

    @property
    def origin(self) -> str:
        """Where the runtime's times come from: "host", "device", "estimate", or "" for none."""
        return clocks.origin(self.measurement)

    @property
    def traced(self) -> bool:
        """Whether the runtime has times for each kernel, from a trace or an estimate."""
        return self.measurement.trace is not None

    @property
    def untraced(self) -> bool:
        """Whether `summary["et_ms"]` is of runs without tracing. Only those make a speed-up."""
        return clocks.untraced(self.measurement)

    @property
    def clock(self) -> Hashable:
        """Equal for two profiles whose times can be subtracted."""
        return clocks.clock(self.measurement)

    @property
    def timing_source(self) -> str:
        """A sentence that says where the runtime's times come from. Every view shows it."""
        return summary.timing_source(self.measurement)

    @property
    def unit(self) -> str:
        """ "ms", or "cycles" where the clock is not known: the `et_<unit>` column is the one with values."""
        trace = self.measurement.trace
        return "cycles" if trace and trace.unit == "cycles" and not trace.clock_hz else "ms"

    def by_module(self, depth: int | None = 1) -> pd.DataFrame:
        return rollups.by_module(self.layers, self.torch_ops, depth)

    def by_op(self) -> pd.DataFrame:
        return rollups.by_column(self.layers, self.torch_ops, "op")

    def by_category(self) -> pd.DataFrame:
        return rollups.by_column(self.layers, self.torch_ops, "category")

    def layer_of(self, name: str) -> str:
        """The id of the row for a layer's id, a fused call's id, or the name of a module with one layer."""
        return self._row_ids.get(name) or self._only_layer(name)

    @cached_property
    def _row_ids(self) -> dict[str, str]:
        return {
            each: row
            for row, fused in zip(self.layers["layer"], self.layers["fused"])
            for each in (row, *fused)
        }

    def _only_layer(self, module: str) -> str:
        rows = list(
            dict.fromkeys(
                self._row_ids[call.id] for call in self.measurement.calls if call.module == module
            )
        )
        if len(rows) != 1:
            cause = (
                f"module {module!r} has {len(rows)} layers: {rows[:8]}"
                if rows
                else f"there is no layer {module!r}"
            )
            raise EtprofError(
                "Finding the layer", cause, "an id from the `layer` column of `layers`"
            )
        return rows[0]

    def run_times(self, layer: str, side: str = "et") -> np.ndarray:
        """A layer's time in each traced run: the runtime's in `unit`, or with `side="torch"` PyTorch's in ms."""
        layer = self.layer_of(layer)
        if side == "torch":
            series = [
                op.durations
                for op, own in zip(self.measurement.eager, self.torch_ops["layer"])
                if own == layer
            ]
            return np.sum(series, axis=0) if series else np.zeros(0)
        kernels = zip(self.attribution.kernels, self.kernels["layer"])
        series = [kernel.event.durations for kernel, own in kernels if own == layer]
        scale = layers.scales(self.measurement.trace)[self.unit == "cycles"]
        return np.sum(series, axis=0) * scale if series else np.zeros(0)


def _records(records: tuple[Any, ...], kind: type) -> pd.DataFrame:
    return pd.DataFrame(
        [asdict(record) for record in records], columns=[each.name for each in fields(kind)]
    )
