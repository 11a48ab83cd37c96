"""Findings about wrong or meaningless numbers."""

import math
from collections.abc import Container, Iterator
from typing import Any

from etprof import delegates
from etprof.analysis.accuracy.metrics import NEAR_ZERO
from etprof.analysis.evidence import Evidence
from etprof.analysis.findings.finding import Cure, Finding, places_of, suggest_recipe
from etprof.records.measurement import LayerError
from etprof.records.program import PORTABLE

# A layer that matches its own definition worse than this has more than a rounding error.
_FLOAT32_DB, _HALF_DB, _INTEGER_DB, _UNKNOWN_SCALES_DB = 40, 15, 30, 10
_MAX_QUANTIZATION_STEPS = 2
_OVERFLOW_STEPS = (1, 2, 4, 8)  # how many layers past an overflow each candidate keeps in float32
_HALVES = {"float16", "bfloat16"}
# Operators that may legitimately give a different result each time, or break ties differently.
_UNSPECIFIED = {"topk", "sort", "argsort", "empty", "rand", "randn", "randint"}


def backend_mismatch(evidence: Evidence) -> Iterator[Finding]:
    errors = {evidence.layer_of(error.call): error for error in evidence.measurement.errors}
    layers = evidence.layers
    suspects = layers[layers["backend_sqnr_db"] < _FLOAT32_DB].itertuples()
    wrong = [row for row in suspects if _is_miscomputed(evidence, row, errors[row.layer])]
    for row in wrong:
        culprit = "The runtime" if row.backend in ("", "mixed") else row.backend
        message = (
            f"{culprit} computes {row.layer} wrongly: on the same inputs, its SQNR against the "
            f"layer's own definition is {row.backend_sqnr_db:.1f} dB. That is more error than "
            "rounding or quantization explains."
        )
        fix, recipe = _workaround(evidence, row, wrong)
        cost = min(100 - row.backend_sqnr_db, 200)
        yield Finding("backend-mismatch", "error", message, fix, cost, row.layer, recipe)


def _workaround(evidence: Evidence, row: Any, wrong: list[Any]) -> Cure:
    """Return one recipe that moves all the `wrong` layers, since any one would spoil the output."""
    report = f"To report the bug to ExecuTorch, profile.reproducer({row.layer!r}, folder) shows it."
    backends = set(evidence.kernels.loc[evidence.kernels["layer"] == row.layer, "backend"])
    if any(delegates.reader_for(backend).leaves_layers_out for backend in backends - {PORTABLE}):
        layers = [each.layer for each in wrong if each.backend != PORTABLE]
        cure = suggest_recipe(
            evidence, "Leave it to the portable kernels, with {}.", keep_portable=layers
        )
        return cure._replace(fix=f"{cure.fix} {report}")
    fix = f"Write this {row.op} another way, and report the bug to ExecuTorch."
    if row.backend == PORTABLE:
        return Cure(f"{fix} There is no recipe for this: the runtime has no other kernel for it.")
    return Cure(
        f"{fix} There is no recipe for this, since this delegate cannot be told to leave one "
        f"layer out. backend={PORTABLE!r} avoids it entirely, at a cost in speed."
    )


def _is_miscomputed(evidence: Evidence, row: Any, error: LayerError) -> bool:
    dtypes = {row.precision, evidence.calls[error.call].dtype}
    half = evidence.recipe.format.is_float16 or dtypes & _HALVES
    if row.op.removesuffix("_like") in _UNSPECIFIED or (half and error.non_finite):
        return False
    if not math.isnan(error.backend_steps):
        return error.backend_steps > _MAX_QUANTIZATION_STEPS and row.backend_sqnr_db < _INTEGER_DB
    # A backend may round in its own way, so it is wrong only if it is also far from float.
    agreement = max(row.backend_sqnr_db, row.local_sqnr_db)
    if row.precision == "quantized":
        return agreement < (_INTEGER_DB if error.has_runtime_scales else _UNKNOWN_SCALES_DB)
    return agreement < (_HALF_DB if half else _FLOAT32_DB)


def non_finite(evidence: Evidence) -> Iterator[Finding]:
    yield from _shared_nan(evidence)
    measurement = evidence.measurement
    counts = {
        evidence.layer_of(error.call): error.non_finite
        for error in measurement.errors
        if error.non_finite
    }
    first = next((row for row in evidence.layers.itertuples() if row.layer in counts), None)
    outputs = [output for output in measurement.outputs if output.metrics.get("non_finite")]
    fix = "Look there for a division by zero, an overflow, or the root or log of a rounded value."
    cures = [Cure(fix)]
    if first:
        layer, count = first.layer, counts[first.layer]
        where = f"{layer} is the first layer with"
        if evidence.recipe.format.is_float16:
            cures = _keeping_overflow(evidence, [layer, *first.fused], counts)
    elif outputs:
        layer, count = "", int(outputs[0].metrics["non_finite"])
        where = f"The output {outputs[0].name!r} has"
    else:
        return
    message = f"{where} NaN or infinity where the float model differs: {count:,} values."
    severity = "error" if outputs else "warning"
    (fix, recipe), *alternatives = cures
    yield Finding("non-finite", severity, message, fix, 300, layer, recipe).trying(alternatives)


def _keeping_overflow(
    evidence: Evidence, overflowing: list[str], non_finite_layers: Container[str]
) -> list[Cure]:
    """Recipes that keep the large values in float32 for longer and longer, the cheapest first.

    The values may pass several layers before one scales them back, as in an RMS norm. Which one
    does is not known, since NaN spreads past it.
    """
    advice = "float16 overflows above 65504. Rescale this layer, or use {}."
    kept, cures = list(overflowing), []
    for step in range(1, max(_OVERFLOW_STEPS) + 1):
        large = {call for call in kept if evidence.layer_of(call) in non_finite_layers}
        readers = [call.id for call in evidence.calls.values() if large.intersection(call.inputs)]
        kept = list(dict.fromkeys(kept + readers))
        if step in _OVERFLOW_STEPS:
            cures.append(suggest_recipe(evidence, advice, keep_float=places_of(evidence, kept)))
    return [cure for number, cure in enumerate(cures) if cure not in cures[:number]]


def _shared_nan(evidence: Evidence) -> Iterator[Finding]:
    for output in evidence.measurement.outputs:
        if count := int(output.metrics.get("shared_nan", 0)):
            message = (
                f"The output {output.name!r} contains NaN in both the float model and the program: "
                f"{count:,} values. So nothing shows that the program is right."
            )
            fix = (
                "Look for NaN in the weights and the inputs, then for a division by zero or the "
                "root or log of a negative value. There is no recipe for this: the float model is "
                "at fault too."
            )
            yield Finding("non-finite", "error", message, fix, 400)


def weak_reference(evidence: Evidence) -> Iterator[Finding]:
    outputs = evidence.measurement.outputs
    if outputs and evidence.summary.get("inputs_made_up"):
        message = "The inputs were made up, so the SQNR says little about real data."
        fix = "Pass real data as args=, and more of it as samples=."
        yield Finding("weak-reference", "warning", message, fix)
    elif outputs and evidence.summary.get("inputs_blank") and not evidence.recipe.format.is_float32:
        message = (
            "An input has the same value everywhere, as from torch.zeros. So the SQNR says nothing "
            "about real data, and any scale that was calibrated on it is wrong."
        )
        yield Finding("weak-reference", "warning", message, "Pass real data as calibration=.")
    for output in outputs:
        size = output.metrics.get("reference_rms", math.nan)
        if size < NEAR_ZERO and "float" in output.dtype:
            message = (
                f"The float model's {output.name!r} is almost zero (RMS {size:.1g}), so its SQNR "
                "means little."
            )
            fix = "Load trained weights, and pass real inputs."
            yield Finding("weak-reference", "warning", message, fix)
