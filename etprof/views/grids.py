"""Tables and lists of figures, formatted for a page. Columns and keys that no view knows of appear too."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from etprof.analysis.tables import Tables
from etprof.views import verdict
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


def headings(tables: Tables) -> dict[str, str]:
    """Of the per-layer times, which say where they come from."""
    cycles = "Cycles (estimate)" if tables.summary["estimated"] else "Cycles"
    return {"et_ms": verdict.runtime_label(tables), "torch_ms": verdict.torch_label(tables), "et_cycles": cycles}


def grid(
    table: pd.DataFrame, names: Mapping[str, str] | None = None, first: Sequence[str] = (), hide: Iterable[str] = ()
) -> Grid:
    """The columns in `first`, then the others, less those in `hide` and those that are empty."""
    hidden, columns, cells = set(hide), [], []
    for key in dict.fromkeys([*first, *table.columns]):
        values = table[key].tolist() if key in table and key not in hidden else []
        if any(map(known, values)):
            numeric = table[key].dtype.kind in "fiu"
            columns.append(Column(key, (names or {}).get(key) or label(key), numeric))
            cells.append([(show(key, value), _order(value) if numeric else "") for value in values])
    return Grid(columns, list(zip(*cells)))


def _order(value: float) -> str:
    """As JavaScript reads it."""
    return "" if math.isnan(value) else f"{value:.7g}".replace("inf", "Infinity")


def pairs(values: Mapping[str, Any], names: Mapping[str, str] | None = None) -> dict[str, str]:
    return {(names or {}).get(key) or label(key): show(key, value) for key, value in values.items() if known(value)}


def layers(tables: Tables) -> Grid:
    table = tables.layers
    time = table[f"et_{tables.unit}"]
    table = table.assign(et_pct=100 * time / time.sum())
    first = ["layer", "et_ms", "et_cycles", "et_pct", "torch_ms", "sqnr_db", "sqnr_drop_db", "local_sqnr_db", "op"]
    names = headings(tables) | {"weight_bytes": "Float weights"}
    return grid(table, names, [*first, "kind", "backend"], ["module"])


def summary(tables: Tables) -> dict[str, str]:
    names = {"et_ms": "ExecuTorch", "torch_ms": "PyTorch eager, on the host", "sqnr_db": "Worst output's SQNR"}
    estimates = headings(tables) | {"torch_ms": names["torch_ms"], "traced_ms": "Sum of the layers' estimates"}
    return pairs(tables.summary, names | (estimates if tables.summary["estimated"] else {}))
