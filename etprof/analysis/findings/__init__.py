"""What is wrong with a model, and what to change. A rule is a function of the evidence."""

from dataclasses import asdict

import pandas as pd

from etprof.analysis.evidence import Evidence
from etprof.analysis.findings import accuracy, fallback, npu, outputs, ranges, speed
from etprof.analysis.findings.finding import SEVERITIES, Rule
from etprof.analysis.layers import frame

# Rules whose errors explain a poor output.
CAUSES: list[Rule] = [
    accuracy.backend_mismatch,
    accuracy.non_finite,
    ranges.quantized_mask,
    ranges.shared_observer,
    ranges.outlier_range,
    ranges.clipping,
]
RULES: list[Rule] = [
    accuracy.weak_reference,
    ranges.left_in_float,
    npu.sram_over_budget,
    npu.cpu_io_quantization,
    fallback.fallback,
    speed.conversion_overhead,
    speed.slower_than_pytorch,
    speed.heating,
    speed.noisy_timing,
]
_BLANK = {
    **dict.fromkeys(["code", "severity", "layer", "module", "message", "fix"], ""),
    "cost": 0.0,
}


def finding_table(evidence: Evidence) -> pd.DataFrame:
    """The gravest first, and among equals the costliest."""
    found = [finding for rule in CAUSES for finding in rule(evidence)]
    if not any(finding.severity == "error" for finding in found):
        found += outputs.low_accuracy(evidence)
    found += [finding for rule in RULES for finding in rule(evidence)]
    found.sort(key=lambda finding: (SEVERITIES.index(finding.severity), -finding.cost))
    modules = dict(zip(evidence.layers["layer"], evidence.layers["module"]))
    rows = [asdict(finding) | {"module": modules.get(finding.layer, "")} for finding in found]
    return frame(rows, _BLANK)
