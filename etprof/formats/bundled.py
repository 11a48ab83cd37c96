"""Reads a .bpte, a program with test cases. Field positions follow bundled_program_schema.fbs."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etprof.formats import files
from etprof.formats.etdump import tensor_from_bytes
from etprof.formats.flatbuffer import SCALAR_TYPES, Table
from etprof.formats.folder import Folder

_SCALARS = {2: "q", 3: "?", 4: "d"}


@dataclass(frozen=True)
class Case:
    inputs: list[Any]
    expected: list[Any]


def unpack(path: files.FilePath, folder: Folder) -> tuple[Path, dict[str, list[Case]]]:
    """Write the bundled .pte to `folder`, and return its path and each method's test cases."""
    file = files.expect(path, "bpte")
    with files.reading(file):
        data = files.mapped(file)
        if data[4:8] != b"BP08":
            cause = "its bundle format is not the current one, BP08"
            raise files.refusal(file, cause, "bundle the program again")
        root = Table.at_offset(data)
        with folder.create(".pte") as program:
            program.write_bytes(root.raw(2))
        cases = {suite.text(0): list(map(_case, suite.tables(1))) for suite in root.tables(1)}
        return folder.file(".pte"), cases


def _case(case: Table) -> Case:
    return Case(list(map(_value, case.tables(0))), list(map(_value, case.tables(1))))


def _value(value: Table) -> Any:
    kind, body = value.number(0, "B"), value.table(1)
    if kind in _SCALARS:
        return body.number(0, _SCALARS[kind])
    dtype, size = SCALAR_TYPES[body.number(0, "b")]
    shape, order = body.numbers(1, "i"), body.numbers(3, "B")
    if math.prod(shape) * size != len(body.raw(2)):
        raise ValueError("a test case's shape does not fit its data, so the file is corrupt")
    strides = [0] * len(order)
    for axis in reversed(order):
        strides[axis], size = size, size * shape[axis]
    return tensor_from_bytes(body.raw(2), dtype, shape, strides)
