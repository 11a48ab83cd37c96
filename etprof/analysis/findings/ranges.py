"""Findings about what quantization did, and did not do."""

import math
from collections.abc import Iterator
from typing import Any

from etprof.analysis import operators
from etprof.analysis.evidence import Evidence
from etprof.analysis.findings.finding import Finding, costliest, recipe_code
from etprof.analysis.words import count

_STARVED_RATIO = 8  # a tensor with an eighth of its range has lost three of its eight bits
_STARVED_DB = 30
_OUTLIER_RATIO, _CRUSHED_DB, _LARGE_DROP_DB = 16, 15, 10
_CLIPPING_LOSS_DB, _CLIPPED_DB, _CLIPPED_PCT = 6, 30, 0.1
_RUINED_DB = 20  # with the output below this, a cause that was found is an error
_HEAVY_PCT = 10
_MOST = 4  # findings of one code

TensorRow = Any  # of `Evidence.quantization`, as `itertuples` gives it


def _severity(evidence: Evidence, harmful: bool) -> str:
    return "error" if harmful and evidence.summary["sqnr_db"] < _RUINED_DB else "warning"


def _span(row: TensorRow) -> float:
    return float(max(row.seen_high, 0) - min(row.seen_low, 0))


def _passes_on(row: TensorRow) -> bool:
    """Whether the tensor only carries on the values of another that it shares an observer with."""
    op = row.layer.rpartition(":")[2].partition("#")[0]
    moves = operators.category(op) in ("data movement", "pooling")
    return bool(row.shares_with) and (moves or row.layer in row.joins)


def _starved(evidence: Evidence) -> Iterator[tuple[TensorRow, TensorRow]]:
    """Each tensor that a shared range starves, with the one that sets the range."""
    rows = list(evidence.quantization.itertuples())
    for row in rows:
        if row.joins and row.sqnr_db < _STARVED_DB and _span(row) > 0:
            others = [other for other in rows if other.tensor in row.shares_with]
            wide = [other for other in others if _span(other) > _STARVED_RATIO * _span(row)]
            repeats = _passes_on(row) and _span(row) in map(_span, others)
            if wide and not repeats:
                yield row, max(wide, key=lambda other: (not _passes_on(other), _span(other)))


def shared_observer(evidence: Evidence) -> Iterator[Finding]:
    for row, wide in _starved(evidence):
        join, ratio = row.joins[0], _span(wide) / _span(row)
        message = (
            f"{row.tensor} uses {row.levels_used} of its {row.levels} levels "
            f"({row.sqnr_db:.1f} dB), because {join} makes it share one observer with "
            f"{wide.tensor}, whose range is {ratio:.0f} times as wide."
        )
        fix = (
            f"Give each input of {join} an observer of its own, or rescale "
            f"{wide.module or wide.tensor} so that the two ranges match."
        )
        severity = _severity(evidence, row.sqnr_db < _CRUSHED_DB)
        yield Finding("shared-observer", severity, message, fix, 20 * math.log10(ratio), row.layer)


def outlier_range(evidence: Evidence) -> list[Finding]:
    explained = set()
    for row, _ in _starved(evidence):
        explained.update([row.tensor, *row.shares_with])
    drops = dict(zip(evidence.layers["layer"], evidence.layers["sqnr_drop_db"].fillna(0)))
    found = []
    for row in evidence.quantization.itertuples():
        peak = min(max(-row.seen_low, row.seen_high), max(-row.low, row.high))
        drop, reader = max(((drops.get(each, 0), each) for each in row.readers), default=(0, ""))
        has_outliers = peak >= _OUTLIER_RATIO * row.bulk and row.levels_used >= 3
        crushed = row.bulk_sqnr_db < _CRUSHED_DB or drop > _LARGE_DROP_DB
        if not (has_outliers and crushed) or row.tensor in explained:
            continue
        explained.update(row.shares_with)  # the same values, reshaped
        after = f", and the SQNR falls by {drop:.1f} dB at {reader}" if drop > 1 else ""
        message = (
            f"A few channels or values of {row.tensor} reach {peak:.3g}, while the rest stay under "
            f"about {row.bulk:.3g}. They set the range for all: a typical channel reads "
            f"{row.bulk_sqnr_db:.1f} dB{after}."
        )
        modules = [row.module, *(evidence.calls[each].module for each in row.readers)]
        fix = (
            "Keep both sides of this tensor in float, with "
            f"recipe={recipe_code(evidence, *filter(None, modules))}; or let etprof.tune choose."
        )
        severity = _severity(evidence, drop > _LARGE_DROP_DB)
        cost = max(drop, 0) + max(_CRUSHED_DB - row.bulk_sqnr_db, 0)
        found.append(Finding("outlier-range", severity, message, fix, cost, row.layer))
    return costliest(found, _MOST)


def clipping(evidence: Evidence) -> Iterator[Finding]:
    """Observers clip a little on purpose, so it counts only if it costs far more than rounding."""
    table = evidence.quantization
    table = table.assign(loss=(table["unclipped_sqnr_db"] - table["sqnr_db"]).clip(upper=100))
    costly = (table["loss"] > _CLIPPING_LOSS_DB) & (table["sqnr_db"] < _CLIPPED_DB)
    clipped = table[costly & (table["clipped_pct"] >= _CLIPPED_PCT)]
    if clipped.empty:
        return
    row = clipped.loc[clipped["loss"].idxmax()]
    message = (
        f"{row.clipped_pct:.2g}% of {row.tensor} is clipped: the samples span {row.seen_low:.3g} "
        f"to {row.seen_high:.3g}, and calibration set {row.low:.3g} to {row.high:.3g}. That costs "
        f"it {row.loss:.1f} dB."
    )
    if len(clipped) > 1:
        message += f" {len(clipped) - 1} more tensors clip too."
    fix = "Pass as calibration= more data, and data like the samples."
    severity = _severity(evidence, row.sqnr_db < _CRUSHED_DB)
    yield Finding("clipping", severity, message, fix, row.loss, row.layer)


def left_in_float(evidence: Evidence) -> Iterator[Finding]:
    recipe = evidence.measurement.recipe
    heavy = evidence.layers[evidence.layers["precision"] != ""]
    if recipe.base in (None, "fp32", "fp16") or not heavy["macs"].sum():
        return
    on_purpose = heavy["module"].map(recipe.keeps).astype(bool)
    for op, rows in heavy[(heavy["precision"] != "quantized") & ~on_purpose].groupby("op"):
        share = 100 * rows["macs"].sum() / heavy["macs"].sum()
        if share < _HEAVY_PCT:
            continue
        layers = count(len(rows), f"{op} layer")
        message = f"{layers}, with {share:.0f}% of the MACs, stayed in float."
        fix = (
            f"The quantizer has no rule for {op}. Write it with nn.Linear or nn.Conv2d, or pass a "
            "quantizer that has."
        )
        if op.startswith(("conv", "linear")) and recipe.base in ("int8-dynamic", "8da4w"):
            fix = (
                f"{recipe.base} covers few convolutions, and only Linears of a width that suits "
                "it. Use recipe='int8'."
            )
        heaviest = rows.sort_values("macs")["layer"].iloc[-1]
        yield Finding("left-in-float", "warning", message, fix, share, heaviest)
