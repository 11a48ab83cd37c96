"""The finding for a poor output that no other rule explains, and the next step from there."""

import math
from collections.abc import Iterator

from etprof.analysis import quality
from etprof.analysis.evidence import Evidence
from etprof.analysis.findings.finding import Finding, recipe_code, tune_code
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
    yield Finding("low-accuracy", severity, message, _next_step(evidence), cost, layer)


def _next_step(evidence: Evidence) -> str:
    """What to build next, to find the cause or to go round it."""
    recipe = evidence.measurement.recipe
    if draws := [call.id for call in evidence.calls.values() if call.op.startswith(_RANDOM)]:
        return f"{draws[0]} draws other random numbers on each side. Pass them in as an input."
    if recipe.base == "8da4w":
        return f"Try 8-bit weights: recipe={recipe_code(evidence, base='int8-dynamic')}."
    if recipe.base == "fp16":
        named = quality.noisiest(evidence.layers), quality.steepest(evidence.layers)
        if modules := [row.module for row in named if row]:
            return f"Keep those layers in float32: recipe={recipe_code(evidence, *modules)}."
        return "Use recipe='fp32'."
    if recipe.base is None:
        return (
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
    return (
        f"{step} If the model was quantized beforehand, try its float original with "
        "recipe='int8-dynamic'."
    )


def _after_quantizing(evidence: Evidence) -> str:
    search = f"{tune_code(evidence)} finds the modules to keep in float."
    macs = evidence.layers.groupby("op")["macs"].sum()
    mostly_linear = macs.get("linear", 0) > macs.sum() / 2
    is_static = evidence.recipe.base != "int8-dynamic"
    if is_static and mostly_linear and not evidence.summary["estimated"]:
        recipe = recipe_code(evidence, base="int8-dynamic")
        return f"Try scales that follow each input: recipe={recipe}. Or {search}"
    return search
