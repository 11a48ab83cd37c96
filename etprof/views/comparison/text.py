"""A comparison as plain text, and as Markdown for a pull request."""

import re
from collections.abc import Iterator

from etprof.analysis.comparison.tables import ComparisonTables
from etprof.views.comparison import content
from etprof.views.grids import Grid
from etprof.views.terminal import aligned, joined, wrapped
from etprof.views.wording import pathless, printable

SIGNATURE = "<!-- etprof comparison -->"

_LAYERS = 8


def summary(comparison: ComparisonTables) -> str:
    failures = [f"{name}: {cause}" for name, cause in comparison.failures.items()]
    remarks = [content.sources(comparison), *(f"Note: {note}" for note in comparison.notes)]
    blocks = [
        [comparison.title],
        aligned(content.main(comparison)),
        aligned(content.pytorch(comparison)),
    ]
    blocks += [[line for each in texts for line in wrapped(each)] for texts in (failures, remarks)]
    return joined(blocks)


def markdown(comparison: ComparisonTables) -> str:
    blocks = [SIGNATURE, f"### {_code(comparison.title)}", _table(content.main(comparison))]
    blocks += [f"{_code(name)}: {_code(cause)}" for name, cause in comparison.failures.items()]
    blocks += [_table(content.pytorch(comparison)), _escaped(content.sources(comparison))]
    for name in content.others(comparison):
        if table := _table(content.differences(comparison, name, _LAYERS)):
            lead = f"{_code(name)} against {_code(comparison.baseline)}:"
            blocks += _folded("Layers that differ most", f"{lead}\n\n{table}", name)
    if comparison.notes:
        blocks += _folded("Notes", "\n".join(f"- {_escaped(note)}" for note in comparison.notes))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _folded(heading: str, body: str, name: str = "") -> Iterator[str]:
    entities = "".join(
        each if each.isalnum() or each in " -," else f"&#{ord(each)};" for each in printable(name)
    )
    yield f"<details><summary>{heading}{f': <code>{entities}</code>' * bool(name)}</summary>"
    yield body
    yield "</details>"


def _table(grid: Grid) -> str:
    if not grid.rows:
        return ""
    lines = [
        [_escaped(each.heading) for each in grid.columns],
        ["--:" if c.numeric else ":--" for c in grid.columns],
    ]
    lines += [
        [_code(row[0][0]).replace("|", r"\|"), *(_escaped(text) for text, _ in row[1:])]
        for row in grid.rows
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _plain(text: str) -> str:
    return printable(pathless(text).replace("\n", " "))


def _code(text: str) -> str:
    """In code, a forge also leaves alone what it would take for a mention or an issue's number."""
    text = _plain(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " * ("`" in text)
    return f"{fence}{pad}{text}{pad}{fence}"


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~#@!]|:(?=//)", r"\\\g<0>", _plain(text))
