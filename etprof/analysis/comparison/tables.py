"""Every table of a comparison, each computed when it is first read."""

from functools import cached_property

import pandas as pd

from etprof.analysis.comparison import layers, table


class ComparisonTables:
    def __init__(self, variants: table.Variants) -> None:
        self.variants = dict(variants)
        self.succeeded = table.succeeded(variants)
        self.failures = {name: cause for name, cause in variants.items() if isinstance(cause, str)}

    @property
    def title(self) -> str:
        return (
            ", ".join(dict.fromkeys(each.title for each in self.succeeded.values())) or "Comparison"
        )

    @property
    def baseline(self) -> str:
        """The first variant that did not fail. `layers` and `speedup_vs_first` are set against it."""
        return next(iter(self.succeeded), "")

    @cached_property
    def table(self) -> pd.DataFrame:
        return table.table(self.variants)

    @cached_property
    def layers(self) -> pd.DataFrame:
        return layers.table(self.succeeded)

    @cached_property
    def notes(self) -> list[str]:
        return [*table.notes(self.variants), *table.variant_notes(self.variants)]
