"""The `-o` flag: the suffix picks the format."""

import argparse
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


def add_flag(parser: argparse.ArgumentParser, json: str = "a saved profile") -> None:
    text = f"write .html, .csv, .json ({json}), .trace.json (for Perfetto) or, of a comparison, .md; may be repeated"
    parser.add_argument("-o", "--output", action="append", default=[], metavar="FILE", help=text)


def writers(paths: list[str]) -> list[tuple[str, str]]:
    """Called before any work is done, so that a mistyped suffix wastes none."""
    found = []
    for path in paths:
        method = next(
            (name for suffix, name in _WRITERS.items() if Path(path).name.lower().endswith(suffix)),
            None,
        )
        if not method:
            raise EtprofError(
                f"Writing {path}", "its suffix names no format", f"one of {', '.join(_WRITERS)}"
            )
        found.append((path, method))
    return found


def show(result: Any, outputs: list[tuple[str, str]]) -> int:
    print(result)
    return write(result, outputs)


def write(result: Any, outputs: list[tuple[str, str]]) -> int:
    for path, method in outputs:
        if not hasattr(result, method):
            raise EtprofError(
                f"Writing {path}", f"a {type(result).__name__} has no such format", "use .html"
            )
        getattr(result, method)(path)
        print(f"Wrote {path}")
    return 0
