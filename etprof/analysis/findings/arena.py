"""The finding for a memory arena that is far larger than the model needs, or than its weights."""

import math
from collections.abc import Iterator

from etprof.analysis.evidence import Evidence
from etprof.analysis.findings.finding import Finding
from etprof.analysis.words import byte_size, listed
from etprof.records.graph import Shape
from etprof.records.program import Method, PlannedTensor, Value

_MIB = 2**20
# A small model's activations are often larger than its weights, so a small arena is never reported.
_LEAST_WITH_LOOSE_BOUND = 4 * _MIB
_LEAST_OTHERWISE = 32 * _MIB
_LOOSE_FACTOR = 8  # a bound is loose if it allows this many times the example's elements
_WEIGHTS_FACTOR = 10  # an arena is large if it is this many times the size of the weights
_MAX_LISTED = 3


def large_arena(evidence: Evidence) -> Iterator[Finding]:
    program, method = evidence.program, evidence.measurement.method
    if not program or not method or method.arena_bytes < _LEAST_WITH_LOOSE_BOUND:
        return
    arena, weights = method.arena_bytes, program.weight_bytes
    at_peak = _tensors_at_peak(evidence, method)
    dynamic_bytes = sum(tensor.bytes for tensor, _ in at_peak if tensor.value.dynamic)
    is_from_bounds = 2 * dynamic_bytes > sum(tensor.bytes for tensor, _ in at_peak)
    loose = _loose_bounds(evidence, method) if is_from_bounds and arena > weights else []
    # Weights in a .ptd file are not counted, so there is nothing to compare the arena with.
    exceeds_weights = (
        arena >= max(_LEAST_OTHERWISE, _WEIGHTS_FACTOR * weights) and not program.needs_ptd
    )
    if not at_peak or not (loose or exceeds_weights):
        return

    message = f"The planned arena takes {byte_size(arena)}"
    message += "." if program.needs_ptd else f", and the weights take {byte_size(weights)}."
    fix = (
        "If the device is short of memory, shrink those tensors with a smaller input or batch, an "
        "earlier stride or a smaller cache. A tensor inside a delegate is not in the arena."
    )
    bounds = loose or [
        f"input {number} is {value}" for number, value in enumerate(method.inputs) if value.dynamic
    ]
    if is_from_bounds and bounds:
        message += f" Memory is planned for the upper bound of each dynamic size: {listed(bounds)}."
        fix = (
            "Export with the largest size that you will use as the max= of each torch.export.Dim "
            "in dynamic_shapes, or resize the input before it reaches the model."
        )
    largest = at_peak[:_MAX_LISTED]
    described = [_describe(tensor, layer, method) for tensor, layer in largest]
    message += f" At its peak the arena holds {listed(described)}."

    layers = [layer for _, layer in largest if layer]
    severity = "warning" if loose else "info"
    finding = Finding("large-arena", severity, message, fix, layer=layers[0] if layers else "")
    yield finding.naming(layers)


def _tensors_at_peak(evidence: Evidence, method: Method) -> list[tuple[PlannedTensor, str]]:
    """Return the tensors live at the peak, largest first, each with its layer ("" if unknown)."""
    rows = zip(method.tensors, evidence.memory["layer"], evidence.memory["at_peak"])
    live = [(tensor, layer) for tensor, layer, is_live in rows if is_live]
    return sorted(live, key=lambda pair: -pair[0].bytes)


def _loose_bounds(evidence: Evidence, method: Method) -> list[str]:
    """Describe each input whose upper bound is far above the size of the user's example."""
    if evidence.measurement.facts.get("inputs_made_up"):
        return []
    tensors = [pair for pair in enumerate(method.inputs) if pair[1].shape is not None]
    return [
        f"input {number} is {value}, where the example is {list(shape)}"
        for (number, value), shape in zip(tensors, evidence.measurement.input_shapes)
        if _is_loose(value, shape)
    ]


def _is_loose(bound: Value, example: Shape) -> bool:
    return bound.dynamic and math.prod(bound.shape or ()) >= _LOOSE_FACTOR * math.prod(example)


def _describe(tensor: PlannedTensor, layer: str, method: Method) -> str:
    if tensor.role == "input":
        name = "an input"
    elif tensor.role == "state":
        name = "a buffer"
    elif tensor.role == "scratch":
        name = "a delegate's workspace"
    else:
        name = f"a result of {layer or method.instructions[tensor.first].name}"
    return f"{name} ({tensor.value}, {byte_size(tensor.bytes)})"
