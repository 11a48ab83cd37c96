"""Bounds-checked reading of flatbuffers by field position: one table, or a column of many."""

import struct
from typing import Any

import numpy as np

# ExecuTorch's ScalarType values, each with its torch name and element size in bytes.
SCALAR_TYPES = {
    0: ("uint8", 1), 1: ("int8", 1), 2: ("int16", 2), 3: ("int32", 4), 4: ("int64", 8),
    5: ("float16", 2), 6: ("float32", 4), 7: ("float64", 8), 11: ("bool", 1), 12: ("qint8", 1),
    13: ("quint8", 1), 14: ("qint32", 4), 15: ("bfloat16", 2), 16: ("quint4x2", 1),
    17: ("quint2x4", 1), 22: ("bits16", 2), 23: ("float8_e5m2", 1), 24: ("float8_e4m3fn", 1),
    25: ("float8_e5m2fnuz", 1), 26: ("float8_e4m3fnuz", 1), 27: ("uint16", 2), 28: ("uint32", 4),
    29: ("uint64", 8),
    # ExecuTorch writes these too, although the schema does not list them.
    8: ("complex32", 4), 9: ("complex64", 8), 10: ("complex128", 16),
}  # fmt: skip
ELEMENT_BYTES = dict(SCALAR_TYPES.values())
_BATCH_BYTES = 1 << 20  # how many bytes of strings to copy at once
_OUTSIDE = "an offset points outside the file, so it is cut short or corrupt"


def _unpack(code: str, data: memoryview, at: int) -> Any:
    if not 0 <= at <= len(data) - struct.calcsize(code):
        raise ValueError(_OUTSIDE)
    return struct.unpack_from("<" + code, data, at)[0]


class Table:
    """A flatbuffer table. Fields go by schema position, and a union takes two (type, value)."""

    def __init__(self, data: memoryview, at: int) -> None:
        self.data, self.at = data, at
        self._vtable = at - _unpack("i", data, at)
        self._fields = (_unpack("H", data, self._vtable) - 4) // 2

    @classmethod
    def at_offset(cls, data: memoryview, pointer: int = 0) -> "Table":
        return cls(data, pointer + _unpack("i", data, pointer))

    def _place(self, field: int) -> int:
        """Return the byte offset of `field`, or 0 if it is absent."""
        if field >= self._fields:
            return 0
        offset = _unpack("H", self.data, self._vtable + 4 + 2 * field)
        return self.at + offset if offset else 0

    def number(self, field: int, code: str, default: int = 0) -> Any:
        place = self._place(field)
        return _unpack(code, self.data, place) if place else default

    def optional(self, field: int) -> "Table | None":
        place = self._place(field)
        return Table.at_offset(self.data, place) if place else None

    def table(self, field: int) -> "Table":
        table = self.optional(field)
        if table is None:
            raise ValueError("a required field is missing, so the file is corrupt")
        return table

    def span(self, field: int, size: int) -> tuple[int, int]:
        """Where a vector's elements start, and how many there are."""
        place = self._place(field)
        return _span(self.data, place + _unpack("i", self.data, place), size) if place else (0, 0)

    def numbers(self, field: int, code: str) -> tuple[Any, ...]:
        start, count = self.span(field, struct.calcsize(code))
        return struct.unpack_from(f"<{count}{code}", self.data, start)

    def raw(self, field: int) -> memoryview:
        start, count = self.span(field, 1)
        return self.data[start : start + count]

    def text(self, field: int) -> str:
        return str(self.raw(field), "utf-8", "replace")

    def texts(self, field: int) -> list[str]:
        start, count = self.span(field, 4)
        spans = (
            _span(self.data, at + _unpack("I", self.data, at), 1)
            for at in range(start, start + 4 * count, 4)
        )
        return [str(self.data[at : at + size], "utf-8", "replace") for at, size in spans]

    def tables(self, field: int) -> list["Table"]:
        start, count = self.span(field, 4)
        return [Table.at_offset(self.data, start + 4 * index) for index in range(count)]


def _span(data: memoryview, at: int, size: int) -> tuple[int, int]:
    count = _unpack("I", data, at)
    if at + 4 + count * size > len(data):
        raise ValueError(_OUTSIDE)
    return at + 4, count


class Column:
    """Many tables of one type. Each read is one numpy gather, so that large dumps are quick."""

    def __init__(self, data: memoryview, pointers: np.ndarray) -> None:
        self._data = data
        self._at = self._follow(pointers)
        self._vtable = self._at - self._gather("<i4", self._at)
        self._size = self._gather("<u2", self._vtable)

    def _gather(self, dtype: str, at: np.ndarray) -> np.ndarray:
        count = len(self._data) - np.dtype(dtype).itemsize + 1
        if at.size and not 0 <= at.min() <= at.max() < count:
            raise ValueError(_OUTSIDE)
        return np.ndarray(count, dtype, self._data, strides=(1,))[at]

    def _follow(self, pointers: np.ndarray) -> np.ndarray:
        # Offsets are read as signed, because flatcc points backwards to share strings.
        return pointers + self._gather("<i4", pointers)

    def places(self, field: int) -> np.ndarray:
        """Return the byte offset of `field` in each table, or 0 where it is absent."""
        listed = self._size > 4 + 2 * field
        offsets = self._gather("<u2", np.where(listed, self._vtable + 4 + 2 * field, 0))
        return np.where(listed & (offsets > 0), self._at + offsets, 0)

    def numbers(self, field: int, dtype: str, default: int = 0) -> np.ndarray:
        places = self.places(field)
        return np.where(places > 0, self._gather(dtype, places), default)

    def texts(self, field: int, codes: dict[str, int]) -> np.ndarray:
        """Return each table's string as its code in `codes`, adding new ones. Absent means ""."""
        places = self.places(field)
        present = places > 0
        starts = self._follow(places[present]) + 4
        sizes = self._gather("<u4", starts - 4)
        if sizes.size and ((starts + sizes).max() > len(self._data) or sizes.max() > 1 << 16):
            raise ValueError(_OUTSIDE)
        result = np.full(len(places), codes.setdefault("", len(codes)))
        rows = np.flatnonzero(present)
        for size in np.unique(sizes[sizes > 0]).tolist():
            has_size = sizes == size
            result[rows[has_size]] = self._encode(starts[has_size], size, codes)
        return result

    def _encode(self, starts: np.ndarray, size: int, codes: dict[str, int]) -> np.ndarray:
        """Return the codes of strings of equal length.

        Most strings repeat the previous one, and those are not decoded again.
        """
        batches = []
        at_once = _BATCH_BYTES // size
        for first in range(0, len(starts), at_once):
            strings = self._gather(f"V{size}", starts[first : first + at_once])
            is_new = np.append(True, strings[1:] != strings[:-1])
            texts = [str(string, "utf-8", "replace") for string in strings[is_new].tolist()]
            numbers = np.array([codes.setdefault(text, len(codes)) for text in texts])
            batches.append(numbers[np.cumsum(is_new) - 1])
        return np.concatenate(batches)
