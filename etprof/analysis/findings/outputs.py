"""The finding for a poor output that no other rule explains, and the next step from there."""

import math
from collections.abc import Iterator

from etprof.analysis import quality
from etprof.analysis.evidence import Evidence
from etprof.analysis.findings.finding import (
    Cure,
    Finding,
    cured,
    has_fixed_scales,
    places_of,
    tune_code,
)
from etprof.records.program import PORTABLE

_RANDOM = ("rand", "bernoulli", "multinomial", "normal", "uniform")


def low_accuracy(evidence: Evidence) -> Iterator[Finding]:
    weakest, layers = evidence.weakest, evidence.layers
    if not weakest.sqnr_db < quality.POOR_DB:
        return
    if weakest.sqnr_db == -math.inf:
        message = f"{weakest.subject} is all zero in the reference, and not as run."
    else:
        error = 10 ** (-weakest.sqnr_db / 20)
        size = f"{error:.0%} of" if error < 2 else f"{error:,.0f} times"
        message = (
            f"{weakest.subject} reads {weakest.sqnr_db:z.1f} dB: its error is {size} its own size."
        )
    output = next(each for each in evidence.measurement.outputs if each.name == weakest.output)
    if "float" not in output.dtype:
        message += f" It holds {output.dtype} values. If those are indices, one swap costs much."
    message += quality.blame(layers)

    severity = "error" if weakest.sqnr_db < quality.RUINED_DB else "warning"
    culprit = quality.steepest(layers) or quality.noisiest(layers)
    cost = min(quality.POOR_DB - weakest.sqnr_db, 200)
    layer = culprit.layer if culprit else ""
    fix, recipe = _next_step(evidence)
    finding = Finding("low-accuracy", severity, message, fix, cost, layer, recipe)
    yield finding.naming(quality.culprits(layers))


def _next_step(evidence: Evidence) -> Cure:
    """What to build next, to find the cause or to go round it."""
    recipe = evidence.measurement.recipe
    if draws := [call.id for call in evidence.calls.values() if call.op.startswith(_RANDOM)]:
        return Cure(
            f"{draws[0]} draws other random numbers on each side. Pass them in as an input."
        )
    if recipe.base == "8da4w":
        return cured(evidence, "Try 8-bit weights: {}.", base="int8-dynamic")
    if recipe.base == "fp16":
        named = quality.noisiest(evidence.layers), quality.steepest(evidence.layers)
        if kept := places_of(evidence, [row.layer for row in named if row]):
            return cured(evidence, "Keep those layers in float32: {}.", keep_float=kept)
        return cured(evidence, "Use {}.", base="fp32")
    if recipe.base is None:
        return Cure(
            "Check that the program was made from this very model, with the same weights. If it "
            "was, pass etrecord=, its ETRecord, to find the layer."
        )
    if recipe.base != "fp32":
        return _after_quantizing(evidence)

    step = "Check that the reference is this very model, with the same weights."
    if any(backend != PORTABLE for backend in evidence.kernels["backend"]):
        step = (
            f"Try etprof.profile(model, args, backend={PORTABLE!r}). If that is right, lowering to "
            "the delegate is at fault: report it to ExecuTorch."
        )
    return Cure(
        f"{step} If the model was quantized beforehand, try its float original with "
        "recipe='int8-dynamic'."
    )


def _after_quantizing(evidence: Evidence) -> Cure:
    search = f"{tune_code(evidence)} finds the modules to keep in float."
    macs = evidence.layers.groupby("op")["macs"].sum()
    mostly_linear = macs.get("linear", 0) > macs.sum() / 2
    is_static = evidence.recipe.base != "int8-dynamic"
    if is_static and mostly_linear and not has_fixed_scales(evidence):
        cure = cured(evidence, "Try scales that follow each input: {}.", base="int8-dynamic")
        return cure._replace(fix=f"{cure.fix} Or {search}")
    return Cure(search)
