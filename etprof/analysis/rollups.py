"""The layer table, summed by module, operator or category."""

import pandas as pd

from etprof.analysis import operators
from etprof.errors import EtprofError

_SUMS = ["et_ms", "et_cycles", "fallback_ms", "torch_ms", "macs", "weight_bytes"]
_WORST = {"sqnr_db": "min", "sqnr_drop_db": "max", "local_sqnr_db": "min", "backend_sqnr_db": "min"}
NO_MODULE = {
    "overhead": "(overhead)",
    "unmatched": "(unmatched)",
}  # by kind, the name that stands for a module


def check_depth(depth: int | None) -> None:
    if depth is not None and (not isinstance(depth, int) or depth < 0):
        raise EtprofError(
            "Grouping by module",
            f"depth is {depth!r}",
            "a whole number from 0, or None for all levels",
        )


def ancestor(module: str, depth: int | None) -> str:
    return module if depth is None else ".".join(module.split(".")[:depth])


def by_module(layers: pd.DataFrame, torch_ops: pd.DataFrame, depth: int | None) -> pd.DataFrame:
    """In run order. Work that belongs to no module has the rows "(overhead)" and "(unmatched)"."""
    check_depth(depth)
    rows = with_loose_operators(layers, torch_ops)
    names = [
        NO_MODULE.get(kind) or ancestor(module, depth)
        for kind, module in zip(rows["kind"], rows["module"])
    ]
    return _roll_up(rows.assign(module=names), "module")


def by_column(layers: pd.DataFrame, torch_ops: pd.DataFrame, column: str) -> pd.DataFrame:
    """Slowest first."""
    table = _roll_up(with_loose_operators(layers, torch_ops), column)
    return table.sort_values(
        ["et_ms", "et_cycles", "torch_ms"], ascending=False, kind="stable", ignore_index=True
    )


def with_loose_operators(layers: pd.DataFrame, torch_ops: pd.DataFrame) -> pd.DataFrame:
    """`layers`, then rows of kind "eager" for what PyTorch ran that is no layer, such as its fused attention."""
    loose = torch_ops[torch_ops["layer"] == ""]
    if loose.empty:
        return layers
    ops = [operators.short_name(name) for name in loose["name"]]
    extra = loose[["layer", "module", "torch_ms"]].assign(
        op=ops, category=list(map(operators.category, ops))
    )
    return pd.concat([layers, extra.assign(kind="eager")], ignore_index=True)


def _roll_up(rows: pd.DataFrame, key: str) -> pd.DataFrame:
    groups = rows.assign(layers=rows["kind"] == "layer").groupby(key, sort=False)
    table = pd.concat(
        [groups["layers"].sum(), groups[_SUMS].sum(min_count=1), groups.agg(_WORST)], axis=1
    )
    time = table["et_ms"].fillna(table["et_cycles"])
    table.insert(2, "et_pct", 100 * time / time.sum())
    return table.reset_index()
