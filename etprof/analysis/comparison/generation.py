"""The extra columns and notes for a comparison of language models."""

from collections.abc import Mapping

import pandas as pd

from etprof.analysis.generation.tables import GenerationTables

Runs = Mapping[str, GenerationTables]


def with_summaries(table: pd.DataFrame, runs: Runs) -> pd.DataFrame:
    """Put each run's summary columns first. They replace decode columns with the same name."""
    own = pd.DataFrame([run.summary for run in runs.values()], list(runs)).reindex(table.index)
    return own.join(table.drop(columns=own.columns, errors="ignore"))


def notes(runs: Runs) -> list[str]:
    found = [
        "The variants were timed one after another, not interleaved. Layers, SQNR and speed-ups "
        "describe one decode step."
    ]
    tasks = {
        (tuple(answer.identity for answer in run.transcript.answers), run.summary["new_tokens"])
        for run in runs.values()
    }
    if len(tasks) > 1:
        found.append("The variants differ in their prompts or new_tokens, so their figures do too.")
    return found
