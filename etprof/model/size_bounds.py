"""Refuses input shapes that a dynamic graph was not exported for.

The runtime checks only that no axis is past its upper bound. It accepts a shorter fixed axis, or a
size under the minimum, and may then compute wrong values.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from etprof.analysis.attribution import sizes
from etprof.errors import EtprofError
from etprof.model import dynamic_sizes, inputs
from etprof.records.graph import GraphNode, Shape

_STAGE = "Reading the inputs"
_ASSUMED_MINIMUM = 2  # export assumes this much of any size. `dynamic_sizes.check` tries size 1.


def check_fixed_axes(graph: Sequence[GraphNode], shapes: Sequence[Shape]) -> None:
    """Fixed axes must keep their length, and axes that share a `Dim` must agree."""

    def tensor_inputs(nodes: Sequence[GraphNode]) -> list[GraphNode]:
        return [node for node in nodes if node.target == "input" and node.shape is not None]

    if not graph:  # an ETRecord may lack the graph from before lowering
        return
    resized = tensor_inputs(sizes.resize(graph, shapes))
    if [node.shape for node in resized] == list(shapes):
        return
    exported = [node.formulas or node.shape or () for node in tensor_inputs(graph)]
    cause = f"its shape is {_listed(shapes)}, and the program was exported for {_listed(exported)}"
    raise EtprofError(_STAGE, cause, "vary only the dynamic axes, or add axes to dynamic_shapes=")


def check_minimums(program: ExportedProgram, dynamic_shapes: Any, shapes: Sequence[Shape]) -> None:
    stated = {getattr(hint, "min", None) for hint in inputs.leaves(dynamic_shapes)}
    for traced, shape in zip(dynamic_sizes.traced_shapes(program), shapes):
        for axis, (symbol, length) in enumerate(zip(traced, shape)):
            if not isinstance(symbol, torch.SymInt):
                continue
            bounds = program.range_constraints.get(symbol.node.expr)
            lowest = int(bounds.lower) if bounds else 1
            if lowest <= _ASSUMED_MINIMUM and lowest not in stated:
                lowest = 1
            if length < lowest:
                cause = f"axis {axis} of {list(shape)} is under the program's minimum of {lowest}"
                raise EtprofError(
                    _STAGE, cause, "a larger input, or a lower min in dynamic_shapes="
                )


def _listed(shapes: Sequence[Sequence[object]]) -> str:
    return ", ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
