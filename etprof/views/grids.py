"""Tables and lists of figures, formatted for a page. Columns and keys that no view knows of appear too."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from etprof.analysis.tables import Tables
from etprof.views import sources
from etprof.views.wording import known, label, show

KERNEL_PLACES = ("module", "start_ms", "start_cycles", "instruction")


@dataclass(frozen=True)
class Column:
    key: str
    heading: str
    numeric: bool


@dataclass(frozen=True)
class Grid:
    columns: Sequence[Column]
    rows: Sequence[Sequence[tuple[str, str]]]  # each cell's text, and the number that it sorts by

    @classmethod
    def of_texts(cls, columns: Sequence[Column], rows: Iterable[Iterable[str]]) -> "Grid":
        """For a table that no reader will sort."""
        return cls(columns, [[(text, "") for text in row] for row in rows])


def headings(tables: Tables) -> dict[str, str]:
    """Of the per-layer times, which say where they come from."""
    cycles = "Cycles (estimate)" if tables.summary["estimated"] else "Cycles"
    return {
        "et_ms": sources.runtime_label(tables),
        "torch_ms": sources.torch_label(tables),
        "et_cycles": cycles,
    }


def layer_headings(tables: Tables) -> dict[str, str]:
    """A layer's weights are the float model's, where the summary's are the program's."""
    return headings(tables) | {"weight_bytes": "Float weights"}


def grid(
    table: pd.DataFrame,
    names: Mapping[str, str] | None = None,
    first: Sequence[str] = (),
    hide: Iterable[str] = (),
) -> Grid:
    """The columns in `first`, then the others, less those in `hide` and those that are empty."""
    hidden, columns, cells = set(hide), [], []
    for key in dict.fromkeys([*first, *table.columns]):
        values = table[key].tolist() if key in table and key not in hidden else []
        if any(map(known, values)):
            numeric = table[key].dtype.kind in "fiu"
            columns.append(Column(key, (names or {}).get(key) or label(key), numeric))
            cells.append(
                [(show(key, value), sort_key(value) if numeric else "") for value in values]
            )
    return Grid(columns, list(zip(*cells)))


def sort_key(value: float) -> str:
    """As JavaScript reads it."""
    return "" if math.isnan(value) else f"{value:.7g}".replace("inf", "Infinity")


def pairs(values: Mapping[str, Any], names: Mapping[str, str] | None = None) -> dict[str, str]:
    return {
        (names or {}).get(key) or label(key): show(key, value)
        for key, value in values.items()
        if known(value)
    }


def layers(tables: Tables) -> Grid:
    table = tables.layers
    time = table[f"et_{tables.unit}"]
    table = table.assign(et_pct=100 * time / time.sum())
    first = [
        "layer",
        "et_ms",
        "et_cycles",
        "et_pct",
        "torch_ms",
        "sqnr_db",
        "sqnr_drop_db",
        "local_sqnr_db",
        "op",
    ]
    return grid(table, layer_headings(tables), [*first, "kind", "backend"], ["module"])


def summary(tables: Tables) -> dict[str, str]:
    names = {
        "et_ms": "ExecuTorch",
        "torch_ms": "PyTorch eager, on the host",
        "sqnr_db": "Worst output's SQNR",
    }
    estimates = headings(tables) | {
        "torch_ms": names["torch_ms"],
        "traced_ms": "Sum of the layers' estimates",
    }
    return pairs(tables.summary, names | (estimates if tables.summary["estimated"] else {}))
