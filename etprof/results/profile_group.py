"""What a `Generation` and a `Pipeline` share. Each sums up several named profiles."""

from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import ClassVar

from etprof.formats import files, saved


class ProfileGroup:
    _KIND: ClassVar[str]  # its name in a saved file, and that of its folder in `views`

    def entry_for(self, path: files.FilePath) -> saved.SavedProfile:
        """Return the record that represents this result in the saved file at `path`."""
        raise NotImplementedError

    def save(self, path: files.FilePath, *, label: str | None = None) -> Path:
        """Write the raw samples as JSON to `path`, as in `save("main.json")`, and return that path.

        `etprof.load` reads it without torch. A language model's file holds its prompts and answers.
        `label` is what `etprof.history` calls this result. By default, its commit.
        """
        entries = {"": self.entry_for(path).labelled(label)}
        return saved.write(path, saved.Document("etprof", saved.VERSION, self._KIND, entries))

    def to_html(self, path: files.FilePath) -> Path:
        """Write the report to `path`, as in `to_html("report.html")`, and return that path.

        It is one file that needs neither a network nor Python.
        """
        report = self._view("report")
        return files.write_text(path, report.page(self), report.SIGNATURE)

    def __repr__(self) -> str:
        return self._view("text").summary(self)

    def _repr_html_(self) -> str:
        return self._view("report").cell(self)

    def _view(self, name: str) -> ModuleType:
        """Views are imported on first use."""
        return import_module(f"etprof.views.{self._KIND}.{name}")
