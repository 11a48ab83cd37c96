"""Keeps a program's outputs on disk if they are large, as when it outputs every layer's tensor."""

import io
import os
import tempfile
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

_IN_MEMORY_BYTES = 4 << 20  # this much of the outputs never reaches the disk


class _Place(NamedTuple):
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]


class Spool(Sequence[Any]):
    """A sequence of outputs. `keep` stores each array, and indexing reads it back."""

    def __init__(self) -> None:
        self._room = _IN_MEMORY_BYTES
        self.values: list[Any] = []

    @cached_property
    def _file(self) -> io.BufferedRandom:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def keep(self, array: np.ndarray) -> np.ndarray | _Place:
        """Return the array if it fits in memory. Otherwise write it to disk and return where."""
        if array.nbytes <= self._room:
            self._room -= array.nbytes
            return array
        place = _Place(self._file.seek(0, os.SEEK_END), array.dtype, array.shape)
        self._file.write(array.reshape(-1).view(np.uint8).data)
        return place

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> Any:
        value = self.values[index]
        if not isinstance(value, _Place):
            return value
        array = np.empty(value.shape, value.dtype)
        self._file.seek(value.offset)
        self._file.readinto(array.reshape(-1).view(np.uint8).data)
        return array
