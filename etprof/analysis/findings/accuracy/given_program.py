"""Findings about a step that the user skipped when quantizing or lowering the model themselves."""

from collections.abc import Iterator

from etprof.analysis import words
from etprof.analysis.accuracy import quality
from etprof.analysis.evidence import Evidence
from etprof.analysis.findings.finding import Finding
from etprof.analysis.recipes import CALIBRATE

_COST = 400  # sorts these findings before any that they cause


def never_calibrated(evidence: Evidence) -> Iterator[Finding]:
    if evidence.measurement.links.has_default_scales:
        message = (
            "The model was never calibrated: its tensors are quantized with a scale of 1 and a "
            "zero point of 0, which is what an observer gives when it has seen no data. So values "
            "are rounded to whole numbers."
        )
        fix = f"To get a calibrated model, {CALIBRATE}."
        yield Finding("never-calibrated", "error", message, fix, _COST)


def lost_state(evidence: Evidence) -> Iterator[Finding]:
    names = evidence.measurement.lost_state
    if not names:
        return
    message = (
        f"The .pte has lost the initial value of {words.listed([repr(name) for name in names])}, "
        "which is not zero in the model. By default ExecuTorch stores only the shape of a buffer "
        "that the model writes to, whatever the backend."
    )
    # The pass searches the names of the graph's inputs for these patterns.
    patterns = [name.replace(".", "_").lower() for name in names]
    fix = (
        "Lower the model again, and end with to_executorch(ExecutorchBackendConfig(passes="
        f"[InitializedMutableBufferPass({patterns})])). The pass is in "
        "executorch.exir.passes.init_mutable_pass. etprof's own builds keep the value."
    )
    is_harmed = not evidence.weakest.sqnr_db >= quality.POOR_DB
    yield Finding("lost-state", "error" if is_harmed else "warning", message, fix, _COST)
