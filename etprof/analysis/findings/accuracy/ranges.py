"""Findings about the ranges that static quantization chose."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from etprof.analysis import operators
from etprof.analysis.accuracy import quality
from etprof.analysis.evidence import Evidence
from etprof.analysis.findings.accuracy.wide_channels import WideChannels, layers_around, peak_of
from etprof.analysis.findings.finding import (
    Cure,
    Finding,
    costliest,
    dynamic_scales,
    has_fixed_scales,
    places_of,
    suggest_recipe,
    tune_advice,
)
from etprof.analysis.words import count

_STARVED_RATIO = 8  # a tensor with an eighth of its range has lost three of its eight bits
_STARVED_DB = 30
_OUTLIER_RATIO, _SEVERE_DB, _LARGE_DROP_DB = 16, 15, 10
_CLIPPING_LOSS_DB, _CLIPPED_DB, _CLIPPED_PCT = 6, 30, 0.1
_MAX_FINDINGS = 4  # the most findings that one rule reports
_FEW_LINEARS = 4  # keeping more than this in float costs more time than dynamic scales do

TensorRow = Any  # a row of `Evidence.quantization`, from `itertuples`


def _severity(evidence: Evidence, harmful: bool) -> str:
    return "error" if harmful and evidence.weakest.sqnr_db < quality.POOR_DB else "warning"


def _span(row: TensorRow) -> float:
    return float(max(row.seen_high, 0) - min(row.seen_low, 0))


def _op(layer: str) -> str:
    return layer.rpartition(":")[2].partition("#")[0]


def _only_moves_values(row: TensorRow) -> bool:
    """Whether the tensor only moves or pools the values of another that shares its observer."""
    return operators.category(_op(row.layer)) in ("data movement", "pooling")


class _Starvation(NamedTuple):
    """An observer whose range is so wide that some tensors sharing it use few of their levels."""

    sharing: list[TensorRow]
    wide: TensorRow  # the tensor that sets the range
    starved: list[TensorRow]  # the tensors that use few levels, worst first


def _starvations(evidence: Evidence) -> Iterator[_Starvation]:
    observers = [tensor.group for tensor in evidence.measurement.quantization]
    for _, group in evidence.quantization.groupby(np.array(observers)):
        sharing = list(group.itertuples())
        # A concatenation only repeats its inputs' values, so it is neither cause nor victim.
        rows = [row for row in sharing if row.joins and _op(row.layer) not in operators.JOINS]
        # Among equal ranges, name the layer that computed the values.
        rows.sort(key=_only_moves_values)
        wide = max(rows, key=_span, default=None)
        # Tiny tensors get the observer's minimum scale, whether or not they share it.
        if wide is None or _STARVED_RATIO * _span(wide) < wide.high - wide.low:
            continue
        starved: dict[float, TensorRow] = {}
        for row in rows:
            if row.sqnr_db < _STARVED_DB and 0 < _STARVED_RATIO * _span(row) < _span(wide):
                starved.setdefault(_span(row), row)
        if starved:
            worst_first = sorted(
                starved.values(), key=lambda row: (_only_moves_values(row), _span(row))
            )
            yield _Starvation(sharing, wide, worst_first)


def shared_observer(evidence: Evidence) -> list[Finding]:
    starvations = list(_starvations(evidence))
    if not starvations:
        return []
    channels, found = WideChannels(evidence), []
    for sharing, wide, (row, *others) in starvations:
        join, ratio = row.joins[0], _span(wide) / _span(row)
        message = (
            f"{row.tensor} uses {row.levels_used} of its {row.levels} levels "
            f"({row.sqnr_db:z.1f} dB), because {join} makes it share one observer with "
            f"{wide.tensor}, whose range is {ratio:.0f} times as wide."
        )
        if others:
            message += f" The same happens to {count(len(others), 'more tensor')}."
        (fix, recipe), otherwise = _separate_observers(evidence, channels, join, wide, sharing)
        severity = _severity(evidence, row.sqnr_db < _SEVERE_DB)
        cost = 20 * math.log10(ratio)
        finding = Finding("shared-observer", severity, message, fix, cost, row.layer, recipe)
        finding = finding.naming([join, wide.layer, *(other.layer for other in others)])
        found.append(finding.trying([], otherwise))
    return _with_joint_recipe(evidence, found)


def _separate_observers(
    evidence: Evidence, channels: WideChannels, join: str, wide: TensorRow, sharing: list[TensorRow]
) -> tuple[Cure, str]:
    """Return the fix, and advice on how to change the model itself instead.

    The quantizers make the inputs of a `cat` share one scale, unless the `cat` stays in float.
    """
    rescale = f"scale the values of {wide.tensor} down so that the ranges match"
    if _op(join) not in operators.JOINS:
        fix = (
            f"In the quantizer, give each input of {join} an observer of its own; or {rescale}. "
            "There is no recipe for this: it is the quantizer that makes them share."
        )
        return Cure(fix), ""
    readings = quality.readings(evidence.measurement.outputs)
    parts = {evidence.attribution.row(reading.part) for reading in readings if reading.part}
    if parts.intersection(row.layer for row in sharing):
        other = f"return the inputs of {join} as separate outputs, and join them outside the model"
    else:
        other = f"{rescale} in the model, and scale up the weights that read them"
    kept = places_of(evidence, _joined_readers(evidence, channels, sharing))
    advice = "Keep the join, and any layer that reads it, in float: {}."
    return suggest_recipe(evidence, advice, keep_float=kept), f"You can also {other}."


def _joined_readers(
    evidence: Evidence, channels: WideChannels, sharing: list[TensorRow]
) -> list[str]:
    """Return the concatenations, and the layers that would requantize their results."""
    found = [join for row in sharing for join in row.joins if _op(join) in operators.JOINS]
    joined = [row.Index for row in sharing if row.layer in found]
    found += layers_around(evidence, channels.follow(joined))
    return list(dict.fromkeys(found))


def _with_joint_recipe(evidence: Evidence, found: list[Finding]) -> list[Finding]:
    """Return the costliest findings, each with a fallback recipe that fixes all of them at once.

    Faults hide each other: if two tensors are badly quantized, fixing only one gains nothing.
    """
    recipes = [finding.recipe for finding in found if finding.recipe]
    kept = [place for recipe in recipes for place in recipe.keep_float]
    advice = (
        f"The model has this fault in {len(recipes)} places. Keep them all in float, with {{}}."
    )
    together = [suggest_recipe(evidence, advice, keep_float=kept)] if len(recipes) > 1 else []
    return [
        finding.trying([*finding.alternatives, *together], finding.otherwise)
        for finding in costliest(found, _MAX_FINDINGS)
    ]


def quantized_mask(evidence: Evidence) -> Iterator[Finding]:
    """Report quantized attention masks as one finding, since every block has the same fault."""
    table = evidence.quantization
    lost = table[table["masked"] & (table["sqnr_db"] < _SEVERE_DB)]
    if lost.empty:
        return
    row = lost.iloc[0]
    message = (
        f"{row.tensor} contains a mask, which stretches its range to {row.low:.3g}. The values "
        f"that are not masked have an SQNR of {row.sqnr_db:z.1f} dB."
    )
    if len(lost) > 1:
        message += f" The same happens to {count(len(lost) - 1, 'more tensor')}."
    if has_fixed_scales(evidence):
        fix = "There is no recipe for this: the backend has no dynamic scales."
        recipe = None
    else:
        fix, recipe = suggest_recipe(
            evidence, "Use {}, which leaves masks in float.", base="int8-dynamic"
        )
    cost = quality.ROUNDING_DB - max(row.sqnr_db, 0)
    severity = _severity(evidence, True)
    finding = Finding("quantized-mask", severity, message, fix, cost, row.layer, recipe)
    yield finding.naming(lost["layer"]).trying([], tune_advice(evidence))


def outlier_range(evidence: Evidence) -> list[Finding]:
    """Report each outlier channel once, at the first tensor that it harms."""
    explained = {row.tensor for each in _starvations(evidence) for row in each.sharing}
    drops = dict(zip(evidence.layers["layer"], quality.later_drops(evidence.layers).fillna(0)))
    table, channels = evidence.quantization, WideChannels(evidence)
    found = []
    for row, tensor in zip(table.itertuples(), evidence.measurement.quantization):
        peak = peak_of(tensor)
        has_outliers = peak >= _OUTLIER_RATIO * row.bulk and row.levels_used >= 3
        if not has_outliers or row.masked or row.tensor in explained:
            continue
        carriers = channels.follow([row.Index])
        readers = list(dict.fromkeys(table["readers"].iloc[carriers].sum()))
        drop, reader = max(((drops.get(each, 0), each) for each in readers), default=(0, ""))
        if not (row.bulk_sqnr_db < _SEVERE_DB or drop > _LARGE_DROP_DB):
            continue
        explained.update(row.shares_with, table["tensor"].iloc[carriers])

        after = f", and the SQNR falls by {drop:.1f} dB at {reader}" if drop > 1 else ""
        message = (
            f"A few channels or values of {row.tensor} reach {peak:.3g}, while the rest stay under "
            f"about {row.bulk:.3g}. They set the range of the whole tensor, so a typical "
            f"channel has an SQNR of {row.bulk_sqnr_db:.1f} dB{after}."
        )
        if not math.isnan(row.widest_channel):
            message += f" The widest is channel {row.widest_channel:.0f}."
        if len(carriers) > 1:
            message += f" They also set the range of {count(len(carriers) - 1, 'more tensor')}."
        (fix, recipe), *alternatives = _outlier_cures(evidence, carriers)
        severity = _severity(evidence, drop > _LARGE_DROP_DB)
        cost = max(drop, 0) + max(_SEVERE_DB - row.bulk_sqnr_db, 0)
        finding = Finding("outlier-range", severity, message, fix, cost, row.layer, recipe)
        found.append(finding.naming(readers).trying(alternatives, tune_advice(evidence)))
    return _with_joint_recipe(evidence, found)


def _outlier_cures(evidence: Evidence, carriers: list[int]) -> list[Cure]:
    """Return the possible fixes for an outlier channel, cheapest first."""
    layers = layers_around(evidence, carriers)
    advice = "Keep the layers that those values pass through in float, with {}."
    keeping = suggest_recipe(evidence, advice, keep_float=places_of(evidence, layers))
    if evidence.weakest.sqnr_db >= quality.GOOD_DB:
        return [keeping]  # dynamic scales always gain a little, which would prove nothing here
    if sum(_op(layer) == "linear" for layer in layers) > _FEW_LINEARS:
        return [*dynamic_scales(evidence), keeping]
    return [keeping, *dynamic_scales(evidence)]


def clipping(evidence: Evidence) -> Iterator[Finding]:
    """Report clipping that costs far more than rounding. Observers clip a little on purpose."""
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
        message += f" Clipping also harms {count(len(clipped) - 1, 'more tensor')}."
    fix = (
        "Build it with calibration= data that resembles the samples. If you did, the observer cut "
        "off rare values on purpose: let etprof.tune choose modules to keep in float."
    )
    severity = _severity(evidence, row.sqnr_db < _SEVERE_DB)
    yield Finding("clipping", severity, message, fix, row.loss, row.layer).naming(clipped["layer"])
