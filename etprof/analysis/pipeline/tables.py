"""Every table of a pipeline: the evidence, and what is concluded from it."""

from functools import cached_property
from typing import Any

import pandas as pd

from etprof.analysis.pipeline.evidence import PipelineEvidence
from etprof.analysis.pipeline.findings import finding_table
from etprof.analysis.tables import Tables


class PipelineTables(PipelineEvidence):
    @cached_property
    def findings(self) -> pd.DataFrame:
        """What is wrong with the result or a part and what to change, the most severe first."""
        return finding_table(self)

    @cached_property
    def as_variant(self) -> Tables:
        """The pipeline in the form of a profile whose layers are its parts, for a comparison."""
        return _Variant(self)


class _Variant(Tables):
    def __init__(self, run: PipelineTables) -> None:
        super().__init__(run.whole.measurement)
        self._run = run

    @cached_property
    def summary(self) -> dict[str, Any]:
        own = self._run.summary
        return self._run.whole.summary | own | {"part_sqnr_db": own["worst_part_sqnr_db"]}

    @cached_property
    def findings(self) -> pd.DataFrame:
        return self._run.findings

    @cached_property
    def notes(self) -> list[str]:
        return self._run.notes
