"""The tables of a pipeline that state what was measured, each computed when first read."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import pandas as pd

from etprof.analysis import profile_group
from etprof.analysis.layers import NAN, Cells, frame, median, total
from etprof.analysis.pipeline.whole import changed_outputs, runtime_times
from etprof.analysis.summary import ratio
from etprof.analysis.tables import Tables
from etprof.analysis.words import count
from etprof.records.measurement import HOST, Fact
from etprof.records.pipeline import REST, Breakdown
from etprof.records.recipe import Recipe

_PART = {
    "part": "",
    **dict.fromkeys(["calls", "et_ms", "et_pct", "torch_ms", "sqnr_db", "pte_bytes"], NAN),
    "recipe": "",
    "programs": 0,
    "error": "",
}
_SIZE_FIGURES = ("pte_bytes", "weight_bytes", "arena_bytes", "peak_rss_bytes")
_RUN_FIGURES = ("estimated", "emulated", "device", "threads")


class PipelineEvidence:
    """`whole` has the final result's errors, and each part as a layer."""

    def __init__(self, whole: Tables, profiles: Mapping[str, Tables], breakdown: Breakdown) -> None:
        self.whole, self.profiles, self.breakdown = whole, dict(profiles), breakdown

    @property
    def title(self) -> str:
        """The name of the model."""
        return self.whole.title

    @property
    def environment(self) -> dict[str, Fact]:
        """The machine, the versions, the date and the commit of the measurement."""
        return self.whole.environment

    @property
    def timing_source(self) -> str:
        """A sentence that says where the runtime's times come from."""
        return " ".join(dict.fromkeys(each.timing_source for each in self.profiles.values()))

    @property
    def recipes(self) -> dict[str, Recipe]:
        """The recipe of each part, in the form that `recipe=` takes."""
        usage = self.breakdown.usage
        return {usage[name].part: profile.recipe for name, profile in self.profiles.items()}

    @property
    def left_out(self) -> dict[str, str]:
        """The modules that were named or tried, and stay in PyTorch, each with the cause."""
        return self.breakdown.passed_over | self.breakdown.left_out

    def programs_of(self, part: str) -> list[str]:
        """The keys of `profiles` that belong to a part, as in `run.programs_of("head")`."""
        return [name for name, usage in self.breakdown.usage.items() if usage.part == part]

    @cached_property
    def parts(self) -> pd.DataFrame:
        """By part: its calls and time for the first input, and its own error over all inputs.

        The row "(PyTorch)" is the code outside the parts. A part that failed, and so stays in
        PyTorch, has the cause in `error`.
        """
        rows = [self._part_row(part) for part in self.recipes]
        rows += [{"part": part, "error": cause} for part, cause in self.breakdown.left_out.items()]
        rest_ms = median(self.breakdown.torch_times[REST])
        on_host = self.whole.origin == HOST
        rows.append({"part": REST, "et_ms": rest_ms if on_host else NAN, "torch_ms": rest_ms})
        table = frame(rows, _PART).set_index("part")
        return table.assign(et_pct=100 * table["et_ms"] / self.whole.summary["et_ms"])

    def _part_row(self, part: str) -> Cells:
        own = [(self.profiles[name], self.breakdown.usage[name]) for name in self.programs_of(part)]
        return {
            "part": part,
            "calls": sum(usage.calls for _, usage in own),
            "et_ms": sum(median(runtime_times(*each)) for each in own),
            "torch_ms": median(self.breakdown.torch_times[part]),
            "sqnr_db": total((profile.weakest.sqnr_db for profile, _ in own), min),
            "pte_bytes": sum(profile.summary["pte_bytes"] for profile, _ in own),
            "recipe": self.recipes[part].label,
            "programs": len(own),
        }

    @cached_property
    def outputs(self) -> pd.DataFrame:
        """One row for each output of the final result, with the parts on the runtime."""
        return self.whole.outputs

    @cached_property
    def changed_outputs(self) -> dict[str, int]:
        """The outputs whose shape or text differs from PyTorch's, each with for how many inputs."""
        return changed_outputs(self.whole.measurement.outputs)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The headline figures, such as "et_ms" and "sqnr_db". NaN where one was not measured."""
        whole, parts = self.whole.summary, self.parts.loc[list(self.recipes)]
        is_comparable = self.whole.origin == HOST
        return {
            "et_ms": whole["et_ms"],
            "et_margin_ms": whole["et_margin_ms"],
            "torch_ms": whole["torch_ms"],
            "torch_margin_ms": whole["torch_margin_ms"],
            "speedup": ratio(whole["torch_ms"], whole["et_ms"]) if is_comparable else NAN,
            "parts_ms": float(parts["et_ms"].sum(skipna=False)),
            "rest_ms": median(self.breakdown.torch_times[REST]),
            "sqnr_db": whole["sqnr_db"],
            "worst_part_sqnr_db": total(parts["sqnr_db"], min),
            "changed_outputs": len(self.changed_outputs) if len(self.outputs) else NAN,
            **{name: whole[name] for name in _SIZE_FIGURES},
            "parts": len(parts),
            "inputs": self.breakdown.inputs,
            **{name: whole[name] for name in _RUN_FIGURES},
        }

    @cached_property
    def notes(self) -> list[str]:
        """What was skipped or assumed. A note that applies to only some parts names them."""
        notes = list(self.whole.measurement.notes)
        for name, cause in self.breakdown.passed_over.items():
            module = "The whole model" if name == "forward" else name
            notes.append(f"{module} is not a part: {cause.splitlines()[0].rstrip('.')}.")
        for part in self.recipes:
            if len(programs := self.programs_of(part)) > 1:
                notes.append(
                    f"{part} needs {count(len(programs), 'program')}, since its calls differ in "
                    "their constants, ranks or sizes. Each is in `profiles`."
                )
        if self.breakdown.inputs > 1:
            notes.append("Only the first input was timed. Errors are measured on all of them.")
        return notes + profile_group.merged_notes(self.profiles)
