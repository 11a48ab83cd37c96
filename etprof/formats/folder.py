"""Where the files of one run go."""

import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from etprof.errors import EtprofError, stage
from etprof.formats import files
from etprof.records.recipe import Recipe

_temporary: "weakref.WeakValueDictionary[Path, Folder]" = weakref.WeakValueDictionary()


class Folder:
    """The user's `out`, or a temporary folder that lasts as long as this object.

    Files share a stem that nothing in the folder had. So a second run overwrites nothing, and the
    profile saved from the first run still points at its own files.
    """

    def __init__(
        self, out: files.FilePath | None = None, stem: str = "model", only: str = ""
    ) -> None:
        """`only` is the suffix of the one file that will be written, if there is just one."""
        with stage("Preparing the output folder", "pass as out= a folder that you can write to"):
            place = tempfile.mkdtemp(prefix="etprof-") if out is None else out
            self.path = Path(place).expanduser().resolve()
            self.path.mkdir(parents=True, exist_ok=True)
            self._stem = self._free_stem(stem, only)
        self._made: list[Path] = []
        self._remove = None
        if out is None:
            self._remove = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
            _temporary[self.path] = self

    def _free_stem(self, title: str, suffix: str) -> str:
        names = [entry.name for entry in self.path.iterdir()]
        taken = {name.split(".")[0] for name in names if name.endswith(suffix)}
        stem = first = re.sub(r"[^\w-]+", "_", title)[:80] or "model"
        number = 1
        while stem in taken:
            number += 1
            stem = f"{first}-{number}"
        return stem

    @contextmanager
    def create(self, suffix: str) -> Iterator[Path]:
        """A path to write to, which becomes `self.file(suffix)` once it is whole."""
        file = self.file(suffix)
        advice = "check the folder's free space and permissions"
        with stage(f"Writing {file.name}", advice), files.atomically(file) as draft:
            yield draft
        self._made.append(file)

    def file(self, suffix: str) -> Path:
        return self.path / f"{self._stem}{suffix}"

    @contextmanager
    def discarded_on_failure(self) -> Iterator["Folder"]:
        """Remove the files at once if the block fails.

        A notebook keeps the last traceback, and with it this object, so the collector would not.
        """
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
        folders = tuple(_temporary.get(path.parent) for path in self.paths().values())
        object.__setattr__(self, "_folders", folders)

    def paths(self) -> dict[str, Path]:
        """The files that there are, by the name of their field."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Path)}

    def need(self, name: str, purpose: str, advice: str) -> Path:
        """The file in the field `name`. If there is none, `purpose` fails with `advice`."""
        path: Path | None = getattr(self, name)
        if path is None:
            raise EtprofError(purpose, f"this profile has no {name} file", advice)
        if not path.is_file():
            cause = f"its {name} file, {path}, is missing"
            raise EtprofError(purpose, cause, "profile with out= to keep the files")
        return path
