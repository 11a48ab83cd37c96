"""Turns a few nodes of an edge graph into Python source, with the tensors that the source needs."""

import math
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from etprof.model import graph


@dataclass(frozen=True)
class Excerpt:
    lines: list[str]  # the body of a `forward`
    weights: dict[str, torch.Tensor]
    inputs: dict[str, torch.Tensor]


def with_conversions(nodes: Collection[Node]) -> set[Node]:
    """Add the quantize and dequantize nodes around `nodes`, which make a layer run in integers."""
    found, pending = set(nodes), list(nodes)
    while pending:
        node = pending.pop()
        for source in node.all_input_nodes:
            is_needed = graph.converts(graph.call_of(source)) or source.target is operator.getitem
            if is_needed and source not in found:
                found.add(source)
                pending.append(source)
    for node in nodes:
        found.update(user for user in node.users if user.target is operator.getitem)
        for quantize in filter(graph.is_static_quantize, node.users):
            found.update([quantize, next(iter(quantize.users))])
    return found


def with_producers(nodes: Collection[Node]) -> set[Node]:
    """Add the operators that compute the inputs of `nodes`."""
    sources = {source for node in with_conversions(nodes) for source in node.all_input_nodes}
    return {*nodes, *(source for source in sources if source.op == "call_function")}


def cut(program: ExportedProgram, nodes: Collection[Node], example: Sequence[Any]) -> Excerpt:
    """Cut `nodes` out. Their inputs are recorded by running the program on its flat `example`."""
    inside = with_conversions(nodes)
    ordered = [node for node in program.graph.nodes if node in inside]
    entering = {source for node in inside for source in node.all_input_nodes} - inside
    values: dict[Node, Any] = {}

    def keep(node: Node, value: Any) -> Any:
        if node in entering:
            values[node] = value.detach().clone() if torch.is_tensor(value) else value
        return value

    graph.run(program, example, keep, graph.copy_weights(program, graph.weights(program)))
    specs = zip(program.graph.nodes, program.graph_signature.input_specs)
    weight_nodes = {node for node, spec in specs if spec.kind != InputKind.USER_INPUT}

    names: dict[Node, str] = {}
    excerpt = Excerpt([], {}, {})
    for node, value in values.items():
        if not torch.is_tensor(value):
            names[node] = _source_of(value, names)
        elif node in weight_nodes:
            name = f"weight{len(excerpt.weights)}"
            excerpt.weights[name], names[node] = value, f"self.{name}"
        else:
            names[node] = f"x{len(excerpt.inputs)}"
            excerpt.inputs[names[node]] = value
    for number, node in enumerate(ordered):
        names[node] = f"y{number}"
        excerpt.lines.append(f"{names[node]} = {_call(node, names)}")
    ends = [node for node in ordered if inside.isdisjoint(node.users)]
    excerpt.lines.append(f"return [{', '.join(names[node] for node in ends)}]")
    return excerpt


def _call(node: Node, names: dict[Node, str]) -> str:
    arguments = [_source_of(each, names) for each in node.args]
    if node.target is operator.getitem:
        return f"{arguments[0]}[{arguments[1]}]"
    arguments += [f"{name}={_source_of(each, names)}" for name, each in node.kwargs.items()]
    return f"torch.ops.{graph.target(node)}({', '.join(arguments)})"


def _source_of(value: Any, names: dict[Node, str]) -> str:
    if isinstance(value, Node):
        return names[value]
    if isinstance(value, list | tuple):
        return f"[{', '.join(_source_of(each, names) for each in value)}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, torch.device):
        return repr(str(value))
    return repr(value)
