"""A .pte, with each delegate's blob read by that delegate's reader."""

from dataclasses import replace
from pathlib import Path

from etprof.delegates import reader_for
from etprof.errors import EtprofError
from etprof.formats import files, pte
from etprof.records.program import Program


def read_all(path: files.FilePath) -> Program:
    """The program, with its methods in the order of the file."""
    return pte.read(path, reader_for)


def read(path: files.FilePath, method: str | None = None, strict: bool = True) -> Program:
    """The program, with `method` first.

    The default is "forward", or the only method that computes anything. Unless `strict`, any
    method will do for a default.
    """
    program = read_all(path)
    names = [each.name for each in program.methods]
    if not method:
        working = [each.name for each in program.methods if each.instructions] or names
        any_will_do = not strict and "forward" not in names
        method = working[0] if len(working) == 1 or any_will_do else "forward"
    if method not in names:
        cause = f"{Path(path).name} has no method {method!r}"
        raise EtprofError("Choosing the method", cause, f"method= one of {names}")
    methods = sorted(program.methods, key=lambda each: each.name != method)
    return replace(program, methods=tuple(methods))
