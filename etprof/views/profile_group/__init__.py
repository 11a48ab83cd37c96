"""The pieces of a view that a `Generation` and a `Pipeline` share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import pandas as pd

from etprof.analysis.tables import Tables
from etprof.views import findings, grids, markup, rows, sources, terminal, text
from etprof.views.charts import blocks, timing
from etprof.views.verdict import Figure

_BARS = 12


class Group(Protocol):
    @property
    def findings(self) -> pd.DataFrame: ...
    @property
    def timing_source(self) -> str: ...
    @property
    def notes(self) -> list[str]: ...


def terminal_summary(
    run: Group,
    opening: Iterable[Iterable[str]],
    sentences: Mapping[str, str],
    figures: Sequence[Figure],
    details: Iterable[Iterable[str]],
) -> str:
    return terminal.joined(
        [
            *opening,
            text.pairs(sentences),
            text.findings(run.findings),
            text.figures(figures),
            *details,
            text.wrapped(run.timing_source),
            (line for note in run.notes for line in text.wrapped(note, "Note: ")),
        ]
    )


def findings_with_figures(found: pd.DataFrame, owners: Iterable[Tables]) -> list[findings.Record]:
    """Each finding with its layer's figures. `owners` has the profile that each one is about."""
    return [
        findings.with_figures(found.iloc[[number]], owner)[0] for number, owner in enumerate(owners)
    ]


def member(tables: Tables, anchor: str, code: str) -> str:
    """Sum up one of the profiles in a report. `code` is how users reach it, as in "run.decode"."""
    table = rows.of(tables)
    folded = rows.folded(table, tables.blocks)
    by_module = tables.by_module(fold=True).replace({"module": {"": rows.ROOT}})
    values = {
        "costliest": timing.latency(tables, folded, "layer", None, _BARS),
        "by_op": timing.latency(tables, table, "op", None, 8),
        "by_category": timing.latency(tables, table, "category", None, 8),
        "error": blocks.error(tables, table, fold=True),
        "modules": grids.grid(by_module, grids.layer_headings(tables)),
        "source": sources.per_layer_source(tables),
    }
    return markup.macros("sections.html").member(values, anchor, code)
