"""`Pipeline`: the result of profiling a model by its parts. Views are imported on first use."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from etprof.analysis.layers import median
from etprof.analysis.pipeline.tables import PipelineTables
from etprof.analysis.pipeline.whole import runtime_times
from etprof.errors import EtprofError
from etprof.formats import files, saved
from etprof.records.pipeline import Breakdown
from etprof.results.profile import Profile
from etprof.results.profile_group import ProfileGroup

if TYPE_CHECKING:
    from ipywidgets import Widget

    from etprof.views.pipeline.plots import Plots

_TABLES_TO_CHECK = ("summary", "parts", "outputs", "findings", "notes")
_CSV_TABLES = ("parts", "outputs", "findings")


class Pipeline(PipelineTables, ProfileGroup):
    """A model with some parts on ExecuTorch, and the code around them in PyTorch.

    `etprof.profile_pipeline` and `load` return one. Start with `summary`, `findings` and `parts`.
    `run[part]` is the `Profile` of one call of that part; docs/pipelines.md defines the rest.

    Example:
        run = etprof.profile_pipeline(model, [x], parts=["backbone"])
        run["backbone"].layers
    """

    _KIND = "pipeline"
    whole: Profile

    def __init__(
        self, whole: Profile, profiles: Mapping[str, Profile], breakdown: Breakdown
    ) -> None:
        super().__init__(whole, profiles, breakdown)
        self._profiles = dict(profiles)

    def __getitem__(self, part: str) -> Profile:
        """Of a part with several programs, this is the one that takes the most time."""
        part = part or "forward"
        if programs := self.programs_of(part):
            return self._profiles[max(programs, key=self._time_of)]
        if part in self._profiles:
            return self._profiles[part]
        if part in self.left_out:
            raise EtprofError(f"The part {part!r}", self.left_out[part])
        raise EtprofError("Finding the part", f"there is no {part!r}", f"one of {list(self)}")

    def _time_of(self, program: str) -> float:
        return median(runtime_times(self.profiles[program], self.breakdown.usage[program]))

    def __iter__(self) -> Iterator[str]:
        return iter(self.recipes)

    def entry_for(self, path: files.FilePath) -> saved.SavedProfile:
        """Return the record that represents this result in the saved file at `path`."""
        parts = {name: profile.entry_for(path) for name, profile in self._profiles.items()}
        return replace(self.whole.entry_for(path), parts=parts, breakdown=self.breakdown)

    @classmethod
    def restored(cls, entry: saved.SavedProfile, path: files.FilePath) -> "Pipeline":
        """Rebuild the result that was read from `path`. Users call `etprof.load` instead."""
        with files.reading(path, "save the result again"):
            if not (entry.parts and entry.breakdown):
                raise ValueError("it holds only some of a pipeline's result")
            parts = {name: Profile.restored(each, path) for name, each in entry.parts.items()}
            run = cls(Profile(entry.measurement), parts, entry.breakdown)
            for table in _TABLES_TO_CHECK:  # so that a damaged file fails here, and not later
                getattr(run, table)
        return run

    @property
    def plot(self) -> "Plots":
        """The matplotlib plots. Each method returns a `Figure`."""
        from etprof.views.pipeline.plots import Plots

        return Plots(self)

    def explore(self) -> "Widget":
        """A widget for Jupyter: the overview, and each part's layers."""
        from etprof.views.pipeline import explorer

        return explorer.explore(self, {name: each.explore for name, each in self._profiles.items()})

    def to_csv(self, path: files.FilePath, table: str = "parts") -> Path:
        """Write one table as CSV, with names that stay text in a spreadsheet.

        Args:
            path: The file, which is also returned.
            table: "parts", "outputs" or "findings".

        Example:
            run.to_csv("parts.csv")
        """
        from etprof.views.exports import spreadsheet

        content = spreadsheet.render(self, table, _CSV_TABLES)
        return files.write_text(path, content, spreadsheet.SIGNATURE)
