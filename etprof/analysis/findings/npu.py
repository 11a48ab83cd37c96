"""Findings about a program for a microcontroller or its NPU."""

import math
from collections.abc import Iterator

from etprof import delegates
from etprof.analysis.evidence import Evidence
from etprof.analysis.findings.finding import Finding, suggest_recipe
from etprof.analysis.memory import sram_by_layer
from etprof.records.measurement import PeakTensor
from etprof.records.program import Method, PlannedTensor

_MAX_LISTED = 3
_ROLES = {
    "output": "the output of {}",
    "transposed": "a transposed copy for {}",
    "inner": "a tensor inside {}",
    "input": "an input of the NPU",
    "weights": "a buffer for weights",
}


def _kib(size: float) -> str:
    return f"{size / 1024:,.0f} KiB" if size >= 10 * 1024 else f"{size:,.0f} bytes"


def sram_over_budget(evidence: Evidence) -> Iterator[Finding]:
    layers, recipe = evidence.layers, evidence.measurement.recipe
    peak = evidence.summary.get("sram_peak_bytes", math.nan)
    budget = evidence.summary.get("sram_budget", math.nan)
    if not peak > budget or "sram_bytes" not in layers:
        return
    needs = sram_by_layer(layers)
    layer, others = needs.index[0], needs[needs > budget].index[1:]

    message = (
        f"The NPU needs {_kib(peak)} of SRAM, {_kib(peak - budget)} over the budget of "
        f"{_kib(budget)}."
    )
    if tensors := evidence.measurement.peak_tensors[:_MAX_LISTED]:
        described = ", ".join(_describe(evidence, tensor) for tensor in tensors)
        message += f" At the peak, in {layer}, it holds {described}."
    if len(others):
        message += f" Other layers over the budget: {', '.join(others[:_MAX_LISTED])}"
        message += f" and {len(others) - _MAX_LISTED} more." if len(others) > _MAX_LISTED else "."
    fix = (
        f"Shrink those tensors by {math.ceil(100 * (1 - budget / peak))}%, with an earlier stride, "
        "a smaller input or fewer channels."
    )
    for backend in layers["backend"].unique():
        fix = f"{fix} {delegates.reader_for(backend).sram_advice(recipe, budget)}".rstrip()
    producers = [evidence.layer_of(tensor.call) for tensor in tensors if tensor.call]
    finding = Finding("sram-over-budget", "error", message, fix, 100 * (peak / budget - 1), layer)
    yield finding.naming([*producers, *others])


def arena_over_budget(evidence: Evidence) -> Iterator[Finding]:
    """Report an arena over the SRAM budget. Without an NPU, all tensors are in the arena."""
    summary, memory = evidence.summary, evidence.memory
    needed, budget = summary["arena_bytes"], summary.get("sram_budget", math.nan)
    if not needed > budget or "sram_peak_bytes" in summary:
        return
    live = memory[memory["at_peak"]].sort_values("bytes", ascending=False, kind="stable")
    latest = live[live["first_use"] == live["first_use"].max()]
    layer = next(filter(None, [*latest["layer"], *live["layer"]]), "")
    described = ", ".join(
        f"{_name_planned(row.layer, row.role, row.first_use == row.last_use)} ({_kib(row.bytes)})"
        for row in live.head(_MAX_LISTED).itertuples()
    )
    message = (
        f"The arena takes {_kib(needed)} of SRAM, {_kib(needed - budget)} over the budget of "
        f"{_kib(budget)}. At the peak it holds {described}."
    )
    fix = (
        f"Shrink the arena by {math.ceil(100 * (1 - budget / needed))}%, with an earlier stride, "
        "a smaller input or fewer channels."
    )
    finding = Finding("sram-over-budget", "error", message, fix, 100 * (needed / budget - 1), layer)
    yield finding.naming(live["layer"].head(_MAX_LISTED))


def _name_planned(layer: str, role: str, is_temporary: bool) -> str:
    if role == "input":
        return "an input of the model"
    if role == "state":
        return "a buffer"
    if is_temporary and role != "output":
        return f"a temporary tensor of {layer}" if layer else "a temporary tensor"
    return f"the output of {layer}" if layer else "a converted tensor"


def _describe(evidence: Evidence, tensor: PeakTensor) -> str:
    layer = evidence.layer_of(tensor.call) if tensor.call else "a layer"
    return f"{_ROLES[tensor.role].format(layer)} ({_kib(tensor.bytes)})"


def cpu_io_quantization(evidence: Evidence) -> Iterator[Finding]:
    method, kernels = evidence.measurement.method, evidence.kernels
    if method is None or not evidence.summary.get("npu_partitions"):
        return
    converted = {  # the number of elements that each instruction converts
        tensor.first: math.prod(tensor.value.shape or ())
        for tensor in method.tensors
        if tensor.argument is not None and _is_converted_io(method, tensor)
    }
    if not converted:
        return
    rows = kernels[kernels["instruction"].isin(converted)]
    message = (
        f"The CPU converts {sum(converted.values()):,} input and output values between float and "
        "integer on every run. "
    )
    share = 0.0
    if "measured_cycles" in rows and (whole := evidence.summary.get("measured_cycles")):
        cycles = rows["measured_cycles"].sum()
        share = 100 * cycles / whole
        message += f"On the board that took {cycles:,.0f} cycles, {share:.0f}% of the run."
    else:
        message += "The estimate leaves that out, and it can take longer than all the NPU's work."
    advice = (
        "Take and return integers: {}. In your own export, apply QuantizeInputs and "
        "QuantizeOutputs from executorch.exir.passes.quantize_io_pass before to_executorch."
    )
    fix, recipe = suggest_recipe(evidence, advice, options={"quantized_io": True})
    if evidence.recipe.options.get("quantized_io"):
        fix, recipe = "There is no recipe for this: quantized_io did not remove these.", None
    layer = rows["layer"].iloc[0]
    yield Finding("cpu-io-quantization", "warning", message, fix, share, layer, recipe)


def _is_converted_io(method: Method, tensor: PlannedTensor) -> bool:
    """Whether the tensor is an input quantized for the NPU, or an output dequantized from it."""
    steps, index = method.instructions, tensor.first
    writer = steps[index]
    if "::quantize_per_tensor" in writer.name and not writer.reads:
        if _may_read_state(method, index):
            return False
        return any(step.delegated and index in dict(step.reads) for step in steps)
    if "::dequantize_per_tensor" in writer.name and tensor.role == "output":
        return any(steps[feeder].delegated for feeder, _ in writer.reads)
    return False


def _may_read_state(method: Method, index: int) -> bool:
    """Whether an instruction that reads no other's result could read a buffer, and no input."""
    if not any(tensor.role == "state" for tensor in method.tensors):
        return False
    inputs = [tensor for tensor in method.tensors if tensor.role == "input"]
    return not any(tensor.last == index for tensor in inputs)
