"""Every table of a language model: the evidence, and what is concluded from it."""

from functools import cached_property

import pandas as pd

from etprof.analysis.generation.evidence import GenerationEvidence
from etprof.analysis.generation.findings import finding_table


class GenerationTables(GenerationEvidence):
    @cached_property
    def findings(self) -> pd.DataFrame:
        """What is wrong with the program and what to change, the most severe first."""
        return finding_table(self)
