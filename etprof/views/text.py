"""Formats a profile's summary for a terminal."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pandas as pd

from etprof.analysis.layers import total
from etprof.analysis.tables import Tables
from etprof.analysis.words import count
from etprof.views import gains, rows, sources, terminal, verdict
from etprof.views.grids import Grid
from etprof.views.wording import known, printable, shortened, show

_LAYERS = 8
_FINDINGS = 5


def summary(tables: Tables) -> str:
    table = rows.of(tables)
    blocks = [
        [verdict.subject(tables)],
        *gain_blocks(gains.of(tables)),
        pairs(verdict.sentences(tables, table)),
        findings(tables.findings),
        figures(verdict.headline(tables)),
        _costliest(tables, table),
        _program(tables) if not rows.has_layers(tables) or not tables.traced else [],
        wrapped(sources.per_layer_source(tables)),
        (line for note in tables.notes for line in wrapped(note, "Note: ")),
    ]
    return terminal.joined(blocks)


def wrapped(text: str, lead: str = "") -> list[str]:
    return terminal.wrapped(printable(text.replace("\n", " ")), lead, " " * len(lead))


def pairs(texts: Mapping[str, str], indent: str = "") -> Iterator[str]:
    width = max(map(len, texts), default=0) + 2
    for name, value in texts.items():
        yield from wrapped(value, indent + name.ljust(width))


def figures(headline: Iterable[verdict.Figure]) -> Iterator[str]:
    texts = {}
    for each in headline:
        texts[each.label] = f"{each.value} ({each.remark})" if each.remark else each.value
    return pairs(texts)


def gain_blocks(gained: gains.Gains | None) -> list[list[str]]:
    if gained is None:
        return []
    return [
        [*wrapped(gained.sentence), *terminal.aligned(gained.figures, 16)],
        terminal.aligned(gained.changes, has_prose=True),
        [f"recipe = {gained.recipe}"],  # not wrapped, so that the user can paste it
    ]


def finding_heading(finding: Mapping[Any, Any]) -> str:
    heading = f"{finding['severity']}: {finding['code']}"
    member = finding.get("phase") or finding.get("part")
    return f"{heading} in {member}" if member else heading


def findings(found: pd.DataFrame) -> Iterator[str]:
    for finding in found.head(_FINDINGS).to_dict("records"):
        heading, place = finding_heading(finding), finding["layer"] or finding["module"]
        yield f"{heading} at {place}" if place else heading
        yield from wrapped(finding["message"], "  ")
        if finding["fix"]:  # not wrapped, so that the user can paste it
            first, *rest = finding["fix"].split("\n")
            yield f"  Fix: {first}"
            yield from (f"       {line}" for line in rest)
    if len(found) > _FINDINGS:
        yield f"{count(len(found) - _FINDINGS, 'more finding')} in `findings`."


def _costliest(tables: Tables, table: list[rows.Row]) -> list[str]:
    top = [row for row in rows.ranked(table, "time") if row.time > 0][:_LAYERS]
    whole = total(row.time for row in table)
    name = "Costliest layers" if rows.has_layers(tables) else "Costliest kernels"
    columns = {
        name: [shortened(row.name, 52) for row in top],
        sources.runtime_label(tables): [row.time_text(tables.unit) for row in top],
        "Share": [show("pct", 100 * row.time / whole) for row in top],
    }
    if sources.side_by_side(tables):
        columns[sources.torch_label(tables)] = [show("ms", row.torch_ms) for row in top]
    if any(known(row.sqnr_db) for row in top):
        columns["SQNR"] = [show("db", row.sqnr_db) for row in top]
    return terminal.aligned(Grid.of_texts(columns), max(map(len, columns)))


def _program(tables: Tables) -> Iterator[str]:
    yield from wrapped(verdict.weights(tables))
    for name, description in verdict.program(tables).items():
        yield f"Method {name}"
        yield from pairs(description, "  ")
