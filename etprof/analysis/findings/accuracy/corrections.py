"""The corrections that an accuracy finding tries before its own recipes.

A correction costs neither time nor size. It is offered only if a simulation shows that it helps.
"""

from etprof.analysis.evidence import Evidence
from etprof.analysis.findings.finding import Cure, suggest_recipe
from etprof.records.measurement import SAMPLES

# The findings whose cause a correction may remove.
_CODES = ("outlier-range", "shared-observer", "uneven-channels", "low-accuracy")


def corrections_for(evidence: Evidence, code: str) -> list[Cure]:
    recipe = evidence.recipe
    if code not in _CODES or not recipe.format.is_quantized:
        return []
    # GPTQ fits the data that it has seen, so only other samples can show what it gains.
    is_held_out = evidence.measurement.error_source == SAMPLES
    if recipe.format.has_narrow_weights and is_held_out and "gptq" not in recipe.corrections:
        advice = "Round the weights against the calibration data, in the same format: {}."
        return [suggest_recipe(evidence, advice, corrections=["gptq"])]
    if "equalize" not in recipe.corrections:
        advice = "Even out the channels between the layers, in the same format: {}."
        return [suggest_recipe(evidence, advice, corrections=["equalize"])]
    return []
