"""Lays out text for a terminal."""

import textwrap
from collections.abc import Iterable
from functools import partial

from tabulate import tabulate

from etprof.views.grids import Grid
from etprof.views.wording import printable, shortened

_WIDTH, _NAME_WIDTH, _PROSE_WIDTH = 110, 60, 36


def joined(blocks: Iterable[Iterable[str]]) -> str:
    """Blocks of lines, with a blank line between them. No control character gets through."""
    texts = ["\n".join(map(printable, block)) for block in blocks]
    return "\n\n".join(filter(None, texts))


def wrapped(text: str, lead: str = "", indent: str = "  ") -> list[str]:
    """Names and paths stay whole, so that they can be copied."""
    wrapper = textwrap.TextWrapper(_WIDTH, lead, indent)
    wrapper.break_long_words = wrapper.break_on_hyphens = False
    return wrapper.wrap(text)


def aligned(grid: Grid, heading_width: int = 10, has_prose: bool = False) -> list[str]:
    """A long name is shortened, and long prose is wrapped."""
    if not grid.rows:
        return []
    parts = [textwrap.wrap(c.heading, heading_width, break_long_words=False) for c in grid.columns]
    depth = max(map(len, parts))  # a heading of fewer lines stands at the bottom
    headings = ["\n" * (depth - len(lines)) + "\n".join(lines) for lines in parts]
    fit = _in_lines if has_prose else partial(shortened, width=_NAME_WIDTH)
    rows = [[fit(text) for text, _ in row] for row in grid.rows]
    return table(grid, headings, rows, "plain").splitlines()


def _in_lines(text: str) -> str:
    return textwrap.fill(
        printable(text), _PROSE_WIDTH, break_long_words=False, break_on_hyphens=False
    )


def table(grid: Grid, headings: list[str], rows: list[list[str]], style: str) -> str:
    """In one of tabulate's styles. Nothing is parsed, or a module "1.10" would become 1.1."""
    sides = ["right" if column.numeric else "left" for column in grid.columns]
    return tabulate(rows, headings, style, disable_numparse=True, colalign=sides)
