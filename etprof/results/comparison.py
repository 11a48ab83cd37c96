"""`Comparison`: the results of several variants, side by side. Views are imported on first use."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etprof.analysis.comparison.tables import ComparisonTables
from etprof.analysis.comparison.variants import check_names
from etprof.errors import EtprofError
from etprof.formats import files, saved
from etprof.results.generation import Generation
from etprof.results.pipeline import Pipeline
from etprof.results.restore import Result, restore

if TYPE_CHECKING:
    from ipywidgets import Widget

    from etprof.views.comparison.plots import Plots


def result_of(given: Result | files.FilePath) -> Result:
    """Return `given` if it is a result, or load the result that is saved at that path."""
    if isinstance(given, Result):
        return given
    if isinstance(given, Comparison):
        advice = 'one variant: comparison["int8"]'
        raise EtprofError("Reading the arguments", "a comparison is not one profile", advice)
    return restore(saved.read_profile(given), given)


class Comparison(ComparisonTables):
    """Several profiles side by side. `comparison[name]` is one of them.

    Args:
        variants: By name, a profile or the path of a saved one. An `EtprofError` stands for a
            variant that failed. The first that did not fail is the baseline. They may all be
            results of `profile_generation`: then `table` has their speeds and their answers'
            quality, and `layers` and the plots describe a decode step. Or they may all be
            results of `profile_pipeline`, whose `layers` are their parts.

    Example:
        etprof.Comparison({"before": "main.json", "after": etprof.profile(model, x)}).table
    """

    def __init__(self, variants: Mapping[str, Result | files.FilePath | EtprofError]) -> None:
        advice = 'a mapping from names to profiles, as in Comparison({"before": a, "after": b})'
        if not isinstance(variants, Mapping):
            cause = f"the variants are a {type(variants).__name__}"
            raise EtprofError("Reading the arguments", cause, advice)
        check_names(variants, "variants", advice)
        self._profiles = {
            name: result_of(each)
            for name, each in variants.items()
            if not isinstance(each, EtprofError)
        }
        runs = {name: each for name, each in self._profiles.items() if isinstance(each, Generation)}
        if runs and len(runs) < len(self._profiles):
            cause = "only some of the variants are results of profile_generation"
            raise EtprofError("Reading the arguments", cause, "pass run.decode or run.prefill")
        wholes = {
            name: each.as_variant
            for name, each in self._profiles.items()
            if isinstance(each, Pipeline)
        }
        if wholes and len(wholes) < len(self._profiles):
            cause = "only some of the variants are results of profile_pipeline"
            raise EtprofError("Reading the arguments", cause, "pass one part, as in run['head']")
        tables: dict[str, Any] = self._profiles | {name: run.decode for name, run in runs.items()}
        tables |= wholes
        super().__init__(
            {name: tables.get(name) or str(each) for name, each in variants.items()}, runs
        )

    def __getitem__(self, name: str) -> Any:
        if name in self.failures:
            raise EtprofError(f"The variant {name!r}", self.failures[name])
        if name not in self._profiles:
            advice = f"one of {list(self.variants)}"
            raise EtprofError("Finding the variant", f"there is no {name!r}", advice)
        return self._profiles[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.variants)

    def __len__(self) -> int:
        return len(self.variants)

    def save(self, path: files.FilePath, *, label: str | None = None) -> Path:
        """Write every variant's raw samples as JSON to `path`, and return that path.

        After `comparison.save("recipes.json")`, `etprof.load("recipes.json")` reads it again.
        `label` is what `etprof.history` calls these variants. By default, their commit.
        """
        entries = {
            name: profile.entry_for(path).labelled(label)
            for name, profile in self._profiles.items()
        }
        document = saved.Document(
            "etprof", saved.VERSION, "comparison", entries, self.failures, tuple(self.variants)
        )
        return saved.write(path, document)

    @classmethod
    def restored(cls, document: saved.Document, path: files.FilePath) -> "Comparison":
        """Rebuild the comparison that was read from `path`. Users call `etprof.load` instead."""
        with files.reading(path, "save the result again"):
            found: dict[str, Result | EtprofError] = {
                name: restore(entry, path) for name, entry in document.profiles.items()
            }
            found |= {name: _SavedFailure("", cause) for name, cause in document.failures.items()}
            return cls({name: found[name] for name in document.order} | found)

    @property
    def plot(self) -> "Plots":
        """The matplotlib plots. Each method returns a `Figure`."""
        from etprof.views.comparison.plots import Plots

        return Plots(self)

    def explore(self) -> "Widget":
        """Return a Jupyter widget with the overview, the layers that differ, and each variant."""
        from etprof.views.comparison import explorer

        return explorer.explore(self, lambda name: self[name].explore())

    def to_html(self, path: files.FilePath) -> Path:
        """Write the report to `path`, as in `to_html("recipes.html")`, and return that path.

        It is one file that needs neither a network nor Python.
        """
        from etprof.views.comparison import report

        return files.write_text(path, report.page(self), report.SIGNATURE)

    def to_markdown(self, path: files.FilePath | None = None) -> str:
        """The table and the largest per-layer differences, for a pull request.

        The text is also written to `path`, if that is given, as in `to_markdown("comment.md")`.
        """
        from etprof.views.comparison import text

        content = text.markdown(self)
        if path is not None:
            files.write_text(path, content, text.SIGNATURE)
        return content

    def __repr__(self) -> str:
        from etprof.views.comparison import text

        return text.summary(self)

    def _repr_html_(self) -> str:
        from etprof.views.comparison import report

        return report.cell(self)


class _SavedFailure(EtprofError):
    """A failure loaded from a file. Its `cause` is already the complete message."""

    def __str__(self) -> str:
        return self.cause
