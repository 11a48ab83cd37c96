"""Where the files of one run go."""

import itertools
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path

from etprof.errors import EtprofError, stage
from etprof.formats import files
from etprof.records.recipe import Recipe

_temporary: "weakref.WeakValueDictionary[Path, Folder]" = weakref.WeakValueDictionary()


class Folder:
    """The user's `out`, or a temporary folder that lasts as long as this object.

    Files share a stem that nothing in the folder had. So a second run overwrites nothing, and the profile saved from
    the first run still points at its own files.
    """

    def __init__(
        self, out: files.FilePath | None = None, stem: str = "model", only: str = ""
    ) -> None:
        """`only` is the suffix of the one file that will be written, if there is just one."""
        with stage("Preparing the output folder", "pass as out= a folder that you can write to"):
            self.path = (
                Path(tempfile.mkdtemp(prefix="etprof-") if out is None else out)
                .expanduser()
                .resolve()
            )
            self.path.mkdir(parents=True, exist_ok=True)
            taken = {
                entry.name.split(".")[0]
                for entry in self.path.iterdir()
                if entry.name.endswith(only)
            }
        stem = re.sub(r"[^\w-]+", "_", stem)[:80] or "model"
        stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        self._stem = next(each for each in stems if each not in taken)
        self._made: list[Path] = []
        self._remove = (
            weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
            if out is None
            else None
        )
        if out is None:
            _temporary[self.path] = self

    @contextmanager
    def create(self, suffix: str) -> Iterator[Path]:
        """A path to write to, which becomes `self.file(suffix)` once it is whole."""
        with stage(
            f"Writing {self.file(suffix).name}", "check the folder's free space and permissions"
        ):
            with files.atomically(self.file(suffix)) as draft:
                yield draft
            self._made.append(self.file(suffix))

    def file(self, suffix: str) -> Path:
        return self.path / f"{self._stem}{suffix}"

    @contextmanager
    def discarded_on_failure(self) -> Iterator["Folder"]:
        """A notebook keeps the last traceback, and with it this object, so waiting for the collector is not enough."""
        try:
            yield self
        except BaseException:
            self.discard()
            raise

    def discard(self) -> None:
        for file in self._made:
            file.unlink(missing_ok=True)
        if self._remove:
            self._remove()


@dataclass(frozen=True)
class Artifacts:
    """The files of a profile. Holding this object keeps temporary ones on disk."""

    pte: Path | None = None
    etrecord: Path | None = None
    etdump: Path | None = None
    ptd: Path | None = None
    debug_buffer: Path | None = None
    tensors: Path | None = None
    recipe: Recipe | None = None
    _folders: tuple[Folder | None, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "_folders", tuple(_temporary.get(path.parent) for path in self.paths().values())
        )

    def paths(self) -> dict[str, Path]:
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.init}
        return {name: value for name, value in values.items() if isinstance(value, Path)}

    def need(self, name: str, purpose: str, advice: str) -> Path:
        path: Path | None = getattr(self, name)
        if path is None:
            raise EtprofError(purpose, f"this profile has no {name} file", advice)
        if not path.is_file():
            raise EtprofError(
                purpose,
                f"its {name} file, {path}, is missing",
                "profile with out= to keep the files",
            )
        return path
