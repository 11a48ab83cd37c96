"""Finds the tensors that a graph writes to, directly or through a view.

A rewrite or a recipe that copies a weight must not copy one of these: the copy would keep its first
value while the model's tensor changes. When in doubt, a tensor counts as written.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable

import torch
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from etprof.lowering.rewrites import editing
from etprof.model import graph as graphs
from etprof.upstream.graphs import schema

# These can return an input or a view of it, though their schemas do not say so.
_UNMARKED_VIEWS = (
    "atleast_",
    "broadcast_tensors",
    "cartesian_prod",
    "conj_physical",
    "dropout",
    "einsum",
    "meshgrid",
    "sum_to_size",
    "to_dense",
    "type_as",
    "unsafe_",
)


def written(graph: Graph) -> set[Node]:
    """The nodes whose memory some call writes to, in this graph or in a subgraph of it."""
    groups = aliases(graph)
    found: set[Node] = set()
    for node in graph.nodes:
        for target in written_by(node):
            found |= groups[target]
    return found


def written_indirectly(graph: Graph) -> set[Node]:
    """The nodes whose memory gets a write that matters beyond the writing call's own result.

    That is a write to a weight or an input, or one that is later read through another view. A
    ResNet's `out += x` is neither.
    """
    groups = aliases(graph)
    order = {node: position for position, node in enumerate(graph.nodes)}

    def outlives(alias: Node, writer: Node) -> bool:
        if alias.op in ("get_attr", "placeholder"):
            return True
        is_read_later = any(order[reader] > order[writer] for reader in alias.users)
        return order[alias] < order[writer] and is_read_later

    found: set[Node] = set()
    for node in graph.nodes:
        for target in written_by(node):
            if any(outlives(alias, node) for alias in groups[target]):
                found |= groups[target]
    return found


def aliases(graph: Graph) -> dict[Node, set[Node]]:
    """For each node, all the nodes that may share memory with it, and itself."""
    groups = {node: {node} for node in graph.nodes}

    def join(one: Node, other: Node) -> None:
        smaller, larger = sorted((groups[one], groups[other]), key=len)
        if smaller is not larger:
            larger |= smaller
            groups.update(dict.fromkeys(smaller, larger))

    nodes_by_memory = defaultdict(list)
    for node in graph.nodes:
        if node.op == "get_attr":
            nodes_by_memory[_memory_of_weight(node)].append(node)
        for source in aliased_inputs(node):
            join(node, source)
    for first, *others in nodes_by_memory.values():
        for other in others:
            join(first, other)
    return groups


def _memory_of_weight(node: Node) -> Hashable:
    weight = editing.weight_of(node)
    if graphs.is_plain_tensor(weight) and weight.layout == torch.strided:
        return StorageWeakRef(weight.untyped_storage())
    return id(weight)


def written_by(node: Node) -> list[Node]:
    """The arguments that the call changes in place."""
    if node.op != "call_function":
        return []
    targets = []
    for branch in graphs.branches(node):
        targets += _operands_among(node, branch.graph, written(branch.graph))
    if schema(node):
        given = editing.arguments(node)
        for argument in schema(node).arguments:
            if argument.alias_info and argument.alias_info.is_write:
                targets += _nodes_in(given[argument.name])
        # A batch or instance norm updates its statistics, though its schema does not say so.
        if given.get("training") or given.get("use_input_stats"):
            targets += _nodes_in([given.get("running_mean"), given.get("running_var")])
    return targets


def aliased_inputs(node: Node) -> list[Node]:
    """The arguments whose memory the call's result may share."""
    if node.op != "call_function":
        return []
    if branches := graphs.branches(node):
        sources = []
        for branch in branches:
            groups = aliases(branch.graph)
            results = branch.graph.output_node().all_input_nodes
            returned = set().union(*(groups[result] for result in results))
            sources += _operands_among(node, branch.graph, returned)
        return sources
    if node.target is operator.getitem or not schema(node):
        return node.all_input_nodes[:1]
    signature = schema(node)
    if signature.name == "aten::set_" or any(name in signature.name for name in _UNMARKED_VIEWS):
        return node.all_input_nodes
    if not any(result.alias_info for result in signature.returns):
        return []
    given = editing.arguments(node)
    return _nodes_in([given[each.name] for each in signature.arguments if each.alias_info])


def _operands_among(node: Node, branch: Graph, inner_nodes: set[Node]) -> list[Node]:
    """The arguments of a higher-order call whose placeholders in `branch` are in `inner_nodes`."""
    placeholders = branch.find_nodes(op="placeholder")
    subgraphs = graphs.branches(node)
    operands = [
        each
        for each in _nodes_in((node.args, node.kwargs))
        if each.op != "get_attr" or not any(editing.weight_of(each) is sub for sub in subgraphs)
    ]
    if len(operands) == len(placeholders):
        return [outer for outer, inner in zip(operands, placeholders) if inner in inner_nodes]
    return operands if inner_nodes.intersection(placeholders) else []


def _nodes_in(arguments: object) -> list[Node]:
    found: list[Node] = []
    torch.fx.map_arg(arguments, found.append)
    return found
