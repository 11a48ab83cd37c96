"""Findings about a program for an NPU."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from etprof.analysis.findings.finding import Finding
from etprof.records.measurement import PeakTensor

if TYPE_CHECKING:
    from etprof.analysis.tables import Tables

_LISTED = 3
_ROLES = {
    "output": "the output of {}",
    "transposed": "a transposed copy for {}",
    "inner": "a tensor inside {}",
    "input": "an input of the NPU",
    "weights": "a buffer for weights",
}


def _kib(size: float) -> str:
    return f"{size / 1024:,.0f} KiB" if size >= 10 * 1024 else f"{size:,.0f} bytes"


def sram_over_budget(tables: "Tables") -> Iterator[Finding]:
    facts, layers = tables.summary, tables.layers
    peak, budget = facts.get("sram_peak_bytes", math.nan), facts.get("sram_budget", math.nan)
    if not peak > budget or "sram_bytes" not in layers:
        return
    # An inserted transpose is not the user's to change, but the layer that needs it is.
    owners = layers["near"].where(layers["near"] != "", layers["layer"])
    needs = (
        layers["sram_bytes"]
        .groupby(owners, sort=False)
        .max()
        .dropna()
        .sort_values(ascending=False, kind="stable")
    )
    layer, others = needs.index[0], needs.index[1:][needs.iloc[1:] > budget]
    message = f"The NPU needs {_kib(peak)} of SRAM, {_kib(peak - budget)} over the budget of {_kib(budget)}."
    if tensors := tables.measurement.peak_tensors[:_LISTED]:
        message += f" At the peak, in {layer}, it holds {', '.join(_described(tables, each) for each in tensors)}."
    if len(others):
        message += f" Also over: {', '.join(others[:_LISTED])}"
        message += f" and {len(others) - _LISTED} more." if len(others) > _LISTED else "."
    fix = (
        f"Shrink those tensors by {math.ceil(100 * (1 - budget / peak))}%, with an earlier stride, a smaller input or "
        "fewer channels (Vela stores them in groups of 16)."
    )
    if not any(
        "--arena-cache-size" in flag
        for flag in tables.measurement.recipe.options.get("vela_flags", ())
    ):
        fix += f" Or try trading cycles for memory: options={{'vela_flags': ['--arena-cache-size={budget}']}}."
    module = layers.loc[layers["layer"] == layer, "module"]
    yield Finding(
        "sram-over-budget",
        "error",
        layer,
        next(iter(module), ""),
        message,
        fix,
        100 * (peak / budget - 1),
    )


def _described(tables: "Tables", tensor: PeakTensor) -> str:
    layer = tables.layer_of(tensor.call) if tensor.call else "a layer"
    return f"{_ROLES[tensor.role].format(layer)} ({_kib(tensor.bytes)})"


def cpu_io_quantization(tables: "Tables") -> Iterator[Finding]:
    method, kernels = tables.measurement.method, tables.kernels
    if method is None or not tables.summary.get("npu_partitions"):
        return
    found: dict[int, int] = {}  # the elements that each such instruction converts
    for tensor in method.tensors:
        index, elements = tensor.first, math.prod(tensor.value.shape or ())
        writer = method.instructions[index]
        if tensor.argument is None:
            continue
        read_next = any(
            each.delegated and index in dict(each.reads) for each in method.instructions
        )
        first = "::quantize_per_tensor" in writer.name and not writer.reads and read_next
        after_npu = any(method.instructions[feeder].delegated for feeder, _ in writer.reads)
        if first or (
            "::dequantize_per_tensor" in writer.name and tensor.role == "output" and after_npu
        ):
            found[index] = elements
    if not found:
        return
    rows = kernels[kernels["instruction"].isin(found)]
    message = f"The CPU converts {sum(found.values()):,} input and output values between float and integer on every run."
    measured, whole = rows.get("measured_cycles"), tables.summary.get("measured_cycles")
    if measured is not None and whole:
        share = 100 * float(measured.sum()) / whole
        message += f" On the board that took {measured.sum():,.0f} cycles, {share:.0f}% of the run."
    else:
        share = 0.0
        message += (
            " The estimate leaves that out, and it can take longer than the NPU's whole work."
        )
    fix = (
        "Take and return integers: options={'quantized_io': True} in the recipe. In your own export, apply "
        "QuantizeInputs and QuantizeOutputs from executorch.exir.passes.quantize_io_pass before to_executorch."
    )
    yield Finding("cpu-io-quantization", "warning", rows["layer"].iloc[0], "", message, fix, share)
