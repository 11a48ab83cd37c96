"""The reader for Qualcomm's QNN.

QNN's events are counters, not time spans: each starts at 0, and has its unit in its name.

An operator's event is "<node>:OpId_<n> (cycles)". The others are totals and counts
(backends/qualcomm/runtime/backends/QnnProfiler.cpp). There is no delegate map.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from etprof.delegates.partition import Kernel, Partition, retimed
from etprof.delegates.reader import DelegateReader
from etprof.records.graph import EdgeNode
from etprof.records.measurement import Event
from etprof.records.program import Library

_OPERATOR = re.compile(r"(?P<node>.+?)[: ]OpId_\d+ \((?P<unit>cycles|us)\)")
_ACCELERATOR = "Accelerator (execute) time ({})"
_TOTALS = (_ACCELERATOR.format("us"), _ACCELERATOR.format("cycles"), "QNN (execute) time (us)")
_MS_PER_US = 1e-3
_PERMUTE = "aten_permute_copy_default"
# Kinds of overhead that QNN or its passes add, by node name prefix.
_OVERHEAD = {
    "Input": "copy",
    "Output": "copy",
    "quantized_decomposed_quantize": "quantize",
    "quantized_decomposed_dequantize": "dequantize",
}
_ACTIVATIONS = ("relu", "relu6", "hardtanh", "clamp", "prelu", "leaky_relu", "hardswish")
_ESTIMATE = (
    "QNN counts each layer in the NPU's cycles (the et_cycles column). The milliseconds are "
    "estimates: the NPU's measured time, divided among the layers by their cycles."
)
_NO_OPERATORS = (
    "The dump has none of QNN's operator events. Lower with profile_level=2 in "
    "generate_qnn_executorch_compiler_spec to record them."
)


class _Operator(NamedTuple):
    event: Event
    node: str
    unit: str


class QnnReader(DelegateReader):
    backend = "qnn"
    library = Library("qnn_executorch_backend", "backend_qnn")
    title = "QNN"
    makes_up_starts = True
    needs_edge_nodes = True

    def recognizes(self, event: str) -> bool:
        return event in _TOTALS or bool(_OPERATOR.fullmatch(event))

    def kernels(self, partition: Partition) -> list[Kernel]:
        matches = [(event, _OPERATOR.fullmatch(event.name)) for event in partition.events]
        operators = [_Operator(event, m["node"], m["unit"]) for event, m in matches if m]
        if not operators:
            return self.as_whole(partition, _NO_OPERATORS)

        calls = _calls_by_name([each.node for each in operators], partition.edge_nodes)
        has_permutes = any(_stem(node.name) == _PERMUTE for node in partition.edge_nodes)
        per_cycle, estimate = _time_per_cycle(partition, operators)
        kernels = []
        for event, node, unit in operators:
            kernel = Kernel(event, event.name, _op(node), self.backend)
            if unit == "us":
                kernel = replace(kernel, event=partition.on_own_clock(event, _MS_PER_US))
            else:
                cycles = partition.counts(event)
                timed = retimed(event, cycles * per_cycle)
                kernel = replace(kernel, event=timed, cycles=tuple(cycles), estimate=estimate)

            overhead = next((kind for key, kind in _OVERHEAD.items() if node.startswith(key)), "")
            if _stem(node) == _PERMUTE and partition.edge_nodes and not has_permutes:
                overhead = "layout"
            if overhead:
                kernel = replace(kernel, overhead=overhead)
            elif node in calls:
                kernel = replace(kernel, calls=(calls[node],))
            kernels.append(kernel)
        kernels = _in_proportion_to_cycles(kernels)
        return self.fill_call(partition, _join_activations(kernels, partition))


def _in_proportion_to_cycles(kernels: list[Kernel]) -> list[Kernel]:
    """Share the estimated kernels' median total time in proportion to their median cycles.

    The time of a cycle differs from run to run, so each kernel's own median would give it a share
    of the time that is not its share of the cycles.
    """
    estimated = [kernel for kernel in kernels if kernel.estimate]
    cycles = sum(np.nanmedian(kernel.cycles) for kernel in estimated)
    if not cycles > 0:
        return kernels
    time = np.median(np.nansum([kernel.event.durations for kernel in estimated], axis=0))
    return [
        replace(kernel, typical=float(time * np.nanmedian(kernel.cycles) / cycles))
        if kernel.estimate
        else kernel
        for kernel in kernels
    ]


def _time_per_cycle(partition: Partition, operators: list[_Operator]) -> tuple[np.ndarray, str]:
    """Return each run's time per NPU cycle in the trace's unit, and a note if it is an estimate."""
    assert partition.trace
    if partition.trace.unit == "cycles":
        return np.ones(1), ""
    if partition.trace.clock_hz:
        return np.array([1e3 / partition.trace.clock_hz]), ""

    totals = {event.name: event for event in partition.events}
    counted = [partition.counts(each.event) for each in operators if each.unit == "cycles"]
    cycles = np.nansum(counted, axis=0)
    if all_cycles := totals.get(_ACCELERATOR.format("cycles")):
        cycles = np.fmax(cycles, partition.counts(all_cycles))
    ms = np.array(partition.whole.durations if partition.whole else [np.nan])
    if busy := totals.get(_ACCELERATOR.format("us")):
        ms = np.fmin(ms, partition.counts(busy) * _MS_PER_US)
    return ms / np.maximum(cycles, 1), _ESTIMATE


def _stem(node: str) -> str:
    """Strip the numeric suffix that tells nodes of the same operator apart."""
    return re.sub(r"_\d+$", "", node)


def _op(node: str) -> str:
    """Return a node's operator, such as "add" for "aten_add_tensor_1"."""
    return re.sub(r"^aten_+|_(default|tensor|scalar|dim|int|vec)$", "", _stem(node))


def _calls_by_name(names: Sequence[str], nodes: Sequence[EdgeNode]) -> dict[str, str]:
    """Map QNN node names to model calls, leaving out the ambiguous names.

    Nodes keep their ETRecord names, unless a QNN pass retraces the partition and renumbers them
    from zero. A name is used only if it gives the same call under each numbering that accounts for
    all the logged names of its operator.
    """
    logged, by_stem = defaultdict(set), defaultdict(list)
    for name in names:
        logged[_stem(name)].add(name)
    for node in nodes:
        by_stem[_stem(node.name)].append(node)
    if any("convolution" in stem or "pool" in stem for stem in by_stem):
        # QNN adds permutes around convolutions and pools, and merges them with the model's.
        by_stem.pop(_PERMUTE, None)

    calls = {}
    for stem, alike in by_stem.items():
        kept = {node.name: node.call for node in alike}
        renumbered = {f"{stem}_{at}" if at else stem: node.call for at, node in enumerate(alike)}
        numberings = [each for each in (kept, renumbered) if logged[stem] <= each.keys()]
        for name in logged[stem]:
            meanings = {numbering[name] for numbering in numberings}
            if len(meanings) == 1 and "" not in meanings:
                calls[name] = meanings.pop()
    return calls


def _join_activations(kernels: list[Kernel], partition: Partition) -> list[Kernel]:
    """Attribute the kernels of a fused convolution and activation to both calls.

    QNN reports 0 cycles for the convolution, and all of the cycles for the activation.
    """
    idle = {k.calls[0] for k in kernels if k.calls and k.cycles and not np.nansum(k.cycles)}
    layers = {}
    for kernel in kernels:
        call = partition.calls[kernel.calls[0]] if kernel.calls else None
        if call is None or call.op not in _ACTIVATIONS or not call.inputs:
            continue
        host = partition.calls[call.inputs[0]]
        if "batch_norm" in host.op and host.inputs:  # quantization has folded it away
            host = partition.calls[host.inputs[0]]
        if host.id in idle and host.op.startswith(("conv", "linear")):
            layers[host.id] = layers[call.id] = (host.id, call.id)
    return [
        replace(kernel, calls=layers.get(kernel.calls[0], kernel.calls)) if kernel.calls else kernel
        for kernel in kernels
    ]
