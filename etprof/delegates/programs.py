"""Reads a .pte, passing each delegate's blob to that delegate's reader."""

from dataclasses import replace
from pathlib import Path

from etprof.delegates import reader_for
from etprof.errors import EtprofError
from etprof.formats import files, pte
from etprof.records.program import Program


def read_all(path: files.FilePath) -> Program:
    """Read the program, keeping its methods in file order."""
    return pte.read(path, reader_for)


def read(path: files.FilePath, method: str | None = None, strict: bool = True) -> Program:
    """Read the program, and put `method` first among its methods.

    `method` defaults to "forward", or to the only method with instructions. If there is neither and
    `strict` is false, the first method with instructions is used.
    """
    program = read_all(path)
    names = [each.name for each in program.methods]
    if not method:
        working = [each.name for each in program.methods if each.instructions] or names
        accept_first = not strict and "forward" not in names
        method = working[0] if len(working) == 1 or accept_first else "forward"
    if method not in names:
        cause = f"{Path(path).name} has no method {method!r}"
        raise EtprofError("Choosing the method", cause, f"method= one of {names}")
    methods = sorted(program.methods, key=lambda each: each.name != method)
    return replace(program, methods=tuple(methods))
