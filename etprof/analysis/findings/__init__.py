"""Finds what is wrong with a model and what to change. Each rule is a function of the evidence."""

import math
from dataclasses import replace

import pandas as pd

from etprof.analysis.accuracy import quality
from etprof.analysis.evidence import Evidence
from etprof.analysis.findings import arena, fallback, npu, speed, weights
from etprof.analysis.findings.accuracy import given_program, poor_output, ranges, wrong_values
from etprof.analysis.findings.accuracy.tried_recipes import Trials
from etprof.analysis.findings.accuracy.uneven_channels import uneven_channels
from etprof.analysis.findings.finding import SEVERITIES, Finding, Rule
from etprof.analysis.layers import frame

# Rules that can explain why an output is inaccurate.
CAUSES: list[Rule] = [
    given_program.never_calibrated,
    given_program.lost_state,
    wrong_values.backend_mismatch,
    wrong_values.non_finite,
    ranges.quantized_mask,
    ranges.shared_observer,
    ranges.outlier_range,
    ranges.clipping,
]
RULES: list[Rule] = [
    wrong_values.weak_reference,
    weights.left_in_float,
    weights.float_weights,
    npu.sram_over_budget,
    npu.arena_over_budget,
    npu.cpu_io_quantization,
    arena.large_arena,
    fallback.fallback,
    speed.constant_work,
    speed.conversion_overhead,
    speed.slower_than_pytorch,
    speed.heating,
    speed.noisy_timing,
]
_BLANK = {
    **dict.fromkeys(["code", "severity", "layer", "module", "message", "fix"], ""),
    "cost": 0.0,
    "recipe": None,
    "layers": (),
    "expected_sqnr_db": math.nan,
}
# Why a finding comes without a recipe, for the rules that do not say so themselves.
_NO_RECIPE = {
    "clipping": "the ranges come from the calibration data",
    "conversion-overhead": "etprof knows no setting that removes these conversions",
    "heating": "the cause is in the device",
    "large-arena": "the tensors' sizes come from the model and its dynamic shapes",
    "lost-state": "the program was lowered elsewhere",
    "low-accuracy": "no single change is known to fix it",
    "never-calibrated": "the scales are part of the model that was given",
    "noisy-timing": "the cause is in the measurement",
    "non-finite": "etprof cannot tell which value is at fault",
    "sram-over-budget": "the tensors' sizes come from the model",
    "weak-reference": "the cause is in the model or its inputs",
}


def accuracy_findings(evidence: Evidence, trials: Trials) -> list[Finding]:
    """Return the causes of an inaccurate output, each with the recipe that simulated best.

    The general rules run only if the specific ones do not explain the error.
    """
    found = [trials.settle(finding) for rule in CAUSES for finding in rule(evidence)]
    errors = [finding for finding in found if finding.severity == "error"]
    if all(each.is_refuted or each.expected_sqnr_db < quality.POOR_DB for each in errors):
        found += map(trials.settle, uneven_channels(evidence))
    if all(finding.is_refuted for finding in found if finding.severity == "error"):
        found += map(trials.settle, poor_output.low_accuracy(evidence))
    return found


def finding_table(evidence: Evidence) -> pd.DataFrame:
    """Build the findings table, sorted by severity and then by cost."""
    found = accuracy_findings(evidence, Trials(evidence, evidence.measurement.simulated_recipes))
    found += [finding for rule in RULES for finding in rule(evidence)]
    found.sort(key=lambda finding: (SEVERITIES.index(finding.severity), -finding.cost))
    modules = dict(zip(evidence.layers["layer"], evidence.layers["module"]))
    rows = [
        _say_why_no_recipe(finding).as_row() | {"module": modules.get(finding.layer, "")}
        for finding in found
    ]
    return frame(rows, _BLANK)


def _say_why_no_recipe(finding: Finding) -> Finding:
    if finding.recipe or finding.code not in _NO_RECIPE or "no recipe" in finding.fix:
        return finding
    reason = _NO_RECIPE[finding.code]
    return replace(finding, fix=f"{finding.fix} There is no recipe for this: {reason}.".lstrip())
