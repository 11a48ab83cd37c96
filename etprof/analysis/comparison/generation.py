"""What a comparison of language models has beyond that of their decode steps."""

from collections.abc import Mapping

import pandas as pd

from etprof.analysis.generation.tables import GenerationTables

Runs = Mapping[str, GenerationTables]


def with_summaries(table: pd.DataFrame, runs: Runs) -> pd.DataFrame:
    """Each run's own summary first. It overrides a figure of decode's with the same name."""
    own = pd.DataFrame([run.summary for run in runs.values()], list(runs)).reindex(table.index)
    return own.join(table.drop(columns=own.columns, errors="ignore"))


def notes(runs: Runs) -> list[str]:
    found = [
        "The variants were not timed in turns. Layers, SQNR and speed-ups are of a decode step."
    ]
    tasks = {
        (tuple(answer.prompt for answer in run.transcript.answers), run.summary["new_tokens"])
        for run in runs.values()
    }
    if len(tasks) > 1:
        found.append("The variants differ in their prompts or new_tokens, so their figures do too.")
    return found
