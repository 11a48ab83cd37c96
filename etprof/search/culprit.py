"""Works out which layer a lowering, loading or runtime error points at, without rebuilding."""

import re
import traceback
from dataclasses import dataclass
from types import FrameType

from torch.export import ExportedProgram
from torch.fx import Node

from etprof.analysis import operators
from etprof.delegates import reader_for
from etprof.errors import EtprofError, chain_of
from etprof.lowering.recipes import Blueprint
from etprof.model import graph
from etprof.records.measurement import Measurement

_INSTRUCTION = re.compile(r"failed at instruction (?:\d+:)?(\d+)")
_MISSING = re.compile(r"Missing out variants: \{'(\w+::\w+)")


@dataclass(frozen=True)
class Culprit:
    layer: str = ""
    is_portable: bool = False  # a portable kernel failed, so no recipe can work around it


def in_program(error: EtprofError, measurement: Measurement) -> Culprit:
    """Find the layer behind a runtime error that names a delegate node, instruction or kernel."""
    links = measurement.links
    instructions = measurement.instructions
    for backend in {each.backend for each in instructions if each.delegated}:
        if layer := links.call_of(reader_for(backend).failed_handle(error.cause)):
            return Culprit(layer)

    indices = [int(number) for number in _INSTRUCTION.findall(error.cause)]
    for index, instruction in enumerate(instructions):
        if instruction.name == error.operator and not instruction.delegated:
            indices.append(index)
    if not indices or indices[0] >= len(instructions):
        return Culprit()
    calls = links.calls_at(indices[0])
    return Culprit(calls[0] if len(calls) == 1 else "", not instructions[indices[0]].delegated)


def in_lowering(error: EtprofError, blueprint: Blueprint) -> Culprit:
    """Find the layer behind a lowering error, from a missing operator's name or the traceback."""
    if missing := _MISSING.search(error.cause):
        op = operators.short_name(missing[1])
        layers = [layer for layer in blueprint.layer_ids.values() if f":{op}#" in layer]
        return Culprit(layers[0] if layers else "", is_portable=True)
    node = _node_in_traceback(error)
    return Culprit(blueprint.layer_ids.get(graph.provenance(node).name, "") if node else "")


def _node_in_traceback(error: BaseException) -> Node | None:
    """Return the `node` argument of the innermost function in the traceback that has one."""
    root_cause = chain_of(error)[-1]
    frames = [frame for frame, _ in traceback.walk_tb(root_cause.__traceback__)][::-1]
    for frame in frames:
        if "node" not in frame.f_code.co_varnames[: frame.f_code.co_argcount]:
            continue
        node = frame.f_locals.get("node")
        if not isinstance(node, Node):
            # A converter such as coremltools has nodes of its own, named after the graph's.
            node = _find_node(getattr(node, "name", None), frames)
        # A `call_module` node stands for a whole partition, not a single layer.
        if node and node.op != "call_module":
            return node
    return None


def _find_node(name: object, frames: list[FrameType]) -> Node | None:
    """The node of that name, in the innermost exported program that has one."""
    for frame in frames:
        for value in frame.f_locals.values():
            if isinstance(value, ExportedProgram):
                for node in value.graph.nodes:
                    if node.name == name:
                        return node
    return None
