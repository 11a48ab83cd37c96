"""A second build whose outputs include each layer's tensor. The debug buffer cannot see inside a delegate."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Node

from etprof.analysis import operators
from etprof.capture import graph
from etprof.records.graph import Call

Quantization = tuple[float, int, int, int]  # scale, zero point, lowest and highest level
_COPIES = ("clone", "clone_dim_order", "alias_copy")
_FOLDED = operators.BATCH_NORMS | operators.IDENTITIES


@dataclass(frozen=True)
class Tap:
    """One tensor that can be compared: a node of the float graph, and the runtime's output that stands for it."""

    call: str
    reference: str
    built: str | None = None  # the same tensor's node in the graph as quantized
    quantization: Quantization | None = None  # where the runtime holds it only as integers
    output: int = -1


def add_taps(
    edge: ExportedProgram,
    floating: ExportedProgram,
    quantized: ExportedProgram,
    groups: Iterable[Sequence[Call]],
) -> list[Tap]:
    """Make `edge`, in place, return each layer's tensor too.

    Only the last tensor of each fused group is tapped, so that the backend fuses as it does in the shipped program.
    """
    reference, built, lowered = (graph.exits(each) for each in (floating, quantized, edge))
    found: list[tuple[Tap, Node]] = []
    for group in groups:
        wanted = [node for node in reference.get(group[-1].node, ()) if not _writes_to_view(node)]
        twins = _pairs(wanted, _results(group, built))
        for node, result in _pairs(wanted, _results(group, lowered)).items():
            found.append(
                (Tap(group[-1].id, node.name, twins[node].name if node in twins else None), result)
            )

    originals = _drop_clones(edge)
    found = [(tap, originals.get(node, node)) for tap, node in found]

    output = edge.graph.output_node()
    outputs, taps, ends = list(output.args[0]), [], {result for _, result in found}
    hidden = sum(
        spec.kind == OutputKind.BUFFER_MUTATION for spec in edge.graph_signature.output_specs
    )
    places = {node: index for index, node in enumerate(outputs) if index >= hidden}
    for tap, node in found:
        if quantize := _integer_result(node, ends):
            node, tap = (
                _dequantized(quantize, places),
                replace(tap, quantization=tuple(quantize.args[1:5])),
            )
        if node not in places:
            places[node] = len(outputs)
            outputs.append(node)
            edge.graph_signature.output_specs.append(
                OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None)
            )
        taps.append(replace(tap, output=places[node] - hidden))
    output.args = (tuple(outputs),)
    output.meta["val"] = [each.meta["val"] if isinstance(each, Node) else each for each in outputs]
    edge.graph_signature.__post_init__()
    edge.graph_module.recompile()
    return taps


def _drop_clones(edge: ExportedProgram) -> dict[Node, Node]:
    """XNNPACK drops a clone itself, and then refuses a delegate that returns both it and its original.

    A quantize node keeps its clone, so that the partitioner sees what it saw in the shipped program.
    """
    originals = {}
    for node in filter(_copies, list(edge.graph.nodes)):
        returned = any(user.op == "output" for user in node.users)
        if not returned and node.replace_all_uses_with(
            node.args[0], lambda user: not graph.converts(user)
        ):
            originals[node] = node.args[0]
            if not node.users:
                edge.graph.erase_node(node)
    return originals


def _copies(node: Node) -> bool:
    """Whether it only copies a float layer's result, in the same layout."""
    if operators.short_name(graph.target(node)) not in _COPIES:
        return False
    source = node.args[0]
    computed = source.op == "call_function" and not graph.converts(source)
    return computed and all(each.meta["val"].is_contiguous() for each in (node, source))


def _results(group: Sequence[Call], exits: dict[str, list[Node]]) -> list[Node]:
    """Quantization folds a batch norm into its conv, whose node then holds the batch norm's output."""
    for call in reversed(group):
        if call.node in exits or call.op not in _FOLDED:
            return exits.get(call.node, [])
    return []


def _pairs(wanted: list[Node], results: list[Node]) -> dict[Node, Node]:
    """A call's results in two graphs: in order if they agree throughout, or else those with a shape of their own."""

    def form(node: Node) -> tuple[Any, ...]:
        return graph.shape_of(node), node.meta["val"].is_floating_point()

    ours, theirs = list(map(form, wanted)), list(map(form, results))
    if ours == theirs:
        return dict(zip(wanted, results))
    return {
        n: results[theirs.index(f)]
        for n, f in zip(wanted, ours)
        if ours.count(f) == theirs.count(f) == 1
    }


def _writes_to_view(node: Node) -> bool:
    """Lowering rewrites such a call to return the whole tensor under the view."""
    return (
        _alias(node) is True
        and isinstance(node.args[0], Node)
        and _alias(node.args[0]) is False
        and (operators.short_name(graph.target(node.args[0])) not in operators.IDENTITIES)
    )


def _alias(node: Node) -> bool | None:
    """True for an in-place operator, False for a view, None for neither."""
    returns = getattr(getattr(node.target, "_schema", None), "returns", ())
    return returns[0].alias_info.is_write if returns and returns[0].alias_info else None


def _integer_result(node: Node, ends: set[Node]) -> Node | None:
    """The quantize node after a layer that may run in integers. Reading the float before it would undo that."""
    users = list(node.users)
    if not users or not all(map(graph.is_static_quantize, users)):
        return None
    pending, seen = list(node.all_input_nodes), set()
    while pending:
        source = pending.pop()
        if graph.converts(source):
            return users[0]
        if source not in ends and source not in seen:
            seen.add(source)
            pending += source.all_input_nodes
    return None


def _dequantized(quantize: Node, outputs: dict[Node, int]) -> Node:
    """A dequantize node that only the program's output reads."""
    existing = next(iter(quantize.users))
    for user in quantize.users:
        if user in outputs:
            return user
    with quantize.graph.inserting_after(quantize):
        return quantize.graph.node_copy(existing)


def rounded(value: torch.Tensor, quantization: Quantization) -> torch.Tensor:
    scale, zero_point, low, high = quantization
    return ((value * (1 / scale)).round_().add_(zero_point).clamp_(low, high) - zero_point) * scale


def overwrite(node: Node, value: torch.Tensor, runtime: torch.Tensor) -> torch.Tensor:
    """Make the graph go on from the runtime's tensor. Views keep their link to what they view."""
    if _alias(node) is True:
        return value.copy_(runtime)
    source = node.args[0] if "getitem" in graph.target(node) else node
    if (
        _alias(source) is False
        and value.dtype == source.args[0].meta["val"].dtype
        and torch.equal(value, runtime)
    ):
        return value
    return torch.empty_like(value).copy_(runtime)
