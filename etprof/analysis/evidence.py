"""The tables that state what was measured, each computed when it is first read."""

import math
from collections.abc import Hashable
from dataclasses import fields
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from etprof.analysis import clocks, layers, memory, summary
from etprof.analysis.accuracy import quality, quantization
from etprof.analysis.attribution.kernel_owners import Attribution, attribute
from etprof.errors import EtprofError
from etprof.records.graph import Call
from etprof.records.measurement import Fact, Measurement, Sensitivity, Trial
from etprof.records.program import Program
from etprof.records.recipe import Recipe


class Evidence:
    """The measured tables that findings are based on. `Tables` adds the findings and roll-ups."""

    def __init__(self, measurement: Measurement) -> None:
        self.measurement = measurement

    @property
    def title(self) -> str:
        """The name of the model or the file."""
        return self.measurement.title

    @property
    def recipe(self) -> Recipe:
        """How the program was built, as far as that is known."""
        return self.measurement.recipe

    @property
    def program(self) -> Program | None:
        """The .pte's contents: each method's inputs, outputs and instructions, and the weights."""
        return self.measurement.program

    @property
    def environment(self) -> dict[str, Fact]:
        """The machine, the versions, the date and the commit of the measurement."""
        return dict(self.measurement.environment)

    @cached_property
    def calls(self) -> dict[str, Call]:
        """Every operator call of the float model, by its id."""
        return self.measurement.calls_by_id()

    @cached_property
    def attribution(self) -> Attribution:
        """Which calls of the model each kernel ran. The other tables are built from this."""
        return attribute(self.measurement)

    @cached_property
    def kernels(self) -> pd.DataFrame:
        """One row for each kernel of the runtime, with its time and its layer."""
        return layers.kernel_table(self.measurement, self.attribution)

    @cached_property
    def torch_ops(self) -> pd.DataFrame:
        """One row for each outermost operator that PyTorch ran, with its time and its layer."""
        return layers.torch_table(self.measurement, self.attribution)

    @cached_property
    def layers(self) -> pd.DataFrame:
        """One row per layer, in run order: its ExecuTorch and PyTorch times, error and size."""
        return layers.layer_table(
            self.measurement, self.attribution, self.kernels, self.torch_ops, self._interruptions
        )

    @cached_property
    def constant_layers(self) -> pd.DataFrame:
        """The rows of `layers` that take time on every run but do not depend on the inputs."""
        constants = [call.id for call in self.measurement.calls if call.constant]
        is_timed = self.layers[f"et_{self.unit}"] > 0
        return self.layers[self.layers["layer"].isin(constants) & is_timed]

    @cached_property
    def outputs(self) -> pd.DataFrame:
        """One row for each output of the model, with every error metric."""
        rows: list[layers.Cells] = []
        for output in self.measurement.outputs:
            row: layers.Cells = {
                "output": output.name,
                "shape": output.shape,
                "dtype": output.dtype,
            }
            if output.parts:
                part, sqnr_db = min(output.parts.items(), key=lambda each: each[1])
                row |= {"worst_part": part, "part_sqnr_db": sqnr_db}
            rows.append(row | output.metrics)
        table = layers.frame(rows, {"output": "", "shape": None, "dtype": "", "sqnr_db": math.nan})
        counts = table.columns.intersection(["samples", "worst_sample", "non_finite"])
        # A pipeline's output that changed its shape has no such counts.
        return table.astype({column: int for column in counts if table[column].notna().all()})

    @cached_property
    def by_sample(self) -> pd.DataFrame:
        """One row for each sample and output, with its SQNR. With state, a sample is one call."""
        rows: list[layers.Cells] = [
            {"sample": number, "output": output.name, "sqnr_db": sqnr_db}
            for output in self.measurement.outputs
            for number, sqnr_db in enumerate(output.by_sample)
        ]
        return layers.frame(rows, {"sample": 0, "output": "", "sqnr_db": math.nan})

    @cached_property
    def weakest(self) -> quality.Reading:
        """The output, or part of a concatenated output, with the lowest SQNR."""
        return quality.weakest(self.measurement.outputs)

    @cached_property
    def quantization(self) -> pd.DataFrame:
        """One row for each activation with a static scale: its range, and how well that fits."""
        return quantization.quantization_table(self.measurement, self.attribution)

    @cached_property
    def memory(self) -> pd.DataFrame:
        """One row for each tensor in the arena: its offset and size, and when it is live."""
        return memory.memory_table(self.measurement, self.attribution)

    @cached_property
    def sensitivity(self) -> pd.DataFrame:
        """The simulated cost of quantizing each module, from `etprof.sensitivity` or `tune`."""
        return _records(self.measurement.sensitivity, Sensitivity)

    @cached_property
    def trials(self) -> pd.DataFrame:
        """The recipes that `optimize` or `tune` tried, with each figure that the goal limits."""
        table = _records(self.measurement.trials, Trial)
        figures = pd.DataFrame(table.pop("figures").tolist())
        return table.join(figures.drop(columns=table.columns, errors="ignore"))

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The headline figures, such as "et_ms" and "sqnr_db". NaN where one was not measured."""
        return summary.figures(self.measurement, self.layers, self.kernels, self._interruptions)

    @cached_property
    def _interruptions(self) -> float:
        return layers.interruptions(self.measurement.trace, self.attribution)

    @cached_property
    def notes(self) -> list[str]:
        """What was skipped or assumed, why columns are empty, and what would fill them."""
        return [
            *self.measurement.notes,
            *self.attribution.notes,
            *summary.describe_interruptions(self.measurement.trace, self._interruptions),
            *summary.gaps(self.measurement, self.layers),
        ]

    @property
    def origin(self) -> str:
        """The times' source: "host", "remote" (`device=`), "device" (a dump), "estimate" or ""."""
        return clocks.origin(self.measurement)

    @property
    def traced(self) -> bool:
        """Whether the runtime has times for each kernel, from a trace or an estimate."""
        return self.measurement.trace is not None

    @property
    def untraced(self) -> bool:
        """Whether `summary["et_ms"]` has no tracing overhead. Only then is a speed-up reported."""
        return clocks.untraced(self.measurement)

    @property
    def clock(self) -> Hashable:
        """A key that is equal for two profiles whose times are comparable."""
        return clocks.clock(self.measurement)

    @property
    def timing_source(self) -> str:
        """A sentence that says where the runtime's times come from. Views of times show it."""
        estimates = dict.fromkeys(kernel.estimate for kernel in self.attribution.kernels)
        return " ".join([summary.timing_source(self.measurement), *filter(None, estimates)])

    @property
    def unit(self) -> str:
        """Which `et_<unit>` column has values: "ms", or "cycles" if the clock is not known."""
        trace = self.measurement.trace
        return "cycles" if trace and trace.unit == "cycles" and not trace.clock_hz else "ms"

    def layer_of(self, name: str) -> str:
        """The id of a row in `layers`.

        `name` is a layer's id, the id of a call that was fused into a layer, or the name of a
        module with one layer. For example, `profile.layer_of("stem.0")` is "stem.0:conv2d#0".
        """
        return self._row_ids.get(name) or self._only_layer(name)

    @cached_property
    def _row_ids(self) -> dict[str, str]:
        ids: dict[str, str] = {}
        for layer, fused in zip(self.layers["layer"], self.layers["fused"]):
            ids |= dict.fromkeys((layer, *fused), layer)
        return ids

    def _only_layer(self, module: str) -> str:
        ids = (self._row_ids[call.id] for call in self.measurement.calls if call.module == module)
        rows = list(dict.fromkeys(ids))
        if len(rows) == 1:
            return rows[0]
        cause = f"there is no layer {module!r}"
        if rows:
            cause = f"module {module!r} has {len(rows)} layers: {rows[:8]}"
        raise EtprofError("Finding the layer", cause, "an id from the `layer` column of `layers`")

    def run_times(self, layer: str, side: str = "et", unit: str | None = None) -> np.ndarray:
        """A layer's time in each traced run, as in `profile.run_times("stem.0").std()`.

        `layer` is whatever `layer_of` takes. `side` is "et" for the runtime's times, or "torch"
        for PyTorch's, in milliseconds. The runtime's are in `unit`, "ms" or "cycles", which by
        default is the profile's own.
        """
        layer, unit = self.layer_of(layer), unit or self.unit
        if unit not in ("ms", "cycles"):
            raise EtprofError("Reading the times", f"unit is {unit!r}", "'ms' or 'cycles'")
        if side == "torch":
            ops = zip(self.measurement.eager, self.torch_ops["layer"])
            series = [np.array(op.durations) for op, owner in ops if owner == layer]
        else:
            kernels = zip(self.attribution.kernels, self.kernels["layer"])
            own = [kernel for kernel, owner in kernels if owner == layer]
            series = [layers.samples_of(kernel, self.measurement.trace, unit) for kernel in own]
        return np.sum(series, axis=0) if series else np.zeros(0)


def _records(records: tuple[Any, ...], kind: type) -> pd.DataFrame:
    columns = [each.name for each in fields(kind)]
    return pd.DataFrame(map(vars, records), columns=columns)
