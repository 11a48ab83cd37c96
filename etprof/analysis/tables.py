"""Every table of one measurement: the evidence, plus the findings and roll-ups."""

from functools import cached_property

import pandas as pd

from etprof.analysis import rollups
from etprof.analysis.blocks import Blocks
from etprof.analysis.evidence import Evidence
from etprof.analysis.findings import finding_table
from etprof.analysis.generation import phase
from etprof.analysis.pipeline import part


class Tables(Evidence):
    @cached_property
    def findings(self) -> pd.DataFrame:
        """What is wrong with the model and what to change, the most severe first."""
        table = finding_table(self)
        if part.is_part(self):
            return part.adapt_findings(table, self)
        return phase.adapt_findings(table, self) if phase.is_phase(self) else table

    @cached_property
    def blocks(self) -> Blocks:
        """The model's repeated blocks. `blocks.fold(name)` puts `*` for their numbers in a name."""
        return Blocks(self.measurement.calls)

    def by_module(self, depth: int | None = 1, fold: bool = False) -> pd.DataFrame:
        """`layers`, summed by module and in run order, as in `profile.by_module(2)`.

        `depth` is how many levels of a module's name count: at 2, "block.0.conv" is part of
        "block.0". With None, every module has a row of its own.

        `fold` sums repeated blocks into one row, such as "layers.*.self_attn.q_proj". Names are
        then shown in full, unless `depth` is 2 or more.
        """
        blocks = self.blocks if fold else None
        return rollups.by_module(self.layers, self.torch_ops, depth, blocks)

    def by_op(self) -> pd.DataFrame:
        """`layers`, summed by operator, the slowest first."""
        return rollups.by_column(self.layers, self.torch_ops, "op")

    def by_category(self) -> pd.DataFrame:
        """`layers`, summed by kind of work, such as "matrix" or "pooling", the slowest first."""
        return rollups.by_column(self.layers, self.torch_ops, "category")
