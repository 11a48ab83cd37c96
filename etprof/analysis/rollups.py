"""The layer table, summed by module, operator or category.

Both the tables and the views use `group` and `roll_up`, which accept any rows that have the layer
table's columns as attributes.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import Any

import pandas as pd

from etprof.analysis import operators
from etprof.analysis.blocks import Blocks
from etprof.analysis.layers import total
from etprof.errors import EtprofError

# The name shown in place of a module, for each kind of row that has none.
NO_MODULE = {"overhead": "(overhead)", "unmatched": "(unmatched)", "partition": "(partitions)"}

_SUMS = ["et_ms", "et_cycles", "fallback_ms", "torch_ms", "macs", "weight_bytes"]
_WORST: dict[str, Callable[[list[float]], float]] = {
    "sqnr_db": min,
    "sqnr_drop_db": max,
    "local_sqnr_db": min,
    "backend_sqnr_db": min,
}


def check_depth(depth: int | None) -> None:
    if depth is not None and (not isinstance(depth, Integral) or depth < 0):
        advice = "a whole number, 0 or greater, or None for all levels"
        raise EtprofError("Grouping by module", f"depth is {depth!r}", advice)


def ancestor(module: str, depth: int | None) -> str:
    return ".".join(module.split(".")[:depth])


def group(rows: Iterable[Any], by: str, depth: int | None = None) -> dict[str, list[Any]]:
    """Group rows by the column `by`, in run order. Module names are cut at `depth` levels."""
    groups = defaultdict(list)
    for row in rows:
        name = getattr(row, by)
        if by == "module":
            name = NO_MODULE.get(row.kind) or ancestor(name, depth)
        groups[name].append(row)
    return groups


def roll_up(rows: Sequence[Any], columns: Iterable[str]) -> dict[str, Any]:
    """Combine a group's rows: take the worst of each error, and sum the other columns."""
    return {
        column: total((getattr(row, column) for row in rows), _WORST.get(column, math.fsum))
        for column in columns
    }


def folded_depth(depth: int | None) -> int | None:
    """Return the depth for folding. Depth 1 has no block numbers, so it means all levels."""
    return None if depth == 1 else depth


def by_module(
    layers: pd.DataFrame, torch_ops: pd.DataFrame, depth: int | None, blocks: Blocks | None = None
) -> pd.DataFrame:
    """Sum by module, in run order. Work that belongs to no module gets rows like "(overhead)"."""
    check_depth(depth)
    rows = with_loose_operators(layers, torch_ops)
    if blocks:
        rows, depth = rows.assign(module=rows["module"].map(blocks.fold)), folded_depth(depth)
    return _table(rows, "module", depth)


def by_column(layers: pd.DataFrame, torch_ops: pd.DataFrame, column: str) -> pd.DataFrame:
    """Sum the layers by `column`, slowest first."""
    table = _table(with_loose_operators(layers, torch_ops), column)
    times = ["et_ms", "et_cycles", "torch_ms"]
    return table.sort_values(times, ascending=False, kind="stable", ignore_index=True)


def with_loose_operators(layers: pd.DataFrame, torch_ops: pd.DataFrame) -> pd.DataFrame:
    """Return `layers` plus a row of kind "eager" for each PyTorch operator that matches no layer.

    PyTorch's fused attention is one example.
    """
    loose = torch_ops[torch_ops["layer"] == ""]
    if loose.empty:
        return layers
    ops = loose["name"].map(operators.short_name)
    extra = loose[["layer", "module", "torch_ms"]]
    extra = extra.assign(op=ops, category=ops.map(operators.category), kind="eager")
    return pd.concat([layers, extra], ignore_index=True)


def _table(rows: pd.DataFrame, by: str, depth: int | None = None) -> pd.DataFrame:
    columns = [*_SUMS, *_WORST]
    groups = []
    for name, members in group(rows.itertuples(), by, depth).items():
        layers = sum(member.kind == "layer" for member in members)
        groups.append({by: name, "layers": layers} | roll_up(members, columns))
    table = pd.DataFrame(groups, columns=[by, "layers", *columns])
    table = table.astype({"layers": int, **rows.dtypes[[by, *columns]]})
    time = table["et_ms"].fillna(table["et_cycles"])
    table.insert(3, "et_pct", 100 * time / time.sum())
    return table
