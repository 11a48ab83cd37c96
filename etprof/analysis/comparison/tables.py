"""Every table of a comparison, each computed when it is first read."""

from functools import cached_property

import pandas as pd

from etprof.analysis.comparison import generation
from etprof.analysis.comparison.folding import folding_notes
from etprof.analysis.comparison.layers import Groups, difference_table, groups
from etprof.analysis.comparison.scaling import Scaling, ThreadScaling, scaling_of
from etprof.analysis.comparison.table import (
    Variants,
    ratio_notes,
    succeeded,
    variant_notes,
    variant_table,
)
from etprof.analysis.layers import frame

_FINDING = {
    **dict.fromkeys(["code", "severity", "layer", "module", "message", "fix"], ""),
    "cost": 0.0,
    "layers": (),
}


class ComparisonTables:
    """`succeeded` has the variants' profiles by name, and `failures` the other variants' errors."""

    def __init__(self, variants: Variants, generations: generation.Runs | None = None) -> None:
        # For language models: the runs whose decode steps are the variants.
        self.generations = dict(generations or {})
        self.variants = dict(variants)
        self.succeeded = succeeded(variants)
        self.failures = {name: cause for name, cause in variants.items() if isinstance(cause, str)}

    @property
    def title(self) -> str:
        """The names of the models."""
        titles = dict.fromkeys(each.title for each in self.succeeded.values())
        return ", ".join(titles) or "Comparison"

    @property
    def baseline(self) -> str:
        """The first variant that did not fail. `layers` and `speedup_vs_first` compare with it."""
        return next(iter(self.succeeded), "")

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row for each variant: its summary, its ratios to the baselines, and any error."""
        table = variant_table(self.variants)
        if self.scaling_analysis:
            for column, values in self.scaling_analysis.variant_columns().items():
                table[column] = pd.Series(values)
        return generation.with_summaries(table, self.generations) if self.generations else table

    @cached_property
    def layers(self) -> pd.DataFrame:
        """One row for each variant and layer, with its differences from `baseline`."""
        return difference_table(self.succeeded, self.layer_groups)

    @cached_property
    def layer_groups(self) -> Groups:
        """Which calls each row of `layers` merges, since variants fuse operators differently."""
        return groups(list(self.succeeded.values()))

    @cached_property
    def scaling_analysis(self) -> Scaling | None:
        """What `scaling` and `findings` are computed from. None for a comparison of recipes."""
        return scaling_of(self.succeeded)

    @property
    def scaling(self) -> pd.DataFrame:
        """One row per layer: its growth exponent over `inputs`, or its speed-up over `threads`."""
        return self.scaling_analysis.table if self.scaling_analysis else pd.DataFrame()

    @property
    def recommended_threads(self) -> int | None:
        """The smallest of the compared thread counts that none beats by more than the noise."""
        analysis = self.scaling_analysis
        if isinstance(analysis, ThreadScaling):
            return analysis.positions.get(analysis.recommended)
        return None

    @cached_property
    def findings(self) -> pd.DataFrame:
        """What the thread counts or sizes show together. Each variant has its own findings too."""
        rows = []
        if analysis := self.scaling_analysis:
            modules = {layer.name: layer.module for layer in analysis.layers}
            for finding in analysis.findings():
                rows.append(finding.as_row() | {"module": modules.get(finding.layer, "")})
        return frame(rows, _FINDING)[list(_FINDING)]

    @cached_property
    def notes(self) -> list[str]:
        """Notes on missing or unreliable ratios, followed by the variants' own notes."""
        of_runs = generation.notes(self.generations) if self.generations else []
        good = self.succeeded
        of_scaling = self.scaling_analysis.notes() if self.scaling_analysis else ()
        return [
            *of_runs,
            *of_scaling,
            *folding_notes(good),
            *ratio_notes(good),
            *variant_notes(good),
        ]
