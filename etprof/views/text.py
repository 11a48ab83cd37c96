"""The summary for a terminal."""

import textwrap
from collections.abc import Iterator, Mapping

from etprof.analysis.tables import Tables
from etprof.views import rows, verdict
from etprof.views.wording import count, known, printable, shortened, show

_WIDTH = 110
_LAYERS = 8
_FINDINGS = 5


def summary(tables: Tables) -> str:
    table = rows.of(tables)
    figures = {each.label: each.value + f" ({each.remark})" * bool(each.remark) for each in verdict.headline(tables)}
    blocks = [
        [verdict.subject(tables)],
        _pairs(verdict.sentences(tables, table)),
        _findings(tables),
        _pairs(figures),
        _costliest(tables, table),
        _program(tables) if not rows.has_layers(tables) or not tables.measurement.trace else [],
        _wrapped(verdict.per_layer_source(tables)),
        (line for note in tables.notes for line in _wrapped(note, "Note: ")),
    ]
    return "\n\n".join(filter(None, ("\n".join(map(printable, block)) for block in blocks)))


def _wrapped(text: str, lead: str = "") -> list[str]:
    indent = " " * len(lead)
    wrapper = textwrap.TextWrapper(_WIDTH, lead, indent, break_long_words=False, break_on_hyphens=False)
    return wrapper.wrap(printable(text.replace("\n", " ")))


def _pairs(pairs: Mapping[str, str], indent: str = "") -> Iterator[str]:
    width = max(map(len, pairs), default=0) + 2
    for name, value in pairs.items():
        yield from _wrapped(value, indent + name.ljust(width))


def _findings(tables: Tables) -> Iterator[str]:
    for finding in tables.findings.head(_FINDINGS).itertuples():
        place = finding.layer or finding.module
        yield f"{finding.severity}: {finding.code}" + f" at {place}" * bool(place)
        yield from _wrapped(finding.message, "  ")
        for number, line in enumerate(finding.fix.split("\n") if finding.fix else ()):  # unwrapped: it may be pasted
            yield ("       " if number else "  Fix: ") + line
    if len(tables.findings) > _FINDINGS:
        yield f"{count(len(tables.findings) - _FINDINGS, 'more finding')} in `findings`."


def _costliest(tables: Tables, table: list[rows.Row]) -> Iterator[str]:
    top = [row for row in rows.ranked(table, "time") if row.time > 0][:_LAYERS]
    if not top:
        return
    whole = rows.total(row.time for row in table)
    name = "Costliest layers" if rows.has_layers(tables) else "Costliest kernels"
    columns = {
        name: [shortened(row.name, 52) for row in top],
        verdict.runtime_label(tables): [row.time_text(tables.unit) for row in top],
        "Share": [show("pct", 100 * row.time / whole) for row in top],
    }
    if verdict.side_by_side(tables):
        columns[verdict.torch_label(tables)] = [show("ms", row.torch_ms) for row in top]
    if any(known(row.sqnr_db) for row in top):
        columns["SQNR"] = [show("db", row.sqnr_db) for row in top]
    widths = [max(map(len, [heading, *cells])) for heading, cells in columns.items()]
    for first, *rest in [list(columns), *zip(*columns.values())]:
        yield "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])


def _program(tables: Tables) -> Iterator[str]:
    yield from _wrapped(verdict.weights(tables))
    for name, description in verdict.program(tables).items():
        yield f"Method {name}"
        yield from _pairs(description, "  ")
