"""`etprof.history`: a folder of saved profiles, over time."""

from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from etprof.analysis.history import table
from etprof.errors import EtprofError
from etprof.formats import files, saved
from etprof.results.profile import Profile

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class History:
    """`table` has a row for each saved profile, oldest first. `notes` names the files that were left out."""

    def __init__(self, table: pd.DataFrame, notes: list[str]) -> None:
        self.table, self.notes = table, notes

    def plot(self, series: str | None = None) -> "Figure":
        """Time, error and size by commit or label, with a mark where one moved. `series` picks one from `table`."""
        from etprof.views.comparison import history_plot

        names = list(self.table["series"].unique())
        if series is not None and series not in names:
            raise EtprofError("Plotting", f"there is no series {series!r}", f"one of {names}")
        return history_plot.plot(
            self.table if series is None else self.table[self.table["series"] == series]
        )

    def __repr__(self) -> str:
        from etprof.views.comparison import history

        return history.text(self.table, self.notes)


def history(folder: files.FilePath) -> History:
    """The profiles and comparisons saved as .json files in `folder`. Needs neither torch nor executorch."""
    advice = "a folder of files written by profile.save()"
    if not isinstance(folder, str | Path) or not Path(folder).expanduser().is_dir():
        raise EtprofError("Reading the history", f"{folder} is not a folder", advice)
    profiles, notes = {}, []
    for file in sorted(Path(folder).expanduser().glob("*.json")):
        try:
            for variant, entry in saved.read(file).profiles.items():
                profiles[file.name + f": {variant}" * bool(variant)] = Profile.restored(entry, file)
        except EtprofError as error:
            notes.append(f"{file.name} was left out: {error.cause.splitlines()[0]}")
    if not profiles:
        raise EtprofError(
            "Reading the history",
            " ".join([f"{folder} holds no saved profile.", *notes[:3]]),
            advice,
        )
    return History(table(profiles), notes)
