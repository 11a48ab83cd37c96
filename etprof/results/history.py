"""`etprof.history`: a folder of saved profiles, over time."""

import os
from typing import TYPE_CHECKING

import pandas as pd

from etprof.analysis.history.timeline import history_table
from etprof.analysis.tables import Tables
from etprof.errors import EtprofError
from etprof.formats import files, saved
from etprof.results.generation import Generation
from etprof.results.profile import Profile

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class History:
    """Saved profiles over time.

    `table` has one row for each profile, oldest first. Its `worse` and `better` columns list the
    metrics that changed since the previous row of the same `series`, and `cannot_tell` lists those
    that were too noisy to judge. `notes` names the files that were skipped.
    """

    def __init__(self, table: pd.DataFrame, notes: list[str]) -> None:
        self.table, self.notes = table, notes

    def plot(self, series: str | None = None) -> "Figure":
        """Plot time, error and size by commit or label, and mark each significant change.

        `series` picks one value of the table's `series` column, as in `plot("Net · int8")`. By
        default all are drawn.
        """
        from etprof.views import drawing
        from etprof.views.comparison import history

        table, names = self.table, list(self.table["series"].unique())
        if series is not None:
            if series not in names:
                raise EtprofError("Plotting", f"there is no series {series!r}", f"one of {names}")
            table = table[table["series"] == series]
        return drawing.draw(history.chart(table))

    def __repr__(self) -> str:
        from etprof.views.comparison import history

        return history.text(self.table, self.notes)


def history(folder: files.FilePath) -> History:
    """Track time, error and size across saved results. Needs neither torch nor executorch.

    Args:
        folder: A folder of results that were written with `save`. A language model has its KL
            divergence, and the time of a decode step.

    Example:
        etprof.profile(model, x).save("profiles/today.json", label="wider stem")
        etprof.history("profiles").plot()
    """
    advice = "a folder of files written by profile.save()"
    if not isinstance(folder, str | os.PathLike) or not files.expanded(folder).is_dir():
        raise EtprofError("Reading the history", f"{folder} is not a folder", advice)
    profiles: dict[str, Tables] = {}
    generations, notes = {}, []
    for file in sorted(files.expanded(folder).glob("*.json")):
        try:
            for variant, entry in saved.read(file).profiles.items():
                name = f"{file.name}: {variant}" if variant else file.name
                if entry.transcript:
                    generations[name] = Generation.restored(entry, file)
                    profiles[name] = generations[name].decode
                else:
                    profiles[name] = Profile.restored(entry, file)
        except EtprofError as error:
            notes.append(f"{file.name} was left out: {error.cause.splitlines()[0]}")
    if not profiles:
        cause = " ".join([f"{folder} holds no saved profile.", *notes[:3]])
        raise EtprofError("Reading the history", cause, advice)
    return History(history_table(profiles, generations), notes)
