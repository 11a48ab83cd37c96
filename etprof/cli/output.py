"""What a command prints, and its `-o` flag, whose suffix picks the format."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path
from typing import Any

from etprof.errors import EtprofError
from etprof.formats import files

# The result's method that writes each suffix. The first suffix that matches is used.
_WRITERS = {
    ".trace.json": "to_chrome_trace",
    ".trace": "to_chrome_trace",
    ".json": "save",
    ".html": "to_html",
    ".htm": "to_html",
    ".csv": "to_csv",
    ".md": "to_markdown",
}
_PROFILE_FORMATS = ".html, .csv, .json (a saved profile) or .trace.json (for Perfetto)"
# For each method, the module whose `SIGNATURE` recognises its files, which may be overwritten.
_FORMATS = {
    "to_chrome_trace": "etprof.views.exports.chrome_trace",
    "save": "etprof.formats.saved",
    "to_html": "etprof.views.report",
    "to_csv": "etprof.views.exports.spreadsheet",
    "to_markdown": "etprof.views.comparison.text",
}

# The function that rewrites the library's advice for the running command. See advice.py.
rewording: ContextVar[Callable[[str], str]] = ContextVar("rewording", default=str)


def say(text: str) -> None:
    """Print text. If the pipe is closed, as by `head`, the command still finishes its work."""
    encoding = sys.stdout.encoding or "utf-8"  # some of our symbols are not ASCII
    try:
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except OSError as error:
        # Otherwise Python fails again at exit, when it flushes the buffer.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise EtprofError("Printing", str(error), "send the output elsewhere") from error


def add_flag(parser: argparse.ArgumentParser, formats: str = _PROFILE_FORMATS) -> None:
    text = f"write {formats}; may be repeated"
    parser.add_argument("-o", "--output", action="append", default=[], metavar="FILE", help=text)


def writers(paths: list[str]) -> dict[str, str]:
    """Map each path to the method that writes it. Call this early, to catch a mistyped suffix."""
    return {path: _writer(path) for path in paths}


def _writer(path: str) -> str:
    for suffix, method in _WRITERS.items():
        if Path(path).name.lower().endswith(suffix):
            return method
    advice = f"one of {', '.join(_WRITERS)}"
    raise EtprofError(f"Writing {path}", "its suffix names no format", advice)


def check(outputs: dict[str, str], kind: type) -> None:
    """Raise if this kind of result cannot write one of the outputs. Call this before profiling."""
    for path, method in outputs.items():
        if not hasattr(kind, method):
            suffixes = [suffix for suffix, each in _WRITERS.items() if hasattr(kind, each)]
            cause = f"a {kind.__name__} has no such format"
            raise EtprofError(f"Writing {path}", cause, f"one of {', '.join(suffixes)}")
        files.check_writable(path, import_module(_FORMATS[method]).SIGNATURE)


def prepare(arguments: argparse.Namespace, kind: type) -> dict[str, str]:
    """Check `-o` and `--out` before any long work, and return the outputs' `writers`."""
    from etprof.formats import folder  # it loads NumPy, which `--help` does not need

    outputs = writers(arguments.output)
    check(outputs, kind)
    folder.check_out(arguments.out)
    return outputs


def show(result: Any, outputs: dict[str, str]) -> int:
    say(rewording.get()(str(result)))
    return write(result, outputs)


def write(result: Any, outputs: dict[str, str]) -> int:
    """Write every output. If one fails, the others are still written before the error is raised."""
    failures = []
    for path, method in outputs.items():
        try:
            with warnings.catch_warnings(record=True) as remarks:
                getattr(result, method)(path)
        except EtprofError as error:
            failures.append(error)
            continue
        say(f"Wrote {path}")
        for remark in remarks:
            say(str(remark.message))
    for failure in failures[:-1]:
        print(rewording.get()(str(failure)), file=sys.stderr)
    if failures:
        raise failures[-1]
    return 0
