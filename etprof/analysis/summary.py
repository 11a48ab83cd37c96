"""The headline figures, and the reasons for those that are missing."""

import math
from typing import Any

import numpy as np
import pandas as pd

from etprof.analysis import memory, operators
from etprof.analysis.layers import NAN, median, scales
from etprof.delegates.ethos_u import board as ethos_u_board
from etprof.records.measurement import DEVICE, ESTIMATE, HOST, Measurement
from etprof.records.program import PORTABLE


def ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole > 0 else NAN


def figures(
    measurement: Measurement, layers: pd.DataFrame, kernels: pd.DataFrame
) -> dict[str, Any]:
    trace, program, method = measurement.trace, measurement.program, measurement.method
    origin = trace.origin if trace else None
    traced_ms, et_cycles = (
        float(layers[column].sum(min_count=1)) for column in ("et_ms", "et_cycles")
    )
    untraced = measurement.timings.get("et", ()) if origin in (HOST, None) else ()
    et_ms, torch_ms = (
        median(untraced) if untraced else traced_ms,
        median(measurement.timings.get("torch", ())),
    )

    time = kernels["et_ms"].fillna(kernels["et_cycles"])
    if (
        not time.sum()
    ):  # XNNPACK counts whole microseconds, and a tiny model's kernels can all read 0
        time = time + 1
    unmatched = kernels["layer"].isin(layers.loc[layers["kind"] == "unmatched", "layer"])
    all_timed = not time.isna().any()
    matrix = layers[layers["precision"] != ""]
    return {
        "et_ms": et_ms,
        "torch_ms": torch_ms,
        # Only two untraced timings on one machine make a speed-up.
        "speedup": ratio(torch_ms, et_ms) if untraced else NAN,
        "traced_ms": traced_ms,
        "et_cycles": et_cycles,
        "load_ms": trace.load * scales(trace)[0] if trace else NAN,
        "sqnr_db": _worst([output.metrics["sqnr_db"] for output in measurement.outputs]),
        "pte_bytes": program.bytes if program else NAN,
        "weight_bytes": program.weight_bytes if program else NAN,
        "arena_bytes": method.arena_bytes if method else NAN,
        "peak_bytes": memory.peak_bytes(measurement),
        "scratch_bytes": max((each.scratch_bytes for each in method.instructions), default=0)
        if method
        else NAN,
        "delegated_pct": 100 * ratio(time[kernels["backend"] != PORTABLE].sum(), time.sum())
        if all_timed
        else NAN,
        "attributed_pct": 100 * ratio(time[~unmatched].sum(), time.sum()),
        "quantized_macs_pct": 100
        * ratio(matrix.loc[matrix["precision"] == "quantized", "macs"].sum(), matrix["macs"].sum()),
        "estimated": origin == ESTIMATE,
        "threads": measurement.environment.get("threads") if untraced or origin == HOST else None,
        "runs": len(trace.totals) if trace and origin != ESTIMATE else len(untraced),
    } | (measurement.facts | ethos_u_board.figures(measurement))


def _worst(values: list[float]) -> float:
    return float(np.nanmin(values)) if not all(map(math.isnan, values)) else NAN


def timing_source(measurement: Measurement) -> str:
    trace, environment = measurement.trace, measurement.environment
    eager = " PyTorch's times were measured on the host." if measurement.eager else ""
    if trace and trace.origin == ESTIMATE:
        unknown = sum(math.isnan(event.durations[0]) for event in trace.events)
        scope = f" They are the NPU's alone: the time of {unknown} CPU operator{'s' * (unknown > 1)} is unknown."
        return f"Runtime times are estimates by {trace.name}, not measurements.{scope * bool(unknown)}{eager}"
    if trace and trace.origin == DEVICE:
        return f"Runtime times come from the dump {trace.name}, with tracing on.{eager}"
    if trace or measurement.timings:
        threads = environment.get("threads")
        machine = f"{environment.get('cpu')}, {threads} thread{'s' * (threads != 1)}"
        return f"Times were measured on this machine, the host ({machine}), not on a device."
    return "The program was not run, so there are no times."


def gaps(measurement: Measurement, layers: pd.DataFrame) -> list[str]:
    """Why columns are empty, and what would fill them."""
    trace, notes = measurement.trace, ethos_u_board.notes(measurement)
    if not measurement.links.instructions and not layers["kind"].eq("layer").any():
        notes.append(
            "Kernels have no layer names. Pass etrecord=, the program's ETRecord, to add them."
        )
    elif not measurement.links.instructions and trace and trace.origin != ESTIMATE:
        notes.append(
            "Kernels are not tied to layers. Pass etrecord=, the program's ETRecord, to tie them."
        )
    if trace and not measurement.program:
        notes.append(
            "Pass pte=, the program, to add its size and memory plan, and to tie XNNPACK kernels to layers."
        )
    if not measurement.eager and "torch" not in measurement.timings and not measurement.outputs:
        notes.append(
            "Pass reference=, the float model, and args= to add PyTorch's times and the errors."
        )
    if trace and trace.unit == "cycles" and not trace.clock_hz:
        notes.append("Times are in cycles. Pass clock_hz= to add milliseconds.")
    if trace and trace.origin == DEVICE and trace.unit == "ms":
        notes.append(
            "A dump does not state its unit. If the runner counts cycles, pass time_unit='cycles'."
        )
    if trace and trace.origin != HOST and "torch" in measurement.timings:
        notes.append(
            "There is no speed-up: PyTorch was timed on the host, and the runtime's times are not from that run."
        )
    if loose := [op.module for op in measurement.eager if not op.call and _fuses_a_module(op.name)]:
        notes.append(
            f"PyTorch runs {loose[0] or 'the model'}{' and others' * (len(loose) > 1)} as one fused operator. Its time "
            "is in by_module, and torch_ms is NaN for its parts."
        )
    if measurement.errors and (
        blind := int((layers["kind"].eq("layer") & layers["sqnr_db"].isna()).sum())
    ):
        notes.append(
            f"{blind} of the layers have no error: no tensor of the runtime's is certain to be theirs."
        )
    lost = layers[layers["kind"] == "unmatched"]
    if measurement.links.instructions and trace and len(lost):
        notes.append(
            f"{len(lost)} of the runtime's kernels could not be tied to a layer with certainty."
        )
    return notes


def _fuses_a_module(name: str) -> bool:
    return operators.category(operators.short_name(name)) == "attention"
