"""Lays out text for a terminal."""

import textwrap
from collections.abc import Iterable
from functools import partial

from tabulate import tabulate

from etprof.views.grids import Grid
from etprof.views.wording import printable, shortened

_WIDTH, _NAME_WIDTH, _PROSE_WIDTH = 110, 60, 36


def joined(blocks: Iterable[Iterable[str]]) -> str:
    """Join blocks of lines, with a blank line between them. Control characters are escaped."""
    texts = ["\n".join(map(printable, block)) for block in blocks]
    return "\n\n".join(filter(None, texts))


def wrapped(text: str, lead: str = "", indent: str = "  ") -> list[str]:
    """Wrap text into lines, without breaking names or paths, so that they can be copied."""
    wrapper = textwrap.TextWrapper(_WIDTH, lead, indent)
    wrapper.break_long_words = wrapper.break_on_hyphens = False
    return wrapper.wrap(text)


def aligned(grid: Grid, heading_width: int = 10, has_prose: bool = False) -> list[str]:
    """Format a table as aligned lines. Long cells are shortened, or wrapped if `has_prose`."""
    if not grid.rows:
        return []
    parts = [textwrap.wrap(c.heading, heading_width, break_long_words=False) for c in grid.columns]
    depth = max(map(len, parts))  # shorter headings are aligned to the bottom
    headings = ["\n" * (depth - len(lines)) + "\n".join(lines) for lines in parts]
    fit = _in_lines if has_prose else partial(shortened, width=_NAME_WIDTH)
    rows = [[fit(text) for text, _ in row] for row in grid.rows]
    return table(grid, headings, rows, "plain").splitlines()


def _in_lines(text: str) -> str:
    return textwrap.fill(
        printable(text), _PROSE_WIDTH, break_long_words=False, break_on_hyphens=False
    )


def table(grid: Grid, headings: list[str], rows: list[list[str]], style: str) -> str:
    """Format a table in one of tabulate's styles.

    Number parsing is off, because it would turn the module name "1.10" into 1.1.
    """
    sides = ["right" if column.numeric else "left" for column in grid.columns]
    return tabulate(rows, headings, style, disable_numparse=True, colalign=sides)
