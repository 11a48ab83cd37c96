"""What every view of a comparison shows: the main table, and the layers that differ most."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from etprof.analysis.comparison import clocks
from etprof.analysis.comparison.tables import ComparisonTables
from etprof.analysis.tables import Tables
from etprof.records.measurement import DEVICE, ESTIMATE, HOST
from etprof.views.charts.shapes import Bar, Bars
from etprof.views.grids import Column, Grid, sort_key
from etprof.views.sources import untimed_kernels
from etprof.views.wording import duration, known, shortened, show

_MAIN = {
    "et_ms": "ExecuTorch",
    "speedup": "Speed-up over eager",
    "speedup_vs_fp32": "over ExecuTorch fp32",
    "speedup_vs_first": "over the first",
    "speedup_vs_compiled": "over compiled",
    "sqnr_db": "SQNR",
    "top1_agreement": "Top-1 agreement",
    "top1_accuracy": "Top-1 accuracy",
    "pte_bytes": "Size",
    "size_vs_fp32": "of fp32",
    "arena_bytes": "Arena",
    "sram_peak_bytes": "SRAM (estimate)",
}
_PYTORCH = {
    "torch_ms": "Float eager",
    "quantized_eager_ms": "Int8 eager",
    "quantized_eager_speedup": "over float eager",
    "compiled_ms": "Float compiled",
    "quantized_compiled_ms": "Int8 compiled",
    "quantized_compiled_speedup": "over float compiled",
    "torch_quantized_macs_pct": "MACs in int8",
}
_SOURCE = {ESTIMATE: " (estimate)", DEVICE: " (dump)"}


def time_of(tables: Tables) -> float:
    return float(tables.summary[f"et_{tables.unit}"])


def time_text(tables: Tables) -> str:
    """A sum of kernels is a lower bound if one has no time, as in an estimate for what runs on the CPU."""
    partial = not clocks.untraced_on_host(tables) and untimed_kernels(tables) > 0
    return (
        "≥ " * partial
        + duration(time_of(tables), tables.unit)
        + _SOURCE.get(clocks.origin(tables), "")
    )


def main(comparison: ComparisonTables) -> Grid:
    """Ratios that say nothing new are left out."""
    table, headings = comparison.table, dict(_MAIN)
    references = set(table["fp32_variant"]) - {""}
    # Two builds of a changed model are each their own fp32, and then only the first tells them apart.
    for key in (
        ["speedup_vs_first"] if len(references) == 1 else ["speedup_vs_fp32", "size_vs_fp32"]
    ):
        del headings[key]
    if len(references) != 1:
        headings["speedup_vs_first"] = f"over {shortened(comparison.baseline, 24)}"
    times = {name: time_text(each) for name, each in comparison.succeeded.items()}
    return _grid(table, headings, times | dict.fromkeys(comparison.failures, "failed"))


def pytorch(comparison: ComparisonTables) -> Grid:
    """PyTorch against itself, for the variants that have more than the eager time."""
    table = comparison.table.reindex(columns=list(_PYTORCH))
    return _grid(
        table[table[["quantized_eager_ms", "compiled_ms"]].notna().any(axis=1)], _PYTORCH, {}
    )


def _grid(table: pd.DataFrame, headings: Mapping[str, str], times: Mapping[str, str]) -> Grid:
    keys = [
        key for key in headings if key == "et_ms" or (key in table and table[key].notna().any())
    ]
    columns = [
        Column("variant", "Variant", False),
        *(Column(key, headings[key], True) for key in keys),
    ]
    rows = (
        [name, *(times[name] if key == "et_ms" else _cell(key, row[key]) for key in keys)]
        for name, row in table.iterrows()
    )
    return Grid.of_texts(columns, rows)


def _cell(key: str, value: Any) -> str:
    if key == "size_vs_fp32":
        return show("pct", 100 * value)
    return show("speedup" if "speedup" in key else key, value)


def sources(comparison: ComparisonTables) -> str:
    """Where the host's times come from. The notes speak for estimates and dumps."""
    hosted = [each for each in comparison.succeeded.values() if clocks.origin(each) == HOST]
    machines = dict.fromkeys(
        f"{e.get('cpu')}, threads: {e.get('threads')}" for e in (p.environment for p in hosted)
    )
    eager = {each.summary["torch_ms"] for each in hosted if known(each.summary["torch_ms"])}
    sentences = [
        f"Times without a remark were measured on the host ({'; '.join(machines)}), not on a device."
    ]
    sentences += (
        [f"Eager PyTorch took {show('ms', min(eager))} in float."] if len(eager) == 1 else []
    )
    return " ".join(sentences) if hosted else ""


def differences(comparison: ComparisonTables, variant: str, top: int | None = None) -> Grid:
    """The variant's layers against the baseline's, the largest change first."""
    old, new = (_layers(comparison, name) for name in (comparison.baseline, variant))
    old_unit, unit = (comparison.succeeded[name].unit for name in (comparison.baseline, variant))
    new = new[
        new["kind"].isin(["layer", "overhead", "unmatched"])
        | old["kind"].isin(["layer", "overhead"])
    ]
    change = new[f"delta_{unit}"]
    order = change.abs() if change.notna().any() else -new["local_sqnr_db"]
    new = new.loc[order.sort_values(ascending=False, kind="stable").index[:top]]
    old = old.loc[new.index]
    first, second = (shortened(name, 24) for name in (comparison.baseline, variant))
    was, now = (
        _SOURCE.get(clocks.origin(comparison.succeeded[name]), "")
        for name in (comparison.baseline, variant)
    )
    series = [  # heading, unit, values, and what a positive value starts with
        (f"Time, {first}{was}", old_unit, old[f"et_{old_unit}"], ""),
        (f"Time, {second}{now}", unit, new[f"et_{unit}"], ""),
        ("Change", unit, new[f"delta_{unit}"], "+"),
        (f"SQNR, {first}", "db", old["sqnr_db"], ""),
        (f"SQNR, {second}", "db", new["sqnr_db"], ""),
        (f"Local SQNR, {second}", "db", new["local_sqnr_db"], ""),
    ]
    columns, cells = [Column("layer", "Layer", False)], [[(layer, "") for layer in new.index]]
    for heading, key, values, sign in series:
        if values.notna().any():
            columns.append(Column(key, heading, True))
            cells.append(
                [(sign * (value > 0) + duration(value, key), sort_key(value)) for value in values]
            )
    return Grid(columns, list(zip(*cells)))


def _layers(comparison: ComparisonTables, variant: str) -> pd.DataFrame:
    return comparison.layers[comparison.layers["variant"] == variant].set_index("layer")


def others(comparison: ComparisonTables) -> Sequence[str]:
    return list(comparison.succeeded)[1:]


def latency(comparison: ComparisonTables, top: int | None) -> Bars:
    """Only times from one clock share an axis: that of the baseline."""
    title = "Time by layer"
    if not comparison.succeeded:
        return Bars(title, "Every variant failed.")
    first = comparison.succeeded[comparison.baseline]
    names = [
        name
        for name, each in comparison.succeeded.items()
        if clocks.clock(each) == clocks.clock(first)
    ]
    times = pd.DataFrame(
        {name: _layers(comparison, name)[f"et_{first.unit}"] for name in names}
    ).dropna(how="all")
    if times.empty:
        return Bars(title, "The first variant has no per-layer times.")
    slowest = times.loc[times.max(axis=1).sort_values(ascending=False, kind="stable").index[:top]]

    def bar(name: str, time: float) -> Bar:
        colour = "limit" if name == comparison.baseline else "delegate"
        return Bar(
            {colour: time} if known(time) else {},
            f"{duration(time, first.unit)} · {shortened(name, 18)}",
        )

    left_out = [name for name in comparison.succeeded if name not in names]
    caption = f"The {len(slowest)} costliest of {len(times)} rows. " * (len(slowest) < len(times))
    caption += {HOST: "From traced runs.", DEVICE: "From dumps."}.get(
        clocks.origin(first), "Estimates."
    )
    caption += f" Left out, since their times have another source: {', '.join(left_out)}." * bool(
        left_out
    )
    rows = [
        (layer, [bar(name, time) for name, time in row.items()])
        for layer, row in slowest.iterrows()
    ]
    legend = {"limit": "The first variant"} | ({"delegate": "The others"} if names[1:] else {})
    return Bars(title, caption=caption, label=f"Time ({first.unit})", legend=legend, rows=rows)
