"""The finding for an inaccurate output that no other rule explains, and what to try next."""

import math
from collections.abc import Iterator

from etprof.analysis.accuracy import quality
from etprof.analysis.evidence import Evidence
from etprof.analysis.findings.finding import (
    Cure,
    Finding,
    dynamic_scales,
    places_of,
    suggest_recipe,
    tune_advice,
)
from etprof.records.program import PORTABLE
from etprof.records.recipe import EMBEDDING_BITS

_RANDOM = ("rand", "bernoulli", "multinomial", "normal", "uniform")


def low_accuracy(evidence: Evidence) -> Iterator[Finding]:
    weakest, layers = evidence.weakest, evidence.layers
    if not weakest.sqnr_db < quality.POOR_DB:
        return
    if weakest.sqnr_db == -math.inf:
        message = f"{weakest.subject} is all zero in the reference, but not in the program."
    else:
        error = 10 ** (-weakest.sqnr_db / 20)
        size = f"{error:.0%} of" if error < 2 else f"{error:,.0f} times"
        message = (
            f"{weakest.subject} has an SQNR of {weakest.sqnr_db:z.1f} dB: its error is {size} "
            "its own size."
        )
    output = next(each for each in evidence.measurement.outputs if each.name == weakest.output)
    if "float" not in output.dtype:
        message += (
            f" Its values are {output.dtype}. If they are indices, a single swapped pair is "
            "enough for a low SQNR."
        )
    message += quality.blame(layers)

    severity = "error" if weakest.sqnr_db < quality.RUINED_DB else "warning"
    culprit = quality.steepest(layers) or quality.noisiest(layers)
    cost = min(quality.POOR_DB - weakest.sqnr_db, 200)
    layer = culprit.layer if culprit else ""
    (fix, recipe), *alternatives = _next_steps(evidence)
    finding = Finding("low-accuracy", severity, message, fix, cost, layer, recipe)
    otherwise = tune_advice(evidence) if evidence.recipe.format.has_quantizer else ""
    yield finding.naming(quality.culprits(layers)).trying(alternatives, otherwise)


def _next_steps(evidence: Evidence) -> list[Cure]:
    """Return what to build next to find the cause or work around it, cheapest first."""
    number_format = evidence.recipe.format
    if draws := [call.id for call in evidence.calls.values() if call.op.startswith(_RANDOM)]:
        fix = (
            f"{draws[0]} draws different random numbers in PyTorch and in ExecuTorch. Pass them "
            "in as an input."
        )
        return [Cure(fix)]
    if _is_from_4_bit_embedding(evidence):
        return _wider_embedding(evidence)
    if evidence.recipe.base is None or number_format.is_float32:
        return [_without_quantization(evidence)]
    if number_format.is_float:
        return [*_keeping_culprits(evidence), suggest_recipe(evidence, "Use {}.", base="fp32")]
    if number_format.has_narrow_weights:
        eight_bits = suggest_recipe(evidence, "Use 8-bit weights: {}.", base="int8-dynamic")
        return [eight_bits, *_keeping_culprits(evidence)]

    cures = []
    if number_format.scale_per == "tensor":
        cures.append(
            suggest_recipe(evidence, "Give each channel's weights a scale: {}.", base="int8")
        )
    cures += dynamic_scales(evidence)
    # Keeping a layer or two in float seldom helps, so it is offered only if a simulation confirms
    # it.
    return [*(cures or [Cure("")]), *_keeping_culprits(evidence)]


def _is_from_4_bit_embedding(evidence: Evidence) -> bool:
    if evidence.recipe.options.get(EMBEDDING_BITS) != 4:
        return False
    source = quality.noisiest(evidence.layers)
    # Without per-layer errors, or with nothing else quantized, the embedding is the likely cause.
    return source is None or source.op == "embedding" or evidence.recipe.format.is_float


def _wider_embedding(evidence: Evidence) -> list[Cure]:
    options = {EMBEDDING_BITS: 8}
    cures = [suggest_recipe(evidence, "Use an 8-bit embedding: {}.", options=options)]
    if not (evidence.recipe.format.is_float or evidence.recipe.format.is_dynamic_int8):
        advice = "Use an 8-bit embedding, and dynamic int8 for the rest: {}."
        cures.append(suggest_recipe(evidence, advice, base="int8-dynamic", options=options))
    return cures


def _keeping_culprits(evidence: Evidence) -> list[Cure]:
    named = quality.noisiest(evidence.layers), quality.steepest(evidence.layers)
    kept = places_of(evidence, [row.layer for row in named if row])
    return (
        [suggest_recipe(evidence, "Keep those layers in float32: {}.", keep_float=kept)]
        if kept
        else []
    )


def _without_quantization(evidence: Evidence) -> Cure:
    if evidence.recipe.base is None:
        return Cure(
            "Check that the program was made from exactly this model, with the same weights. If it "
            "was, pass etrecord=, its ETRecord, to find the layer."
        )
    step = "Check that the reference is exactly this model, with the same weights."
    if any(backend != PORTABLE for backend in evidence.kernels["backend"]):
        step = (
            f"Try etprof.profile(model, args, backend={PORTABLE!r}). If its output is right, "
            "lowering to the delegate is at fault: report it to ExecuTorch."
        )
    return Cure(
        f"{step} If the model was quantized beforehand, try its float original with "
        "recipe='int8-dynamic'."
    )
