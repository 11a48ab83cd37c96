"""Stores each layer's float and runtime output for the first sample, in one .npz file."""

import shutil
import tempfile
import weakref
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

from etprof.formats import files

Pair = tuple[np.ndarray, np.ndarray]  # the float model's, and the runtime's


class Writer:
    """Writes pairs of tensors to a temporary file one at a time, so that none stays in memory.

    Entries are numbered, since a layer's id need not be a valid name in a zip.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._archive = zipfile.ZipFile(self._file, "w")
        weakref.finalize(self, _discard, self._archive, self._file)
        self._numbers: dict[str, int] = {}

    def add(self, call: str, pair: Pair) -> None:
        """Only a call's first pair is kept."""
        if call not in self._numbers:
            number = self._numbers[call] = len(self._numbers)
            for side, array in enumerate(pair):
                self._write(f"{number}_{side}", array)

    def save(self, path: Path) -> None:
        self._write("calls", np.array(list(self._numbers), str))
        self._archive.close()
        self._file.seek(0)
        with path.open("wb") as stream:
            shutil.copyfileobj(self._file, stream)

    def _write(self, name: str, array: np.ndarray) -> None:
        with self._archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
            np.save(entry, array, allow_pickle=False)


def _discard(archive: zipfile.ZipFile, file: IO[bytes]) -> None:
    with suppress(OSError), file:  # the disk may be full
        archive.close()


def read(path: Path, call: str) -> Pair | None:
    with files.reading(path), np.load(path) as archive:
        calls = archive["calls"].tolist()
        if call not in calls:
            return None
        number = calls.index(call)
        return archive[f"{number}_0"], archive[f"{number}_1"]
