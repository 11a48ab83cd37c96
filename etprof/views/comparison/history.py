"""A history as text."""

from collections.abc import Sequence

import pandas as pd

from etprof.views.comparison.check import NAMES
from etprof.views.grids import Column, Grid
from etprof.views.terminal import aligned, joined, wrapped
from etprof.views.wording import show

_HEADINGS = NAMES | {"p10_ms": "10th percentile"}
_FIGURES = ("et_ms", "p10_ms", "et_cycles", "sqnr_db", "pte_bytes")


def text(table: pd.DataFrame, notes: Sequence[str]) -> str:
    blocks = []
    for name, own in table.groupby("series", sort=False):
        figures = [figure for figure in _FIGURES if own[figure].notna().any()]
        columns = [
            Column("label", "Label", False),
            *(Column(figure, _HEADINGS[figure], True) for figure in figures),
        ]
        rows = (
            [row["label"], *(show(figure, row[figure]) for figure in figures), _moved(row)]
            for _, row in own.iterrows()
        )
        blocks.append(
            [name, *aligned(Grid.of_texts([*columns, Column("moved", "Moved", False)], rows))]
        )
    blocks.append([line for note in notes for line in wrapped(f"Note: {note}")])
    return joined(blocks)


def _moved(row: pd.Series) -> str:
    ways = [
        f"{way}: {', '.join(NAMES[figure] for figure in row[way])}"
        for way in ("worse", "better")
        if row[way]
    ]
    return "; ".join([*ways, *["another machine"] * row["other_machine"]])
