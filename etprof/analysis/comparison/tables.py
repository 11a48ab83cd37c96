"""Every table of a comparison, each computed when it is first read."""

from functools import cached_property

import pandas as pd

from etprof.analysis.comparison import generation
from etprof.analysis.comparison.folding import folding_notes
from etprof.analysis.comparison.layers import difference_table
from etprof.analysis.comparison.table import (
    Variants,
    ratio_notes,
    succeeded,
    variant_notes,
    variant_table,
)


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
        return generation.with_summaries(table, self.generations) if self.generations else table

    @cached_property
    def layers(self) -> pd.DataFrame:
        """One row for each variant and layer, with its differences from `baseline`."""
        return difference_table(self.succeeded)

    @cached_property
    def notes(self) -> list[str]:
        """Notes on missing or unreliable ratios, followed by the variants' own notes."""
        of_runs = generation.notes(self.generations) if self.generations else []
        good = self.succeeded
        return [*of_runs, *folding_notes(good), *ratio_notes(good), *variant_notes(good)]
