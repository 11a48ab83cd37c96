"""Makes the probe's graph: a copy of the edge graph that also returns each layer's tensor.

The debug buffer cannot see inside a delegate, so this is the only way to read those tensors.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Node

from etprof.analysis import operators
from etprof.model import graph
from etprof.records.graph import Call
from etprof.upstream.graphs import schema

_COPIES = ("clone", "clone_dim_order", "alias_copy")
_FOLDED = operators.BATCH_NORMS | operators.IDENTITIES


class Quantization(NamedTuple):
    """The arguments of a static quantize node."""

    scale: float
    zero_point: int
    lowest: int
    highest: int

    @classmethod
    def of(cls, quantize: Node) -> "Quantization":
        return cls(*quantize.args[1:5])

    def round(self, value: torch.Tensor) -> torch.Tensor:
        """Quantize `value` and dequantize it again."""
        level = (value * (1 / self.scale)).round_().add_(self.zero_point)
        return (level.clamp_(self.lowest, self.highest) - self.zero_point) * self.scale


@dataclass(frozen=True)
class Tap:
    """A tensor that the probe returns, and the node of the float graph to compare it with."""

    call: str
    reference: str
    built: str | None = None  # the same tensor's node in the quantized graph
    quantization: Quantization | None = None  # set if the runtime holds it only as integers
    output: int = -1  # its position among the probe's outputs


def add_taps(
    edge: ExportedProgram,
    float_graph: ExportedProgram,
    quantized: ExportedProgram,
    groups: Iterable[Sequence[Call]],
) -> list[Tap]:
    """Change `edge` in place so that it also returns each layer's tensor.

    Only the last tensor of each fused group is tapped, so that the backend fuses as it does in the
    shipped program.
    """
    in_float, in_quantized, in_edge = map(graph.exits, (float_graph, quantized, edge))
    found: dict[Tap, Node] = {}
    for group in groups:
        last = group[-1]
        wanted = [node for node in in_float.get(last.node, ()) if not _writes_to_view(node)]
        quantized_nodes = _pairs(wanted, _results(group, in_quantized))
        for node, result in _pairs(wanted, _results(group, in_edge)).items():
            as_quantized = quantized_nodes[node].name if node in quantized_nodes else None
            found[Tap(last.id, node.name, as_quantized)] = result
    originals = _drop_clones(edge)
    return _add_outputs(edge, {tap: originals.get(node, node) for tap, node in found.items()})


def _add_outputs(edge: ExportedProgram, tapped: dict[Tap, Node]) -> list[Tap]:
    """Add each tapped node to the graph's outputs, and record its position in its tap."""
    output = edge.graph.output_node()
    outputs = list(output.args[0])
    specs = edge.graph_signature.output_specs
    # The graph returns its changed buffers first, and the runtime does not return them.
    hidden = sum(spec.kind == OutputKind.BUFFER_MUTATION for spec in specs)
    places = {node: index for index, node in enumerate(outputs[hidden:])}
    ends = set(tapped.values())
    taps = []
    for tap, node in tapped.items():
        if quantize := _integer_result(node, ends):
            node = _dequantize(quantize, places)
            tap = replace(tap, quantization=Quantization.of(quantize))
        if node not in places:
            places[node] = len(outputs) - hidden
            outputs.append(node)
            specs.append(OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None))
        taps.append(replace(tap, output=places[node]))
    output.args = (tuple(outputs),)
    output.meta["val"] = [each.meta["val"] if isinstance(each, Node) else each for each in outputs]
    edge.graph_signature.__post_init__()
    edge.graph_module.recompile()
    return taps


def _drop_clones(edge: ExportedProgram) -> dict[Node, Node]:
    """Make the readers of each clone read its original, and return those originals.

    A delegate may drop a clone itself, and then refuse to return both it and its original. A
    quantize node keeps its clone, so that the partitioner sees what it saw in the shipped program.
    """
    originals = {}
    for node in filter(_copies, list(edge.graph.nodes)):
        if any(user.op == "output" for user in node.users):
            continue
        moved = node.replace_all_uses_with(node.args[0], lambda user: not graph.converts(user))
        if moved:
            originals[node] = node.args[0]
            if not node.users:
                edge.graph.erase_node(node)
    return originals


def _copies(node: Node) -> bool:
    """Whether it only copies a float layer's result, in the same layout."""
    if graph.op(node) not in _COPIES:
        return False
    source = node.args[0]
    computed = source.op == "call_function" and not graph.converts(source)
    return computed and all(each.meta["val"].is_contiguous() for each in (node, source))


def _results(group: Sequence[Call], exits: dict[str, list[Node]]) -> list[Node]:
    """The nodes with a group's results. If a batch norm was folded away, its conv has them."""
    for call in reversed(group):
        if call.node in exits or call.op not in _FOLDED:
            return exits.get(call.node, [])
    return []


def _pairs(wanted: list[Node], results: list[Node]) -> dict[Node, Node]:
    """Match a layer's results in one graph with its results in another.

    If all the shapes agree, they are matched in order. Otherwise only unique shapes are matched.
    """

    def form(node: Node) -> tuple[Any, ...]:
        return graph.shape_of(node), node.meta["val"].is_floating_point()

    ours, theirs = list(map(form, wanted)), list(map(form, results))
    if ours == theirs:
        return dict(zip(wanted, results))
    return {
        node: results[theirs.index(own)]
        for node, own in zip(wanted, ours)
        if ours.count(own) == theirs.count(own) == 1
    }


def _writes_to_view(node: Node) -> bool:
    """Lowering makes an in-place write to a view return the view's whole base tensor."""
    if _aliasing(node) != "in place" or not isinstance(node.args[0], Node):
        return False
    written = node.args[0]
    return _aliasing(written) == "view" and graph.op(written) not in operators.IDENTITIES


def _aliasing(node: Node) -> str:
    """How its result shares memory with its input: "in place", "view", or "" if it does not."""
    returns = schema(node).returns if schema(node) else ()
    if not returns or not returns[0].alias_info:
        return ""
    return "in place" if returns[0].alias_info.is_write else "view"


def _integer_result(node: Node, ends: set[Node]) -> Node | None:
    """The quantize node after a layer that may run in integers.

    Tapping the float tensor before that node would force the layer to run in float.
    """
    users = list(node.users)
    if not users or not all(map(graph.is_static_quantize, users)):
        return None
    pending = list(node.all_input_nodes)
    seen = set(ends)
    while pending:
        source = pending.pop()
        if graph.converts(source):
            return users[0]
        if source not in seen:
            seen.add(source)
            pending += source.all_input_nodes
    return None


def _dequantize(quantize: Node, outputs: dict[Node, int]) -> Node:
    """A dequantize node that only the program's output reads."""
    existing = next(iter(quantize.users))
    for user in quantize.users:
        if user in outputs:
            return user
    with quantize.graph.inserting_after(quantize):
        return quantize.graph.node_copy(existing)


def overwrite(node: Node, value: torch.Tensor, runtime: torch.Tensor) -> torch.Tensor:
    """Replace a node's value with the runtime's tensor. A view stays an alias of its base."""
    if _aliasing(node) == "in place":
        return value.copy_(runtime)
    call = graph.call_of(node)
    is_view = _aliasing(call) == "view" and value.dtype == call.args[0].meta["val"].dtype
    if is_view and torch.equal(value, runtime):
        return value
    return torch.empty_like(value).copy_(runtime)
