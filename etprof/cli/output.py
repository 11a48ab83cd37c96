"""What a command prints, and its `-o` flag, whose suffix picks the format."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from etprof.errors import EtprofError

# The first suffix that fits names the method of the result that writes it.
_WRITERS = {
    ".trace.json": "to_chrome_trace",
    ".trace": "to_chrome_trace",
    ".json": "save",
    ".html": "to_html",
    ".htm": "to_html",
    ".csv": "to_csv",
    ".md": "to_markdown",
}

# How the running command words the library's advice.
rewording: ContextVar[Callable[[str], str]] = ContextVar("rewording", default=str)


def say(text: str) -> None:
    """Print. If the reader has left, as `head` does, the command still finishes its work."""
    encoding = sys.stdout.encoding or "utf-8"  # an ASCII terminal lacks a few of our signs
    try:
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except OSError as error:
        # Python would fail once more as it exits, on what is still in the buffer.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise EtprofError("Printing", str(error), "send the output elsewhere") from error


def add_flag(parser: argparse.ArgumentParser, json: str = "a saved profile") -> None:
    text = (
        f"write .html, .csv, .json ({json}), .trace.json (for Perfetto) or, of a comparison, .md; "
        "may be repeated"
    )
    parser.add_argument("-o", "--output", action="append", default=[], metavar="FILE", help=text)


def writers(paths: list[str]) -> dict[str, str]:
    """The method that writes each path. Call it first, so that a mistyped suffix wastes no work."""
    return {path: _writer(path) for path in paths}


def _writer(path: str) -> str:
    for suffix, method in _WRITERS.items():
        if Path(path).name.lower().endswith(suffix):
            return method
    advice = f"one of {', '.join(_WRITERS)}"
    raise EtprofError(f"Writing {path}", "its suffix names no format", advice)


def show(result: Any, outputs: dict[str, str]) -> int:
    say(rewording.get()(str(result)))
    return write(result, outputs)


def write(result: Any, outputs: dict[str, str]) -> int:
    for path, method in outputs.items():
        if not hasattr(result, method):
            cause = f"a {type(result).__name__} has no such format"
            suffixes = [suffix for suffix in (".html", ".md") if hasattr(result, _WRITERS[suffix])]
            raise EtprofError(f"Writing {path}", cause, f"use {' or '.join(suffixes)}")
        with warnings.catch_warnings(record=True) as remarks:
            getattr(result, method)(path)
        say(f"Wrote {path}")
        for remark in remarks:
            say(str(remark.message))
    return 0
