"""What is wrong with a model, and what to change. A rule is one function from tables to findings."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import pandas as pd

from etprof.analysis.findings import accuracy, npu, ranges, speed
from etprof.analysis.findings.finding import SEVERITIES, Rule
from etprof.analysis.layers import frame

if TYPE_CHECKING:
    from etprof.analysis.tables import Tables

RULES: list[Rule] = [
    accuracy.backend_mismatch,
    accuracy.non_finite,
    accuracy.weak_reference,
    ranges.shared_observer,
    ranges.outlier_range,
    ranges.clipping,
    ranges.left_in_float,
    npu.sram_over_budget,
    npu.cpu_io_quantization,
    speed.fallback,
    speed.conversion_overhead,
    speed.slower_than_pytorch,
    speed.noisy_timing,
]
_BLANK = {
    "code": "",
    "severity": "",
    "layer": "",
    "module": "",
    "message": "",
    "fix": "",
    "cost": 0.0,
}


def table(tables: "Tables") -> pd.DataFrame:
    """The gravest first, and among equals the costliest."""
    found = [finding for rule in RULES for finding in rule(tables)]
    found.sort(key=lambda finding: (SEVERITIES.index(finding.severity), -finding.cost))
    return frame([asdict(finding) for finding in found], _BLANK)
