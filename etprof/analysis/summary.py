"""The headline figures, and the reasons for those that are missing."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from etprof.analysis import clocks, intervals, memory, operators
from etprof.analysis.accuracy import quality
from etprof.analysis.attribution import partitions
from etprof.analysis.layers import NAN, median, scales, total
from etprof.analysis.words import count
from etprof.delegates import board
from etprof.records.measurement import DEVICE, ESTIMATE, HOST, REMOTE, Machine, Measurement, Trace
from etprof.records.program import PORTABLE


def ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole > 0 else NAN


def figures(
    measurement: Measurement, layers: pd.DataFrame, kernels: pd.DataFrame, interruptions: float
) -> dict[str, Any]:
    """Return the summary. `interruptions` count towards the run's time, but are in no layer."""
    trace, origin = measurement.trace, clocks.origin(measurement)
    untraced = measurement.timings["et"] if clocks.untraced(measurement) else ()
    traced_ms, cycles = total(layers["et_ms"]), total(layers["et_cycles"])
    if interruptions and trace and trace.unit == "cycles":
        cycles += interruptions
    torch_ms = median(measurement.timings.get("torch", ()))
    return {
        "et_ms": median(untraced) if untraced else traced_ms + interruptions * scales(trace).ms,
        "et_margin_ms": _margin_of_runs(measurement),
        "torch_ms": torch_ms,
        "torch_margin_ms": intervals.margin(measurement.timings.get("torch", ())),
        # A speed-up needs two untraced timings from the same machine.
        "speedup": ratio(torch_ms, median(untraced)) if origin == HOST else NAN,
        "traced_ms": traced_ms,
        "et_cycles": cycles,
        "load_ms": trace.load * scales(trace).ms if trace else NAN,
        "sqnr_db": total((output.metrics["sqnr_db"] for output in measurement.outputs), min),
        **_worst_part(measurement),
        **_sizes(measurement),
        "peak_rss_bytes": NAN,  # overridden by `facts`, if it was measured
        **_shares(layers, kernels),
        **partitions.figures(measurement.method),
        "estimated": origin == ESTIMATE,
        "emulated": clocks.emulated(measurement),
        "device": measurement.device.address if measurement.device else None,
        "threads": measurement.environment.get("threads") if origin in (HOST, REMOTE) else None,
        "runs": len(trace.totals) if trace and origin != ESTIMATE else len(untraced),
        **measurement.facts,
        **board.figures(measurement),
    }


def _margin_of_runs(measurement: Measurement) -> float:
    if clocks.origin(measurement) == ESTIMATE:
        return NAN
    to_ms = 1 if clocks.untraced(measurement) else scales(measurement.trace).ms
    return intervals.margin(clocks.whole_runs(measurement)) * to_ms


def _worst_part(measurement: Measurement) -> dict[str, float]:
    """Return the lowest SQNR of any part of a concatenated output, if the model has one."""
    parts = [each.sqnr_db for each in quality.readings(measurement.outputs) if each.part]
    return {"part_sqnr_db": min(parts)} if parts else {}


def _sizes(measurement: Measurement) -> dict[str, float]:
    program, method = measurement.program, measurement.method
    if not (program and method):
        names = ["pte_bytes", "weight_bytes", "arena_bytes", "peak_bytes", "scratch_bytes"]
        return dict.fromkeys(names, NAN)
    sizes: dict[str, float] = {
        "pte_bytes": program.bytes,
        "weight_bytes": program.weight_bytes,
        "arena_bytes": method.arena_bytes,
        "peak_bytes": max(memory.live_bytes(measurement)),
        "scratch_bytes": method.scratch_bytes,
    }
    if method.scratch_bytes:
        sizes["ram_bytes"] = method.ram_bytes
    return sizes


def _shares(layers: pd.DataFrame, kernels: pd.DataFrame) -> dict[str, float]:
    time = kernels["et_ms"].fillna(kernels["et_cycles"])
    if not time.sum():  # a delegate may round to microseconds, so all its times can be 0
        time = time + 1
    delegated = time[kernels["backend"] != PORTABLE]
    nameless = layers.loc[layers["kind"].isin(["unmatched", "partition"]), "layer"]
    unmatched = kernels["layer"].isin(nameless)
    macs, precision = layers["macs"], layers["precision"]
    quantized = ratio(macs[precision == "quantized"].sum(), macs[precision != ""].sum())
    shares = {
        "delegated_pct": 100 * ratio(delegated.sum(), time.sum(skipna=False)),
        "attributed_pct": 100 * ratio(time[~unmatched].sum(), time.sum()),
        "quantized_macs_pct": 100 * quantized,
    }
    if "estimated" in kernels:
        shares["estimated_pct"] = 100 * ratio(time[kernels["estimated"]].sum(), time.sum())
    return shares


def timing_source(measurement: Measurement) -> str:
    trace, environment = measurement.trace, measurement.environment
    eager = " PyTorch's times were measured on the host." if measurement.eager else ""
    if trace and trace.origin == ESTIMATE:
        source = f"Runtime times are estimates by {trace.name}, not measurements."
        if unknown := sum(math.isnan(event.durations[0]) for event in trace.events):
            left_out = count(unknown, "CPU operator")
            source += f" They are the NPU's alone: the time of {left_out} is unknown."
        return source + eager
    if trace and trace.origin == DEVICE:
        return f"Runtime times come from the dump {trace.name}, with tracing on.{eager}"
    if measurement.device:
        return _device_source(measurement, measurement.device) + eager
    if measurement.timings and not clocks.origin(measurement):
        return f"The program was not timed.{eager}"
    if trace or measurement.timings:
        machine = f"{environment.get('cpu')}, {count(environment.get('threads'), 'thread')}"
        return f"Times were measured on this machine, the host ({machine}), not on a device."
    return "The program was not run, so there are no times."


def _device_source(measurement: Measurement, machine: Machine) -> str:
    device = clocks.describe_device(machine)
    if not clocks.origin(measurement):
        return f"The program ran on {device}, which gave no times."
    how = "" if clocks.untraced(measurement) else ", with tracing on"
    if machine.emulated:
        return (
            f"Runtime times are an emulator's, from {device}{how}. They do not tell how fast real "
            "hardware is."
        )
    return f"Runtime times were measured on {device}{how}."


def describe_interruptions(trace: Trace | None, interruptions: float) -> Iterator[str]:
    if trace and interruptions:
        yield (
            "The traced runs were interrupted, each in different kernels, for "
            f"{interruptions / median(trace.totals):.0%} of the median run. That happens on a busy "
            "machine. The layer table and its shares leave that time out."
        )


def gaps(measurement: Measurement, layers: pd.DataFrame) -> Iterator[str]:
    """Yield notes on why columns are empty, and what would fill them."""
    yield from board.notes(measurement)
    yield from _missing_arguments(measurement, layers)
    yield from _missing_cells(measurement, layers)
    if measurement.device:
        yield from _missing_on_device(measurement, measurement.device)
    elif clocks.origin(measurement) == DEVICE and "peak_rss_bytes" in measurement.facts:
        yield "peak_rss_bytes was measured on the host, and not on the device that wrote the dump."


def _missing_on_device(measurement: Measurement, machine: Machine) -> Iterator[str]:
    origin = clocks.origin(measurement)
    if origin == DEVICE:
        yield f"Any errors, and peak_rss_bytes, were measured on {machine.address}."
    elif not measurement.trace:
        yield (
            "The runner has no event tracer, so there are no times by layer and no load time. "
            "Build it with -DEXECUTORCH_ENABLE_EVENT_TRACER=ON -DEXECUTORCH_BUILD_DEVTOOLS=ON."
        )
    elif not clocks.untraced(measurement):
        yield "The runner traces every run, so et_ms includes the cost of tracing."
    if "peak_rss_bytes" not in measurement.facts:
        yield "There is no peak_rss_bytes, since the device has no `time -v` to measure it with."


def _missing_arguments(measurement: Measurement, layers: pd.DataFrame) -> Iterator[str]:
    trace, linked = measurement.trace, measurement.links.instructions
    if not linked and not layers["kind"].eq("layer").any():
        yield "Kernels have no layer names. Pass etrecord=, the program's ETRecord, to add them."
    elif not linked and trace and trace.origin != ESTIMATE:
        yield "Kernels are not tied to layers. Pass etrecord=, the program's ETRecord, to tie them."
    if trace and not measurement.program:
        yield (
            "Pass pte=, the program, to add its size and memory plan, and to tie a delegate's "
            "kernels to layers."
        )
    if not measurement.eager and "torch" not in measurement.timings and not measurement.outputs:
        yield "Pass reference=, the float model, and args= to add PyTorch's times and the errors."
    if trace and trace.unit == "cycles" and not trace.clock_hz:
        yield "Times are in cycles. Pass clock_hz= to add milliseconds."
    if trace and trace.origin == DEVICE and trace.unit == "ms":
        yield (
            "A dump does not state its unit. If the runner counts cycles, pass time_unit='cycles'."
        )


def _missing_cells(measurement: Measurement, layers: pd.DataFrame) -> Iterator[str]:
    trace = measurement.trace
    if clocks.origin(measurement) not in (HOST, "") and "torch" in measurement.timings:
        yield (
            "There is no speed-up figure: PyTorch was timed on the host, and the runtime's times "
            "are not from that run."
        )
    if fused := [op.module for op in measurement.eager if not op.call and _fuses_a_module(op.name)]:
        others = " and others" if len(fused) > 1 else ""
        yield (
            f"PyTorch runs {fused[0] or 'the model'}{others} as one fused operator. Its time is in "
            "by_module, and torch_ms is NaN for its parts."
        )
    unmeasured = (layers["kind"].eq("layer") & layers["sqnr_db"].isna()).sum()
    if measurement.errors and unmeasured:
        yield (
            f"{unmeasured} of the layers have no error figure, because no runtime tensor could be "
            "matched to them with certainty."
        )
    lost = layers["kind"].eq("unmatched").sum()
    if measurement.links.instructions and trace and lost:
        yield f"{lost} of the runtime's kernels could not be tied to a layer with certainty."
    if trace and "holds" in layers and (held := len(set().union(*layers["holds"]))):
        yield (
            f"The delegate reports no separate time for {count(held, 'layer')}. Their time is in "
            "their partition's row, whose `holds` column lists them."
        )


def _fuses_a_module(name: str) -> bool:
    return operators.category(operators.short_name(name)) == "attention"
