"""The output folder of a profile, and the files that are written to it."""

import itertools
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from etprof.errors import EtprofError, stage
from etprof.formats import files, ownership
from etprof.records.recipe import Recipe

_temporary: "weakref.WeakValueDictionary[Path, Folder]" = weakref.WeakValueDictionary()
_PREPARING = "Preparing the output folder"
_OUT_ADVICE = "pass as out= a folder that you can write to"


def check_out(out: files.FilePath | None) -> None:
    """Reject an unwritable `out` folder before any slow work starts."""
    if out is None:
        return
    with stage(_PREPARING, _OUT_ADVICE):
        folder = files.expanded(out)
        if folder.exists() and not folder.is_dir():
            raise EtprofError(_PREPARING, f"{folder} is a file, and not a folder", _OUT_ADVICE)
        files.check_can_create(folder / "model.pte")


class Folder:
    """The user's `out`, or a temporary folder that lasts as long as this object.

    All files share a stem (base name) that is new to the folder. So a second run overwrites
    nothing, even if it runs concurrently in another process, and a saved profile still points at
    its own files.
    """

    def __init__(
        self, out: files.FilePath | None = None, stem: str = "model", only: str = ""
    ) -> None:
        """`only` is the suffix of the one file that will be written, if there is just one."""
        with stage(_PREPARING, _OUT_ADVICE):
            place = tempfile.mkdtemp(prefix="etprof-") if out is None else out
            self.path = files.expanded(place).resolve()
            self.path.mkdir(parents=True, exist_ok=True)
            self._stem, claim = self._claim_stem(stem, only)
        self._drop_claim = weakref.finalize(self, claim.unlink, missing_ok=True)
        self._made: list[Path] = []
        self._remove = None
        if out is None:
            self._remove = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
            _temporary[self.path] = self

    def _claim_stem(self, title: str, suffix: str) -> tuple[str, Path]:
        """Find an unused stem, and reserve it with a hidden lock file. Return both."""
        first = re.sub(r"[^\w-]+", "_", title)[:80] or "model"
        numbered = (f"{first}-{number}" for number in itertools.count(2))
        stems = itertools.chain([first], numbered)
        while True:
            stem = next(stems)
            claim = self.path / f".{stem}.claim"
            try:
                claim.touch(exist_ok=False)
            except FileExistsError:
                continue
            # List the folder only after locking: a run that released the lock has written its
            # files.
            names = [entry.name for entry in self.path.iterdir() if entry.name.endswith(suffix)]
            if stem.casefold() not in {name.split(".")[0].casefold() for name in names}:
                return stem, claim
            claim.unlink()

    @contextmanager
    def create(self, suffix: str) -> Iterator[Path]:
        """Yield a temporary path, which is renamed to `self.file(suffix)` on success."""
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

        Garbage collection would not remove them: a notebook's last traceback keeps this object
        alive.
        """
        try:
            yield self
        except BaseException:
            self.discard()
            raise
        finally:
            self._drop_claim()

    def discard(self) -> None:
        for file in self._made:
            file.unlink(missing_ok=True)
        if self._remove:
            self._remove()


@dataclass(frozen=True)
class Artifacts:
    """The files of a profile. Holding this object keeps temporary ones on disk.

    A path is None where there is no such file, or where another run's file has taken its place.
    """

    pte: Path | None = None
    etrecord: Path | None = None
    etdump: Path | None = None
    ptd: Path | None = None
    debug_buffer: Path | None = None
    tensors: Path | None = None
    recipe: Recipe | None = None
    _checksums: Mapping[Path, str] = field(default_factory=dict, repr=False, compare=False)
    _replaced: Mapping[str, Path] = field(default_factory=dict, repr=False, compare=False)
    _folders: tuple[Folder | None, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        folders = tuple(_temporary.get(path.parent) for path in self.paths().values())
        object.__setattr__(self, "_folders", folders)

    def paths(self) -> dict[str, Path]:
        """Return the paths that are set, by field name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Path)}

    def checksums(self) -> dict[str, str]:
        """Return the checksum that each file had when the profile was made, by field name."""
        known = self._checksums
        return {name: known[path] for name, path in self.paths().items() if path in known}

    def sealed(self, checksums: Mapping[str, str]) -> "Artifacts":
        """Return a copy that stores `checksums` (by field name), computing any that are missing."""
        sums = {}
        for name, path in self.paths().items():
            if name in checksums:
                sums[path] = checksums[name]
            elif path.is_file():
                sums[path] = ownership.checksum(path)
        return replace(self, _checksums=sums)

    def without(self, replaced: Iterable[str]) -> "Artifacts":
        """Return a copy without the files in these fields, which another run has overwritten."""
        gone = {name: getattr(self, name) for name in replaced}
        emptied: dict[str, Any] = dict.fromkeys(gone)
        return replace(self, **emptied, _replaced={**self._replaced, **gone})

    def has_changed(self, name: str) -> bool:
        """Return whether the file in the field `name` no longer matches its stored checksum."""
        path = getattr(self, name)
        if path not in self._checksums or not path.is_file():
            return False
        return ownership.checksum(path) != self._checksums[path]

    def need(self, name: str, purpose: str, advice: str) -> Path:
        """Return the file in the field `name`, or raise an error about `purpose` with `advice`."""
        path: Path | None = getattr(self, name)
        if self.has_changed(name) or (path is None and name in self._replaced):
            cause = (
                f"its {name} file, {path or self._replaced[name]}, was replaced, as by another run"
            )
            raise EtprofError(purpose, cause, "profile again, with a folder of its own as out=")
        if path is None:
            raise EtprofError(purpose, f"this profile has no {name} file", advice)
        if not path.is_file():
            cause = f"its {name} file, {path}, is missing"
            raise EtprofError(purpose, cause, "profile with out= to keep the files")
        return path
