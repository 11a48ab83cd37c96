"""Lays out text for a terminal."""

import textwrap
from collections.abc import Iterable

from etprof.views.grids import Grid
from etprof.views.wording import printable, shortened

_WIDTH = 110


def joined(blocks: Iterable[Iterable[str]]) -> str:
    """Blocks of lines, with a blank line between those that have any. No control character gets through."""
    return "\n\n".join(filter(None, ("\n".join(map(printable, block)) for block in blocks)))


def wrapped(text: str, lead: str = "", indent: str = "  ") -> list[str]:
    """Names and paths stay whole, so that they can be copied."""
    return textwrap.TextWrapper(
        _WIDTH, lead, indent, break_long_words=False, break_on_hyphens=False
    ).wrap(text)


def aligned(grid: Grid, heading_width: int = 10) -> list[str]:
    if not grid.rows:
        return []
    headings = [
        textwrap.wrap(each.heading, heading_width, break_long_words=False) for each in grid.columns
    ]
    depth, columns = max(map(len, headings)), []
    for column, heading, cells in zip(grid.columns, headings, zip(*grid.rows)):
        texts = [""] * (depth - len(heading)) + heading + [shortened(text, 60) for text, _ in cells]
        width = max(map(len, texts))
        columns.append(
            [text.rjust(width) if column.numeric else text.ljust(width) for text in texts]
        )
    return ["  ".join(line).rstrip() for line in zip(*columns)]
