"""`Generation`: the result of profiling a language model. Views are imported on first use."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from etprof.analysis.generation.evidence import answer_quality
from etprof.analysis.generation.tables import GenerationTables
from etprof.formats import files, saved
from etprof.formats.folder import Artifacts
from etprof.records.generation import Transcript
from etprof.results.profile import Profile
from etprof.results.profile_group import ProfileGroup

if TYPE_CHECKING:
    from ipywidgets import Widget

    from etprof.results.comparison import Comparison
    from etprof.views.generation.plots import Plots

_TABLES_TO_CHECK = ("summary", "tokens", "text", "findings", "notes")


class Generation(GenerationTables, ProfileGroup):
    """A language model's speed on ExecuTorch, and how close its text is to the float model's.

    `etprof.profile_generation`, `optimize_generation` and `load` return one. Start with `summary`,
    `findings` and `text`. `encoder`, `prefill` and `decode` are a `Profile` each, and `encoder` is
    None if the model has none. docs/language-models.md defines the rest.

    Example:
        run = etprof.profile_generation(model, "The capital of France is")
        run.decode.by_module(fold=True)
    """

    _KIND = "generation"
    encoder: Profile | None
    prefill: Profile
    decode: Profile

    def __init__(
        self,
        prefill: Profile,
        decode: Profile,
        transcript: Transcript,
        encoder: Profile | None = None,
        candidates: "Mapping[str, Generation] | None" = None,
    ) -> None:
        self._candidates = dict(candidates or {})
        kl = answer_quality(transcript.answers)["kl"]
        prefill, decode = _as_phase(prefill, "prefill", kl), _as_phase(decode, "decode", kl)
        if encoder is not None:
            encoder = _as_phase(encoder, "encoder", kl)
        super().__init__(prefill, decode, transcript, encoder)

    @property
    def artifacts(self) -> Artifacts:
        """The paths of the .pte and the ETRecord, and of decode's dump and tensors."""
        return self.decode.artifacts

    @cached_property
    def candidates(self) -> "Comparison | None":
        """Every program that `optimize_generation` built, or None for any other result.

        Its `table` also has `pareto`, `meets_goal` and `chosen`.
        """
        from etprof.results.comparison import Comparison

        return Comparison(self._candidates) if self._candidates else None

    def entry_for(self, path: files.FilePath) -> saved.SavedProfile:
        """Return the record that represents this result in the saved file at `path`."""
        prefill = self.prefill.entry_for(path)
        encoder = None if self.encoder is None else self.encoder.entry_for(path)
        entry = self.decode.entry_for(path)
        entry = replace(entry, prefill=prefill, transcript=self.transcript, encoder=encoder)
        candidates = {name: each.entry_for(path) for name, each in self._candidates.items()}
        return replace(entry, candidates=candidates)

    @classmethod
    def restored(cls, entry: saved.SavedProfile, path: files.FilePath) -> "Generation":
        """Rebuild the result that was read from `path`. Users call `etprof.load` instead."""
        with files.reading(path, "save the result again"):
            if not (entry.prefill and entry.transcript):
                raise ValueError("it holds only a part of a language model's result")
            phases = Profile.restored(entry.prefill, path), Profile.restored(entry, path)
            encoder = Profile.restored(entry.encoder, path) if entry.encoder else None
            candidates = {name: cls.restored(each, path) for name, each in entry.candidates.items()}
            run = cls(*phases, entry.transcript, encoder, candidates)
            for table in _TABLES_TO_CHECK:  # so that a damaged file fails here, and not later
                getattr(run, table)
        return run

    def package(self, folder: files.FilePath) -> Path:
        """Write what an app team needs to `folder`, and return its path.

        That is the .pte, README.md, contract.json, operators.yaml, test.bpte and export.py with its
        graph. test.bpte holds your first prompt. README.md says what was left out, and why.
        This loads the ETRecord with ExecuTorch, so use it only on files that you trust.

        Args:
            folder: Where the files go. Only an earlier package's unedited files are replaced.

        Example:
            run.package("release")
        """
        from etprof.workflows import package

        return package.write(self.decode, self.artifacts, folder, self)

    @property
    def plot(self) -> "Plots":
        """The matplotlib plots. Each method returns a `Figure`."""
        from etprof.views.generation.plots import Plots

        return Plots(self)

    def explore(self) -> "Widget":
        """A widget for Jupyter: the overview, the answers, and each phase's layers."""
        from etprof.views.generation import explorer

        tabs = {"decode": self.decode.explore, "prefill": self.prefill.explore}
        if self.encoder is not None:
            tabs["encoder"] = self.encoder.explore
        return explorer.explore(self, tabs)

    def to_csv(self, path: files.FilePath, table: str = "tokens") -> Path:
        """Write one table as CSV, with texts that stay text in a spreadsheet.

        Args:
            path: The file, which is also returned.
            table: "tokens", "text", "steps", "kinds" or "findings".

        Example:
            run.to_csv("answers.csv", "text")
        """
        from etprof.views.exports import spreadsheet

        content = spreadsheet.render(self, table, spreadsheet.GENERATION_TABLES)
        return files.write_text(path, content, spreadsheet.SIGNATURE)


def _as_phase(profile: Profile, name: str, kl: float) -> Profile:
    """Add the phase's name and the KL divergence, which views and findings use to grade it."""
    facts = profile.measurement.facts | {"phase": name}
    if not math.isnan(kl):
        facts["kl"] = kl
    return profile.with_facts(facts)
