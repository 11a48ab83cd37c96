"""Findings about what quantization did, and did not do."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from etprof.analysis import operators
from etprof.analysis.findings.accuracy import keeping
from etprof.analysis.findings.finding import Finding

if TYPE_CHECKING:
    from etprof.analysis.tables import Tables

_STARVED_RATIO, _STARVED_DB = (
    8,
    30,
)  # a tensor with an eighth of its range has lost three of its eight bits
_OUTLIER_RATIO, _CRUSHED_DB, _LARGE_DROP_DB = 16, 15, 10
_CLIPPING_LOSS_DB, _CLIPPED_DB, _CLIPPED_PCT = 6, 30, 0.1
_RUINED_DB = 20  # with the output below this, a cause that was found is an error
_HEAVY_PCT = 10
_MOST = 4  # findings of one code


def _severity(tables: "Tables", harmful: bool) -> str:
    return "error" if harmful and tables.summary["sqnr_db"] < _RUINED_DB else "warning"


def _span(row: Any) -> float:
    return float(max(row.seen_high, 0) - min(row.seen_low, 0))


def _passes_on(row: Any) -> bool:
    """Whether the tensor only carries on the values of another that it shares an observer with."""
    op = row.layer.rpartition(":")[2].partition("#")[0]
    return bool(row.shares_with) and (
        operators.category(op) in ("data movement", "pooling") or row.layer in row.joins
    )


def _module(tables: "Tables", layer: str) -> str:
    return next(call.module for call in tables.measurement.calls if call.id == layer)


def _starved(tables: "Tables") -> Iterator[tuple[Any, Any]]:
    """Each tensor that a shared range starves, with the one that sets the range."""
    rows = list(tables.quantization.itertuples())
    for row in rows:
        if row.joins and row.sqnr_db < _STARVED_DB and _span(row) > 0:
            others = [other for other in rows if other.tensor in row.shares_with]
            wide = [other for other in others if _span(other) > _STARVED_RATIO * _span(row)]
            source = not _passes_on(row) or not any(_span(other) == _span(row) for other in others)
            if wide and source:
                yield row, max(wide, key=lambda other: (not _passes_on(other), _span(other)))


def shared_observer(tables: "Tables") -> Iterator[Finding]:
    for row, wide in _starved(tables):
        join, ratio = row.joins[0], _span(wide) / _span(row)
        yield Finding(
            "shared-observer",
            _severity(tables, row.sqnr_db < _CRUSHED_DB),
            row.layer,
            row.module,
            f"{row.tensor} uses {row.levels_used} of its {row.levels} levels ({row.sqnr_db:.1f} dB), because "
            f"{join} makes it share one observer with {wide.tensor}, whose range is {ratio:.0f} times as wide.",
            f"Give each input of {join} an observer of its own, or rescale {wide.module or wide.tensor} so "
            "that the two ranges match.",
            20 * math.log10(ratio),
        )


def outlier_range(tables: "Tables") -> Iterator[Finding]:
    explained = {name for row, _ in _starved(tables) for name in (row.tensor, *row.shares_with)}
    drops = dict(zip(tables.layers["layer"], tables.layers["sqnr_drop_db"].fillna(0)))
    found = []
    for row in tables.quantization.itertuples():
        peak = min(max(-row.seen_low, row.seen_high), max(-row.low, row.high))
        drop, reader = max(((drops.get(each, 0), each) for each in row.readers), default=(0, ""))
        crushed = row.bulk_sqnr_db < _CRUSHED_DB or drop > _LARGE_DROP_DB
        if (
            peak < _OUTLIER_RATIO * row.bulk
            or not crushed
            or row.tensor in explained
            or row.levels_used < 3
        ):
            continue
        explained.update(row.shares_with)  # the same values, reshaped
        modules = filter(None, [row.module, *(_module(tables, each) for each in row.readers)])
        after = f", and the SQNR falls by {drop:.1f} dB at {reader}" if drop > 1 else ""
        found.append(
            Finding(
                "outlier-range",
                _severity(tables, drop > _LARGE_DROP_DB),
                row.layer,
                row.module,
                f"A few channels or values of {row.tensor} reach {peak:.3g}, while the rest stay under about "
                f"{row.bulk:.3g}. They set the range for all: a typical channel reads "
                f"{row.bulk_sqnr_db:.1f} dB{after}.",
                f"Keep both sides of this tensor in float, with recipe={keeping(tables, *modules)}; "
                "or let etprof.tune choose.",
                max(drop, 0) + max(_CRUSHED_DB - row.bulk_sqnr_db, 0),
            )
        )
    yield from sorted(found, key=lambda finding: -finding.cost)[:_MOST]


def clipping(tables: "Tables") -> Iterator[Finding]:
    """Observers clip a little on purpose, so only clipping that costs far more than rounding counts."""
    table = tables.quantization
    table = table.assign(loss=(table["unclipped_sqnr_db"] - table["sqnr_db"]).clip(upper=100))
    clipped = table[(table["loss"] > _CLIPPING_LOSS_DB) & (table["sqnr_db"] < _CLIPPED_DB)]
    clipped = clipped[clipped["clipped_pct"] >= _CLIPPED_PCT]
    if len(clipped):
        row = clipped.loc[clipped["loss"].idxmax()]
        others = f" {len(clipped) - 1} more tensors clip too." if len(clipped) > 1 else ""
        yield Finding(
            "clipping",
            _severity(tables, row["sqnr_db"] < _CRUSHED_DB),
            row["layer"],
            row["module"],
            f"{row['clipped_pct']:.2g}% of {row['tensor']} is clipped: the samples span {row['seen_low']:.3g} to "
            f"{row['seen_high']:.3g}, and calibration set {row['low']:.3g} to {row['high']:.3g}. That costs it "
            f"{row['loss']:.1f} dB.{others}",
            "Pass as calibration= more data, and data like the samples.",
            row["loss"],
        )


def left_in_float(tables: "Tables") -> Iterator[Finding]:
    recipe, heavy = tables.measurement.recipe, tables.layers[tables.layers["precision"] != ""]
    if recipe.base in (None, "fp32", "fp16") or not heavy["macs"].sum():
        return
    left = heavy[
        (heavy["precision"] != "quantized") & ~heavy["module"].map(recipe.keeps).astype(bool)
    ]
    for op, rows in left.groupby("op"):
        share, worst = (
            100 * rows["macs"].sum() / heavy["macs"].sum(),
            rows.sort_values("macs").iloc[-1],
        )
        fix = f"The quantizer has no rule for {op}. Write it with nn.Linear or nn.Conv2d, or pass a quantizer that has."
        if op.startswith(("conv", "linear")) and recipe.base in ("int8-dynamic", "8da4w"):
            fix = f"{recipe.base} covers few convolutions, and only Linears of a width that suits it. Use recipe='int8'."
        if share >= _HEAVY_PCT:
            message = f"{len(rows)} {op} layer{'s' * (len(rows) > 1)}, with {share:.0f}% of the MACs, stayed in float."
            yield Finding(
                "left-in-float", "warning", worst["layer"], worst["module"], message, fix, share
            )
