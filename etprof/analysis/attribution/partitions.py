"""Facts about a program's delegate partitions that are known without running it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from etprof.analysis import operators
from etprof.delegates import backend_of_operator, reader_for
from etprof.records.graph import EdgeNode, GraphNode, Lowering
from etprof.records.program import PORTABLE, Method

ByHandle = dict[int | None, list[GraphNode]]


def nodes_by_handle(nodes: Iterable[GraphNode]) -> ByHandle:
    """Group nodes by debug handle. An unknown handle gives an empty list."""
    by_handle: ByHandle = defaultdict(list)
    for node in nodes:
        by_handle[node.handle].append(node)
    return by_handle


def figures(method: Method | None) -> dict[str, int]:
    """Return the summary's entries on partitions, or nothing for a program with no delegates."""
    partitions = sum(each.delegated for each in method.instructions) if method else 0
    if not method or not partitions:
        return {}
    return {"partitions": partitions, "crossing_bytes": _crossing_bytes(method)}


def _crossing_bytes(method: Method) -> int:
    """Return the total size of the tensors passed between a delegate and another instruction.

    A tensor counts once, however many instructions read it. The method's inputs do not count.
    """
    steps = method.instructions
    sizes: dict[tuple[int, int], int] = defaultdict(int)
    for tensor in method.tensors:
        if tensor.argument is not None:
            sizes[tensor.first, tensor.argument] += tensor.bytes

    crossing = set()
    for step in steps:
        for source in step.reads:
            while source not in sizes and steps[source[0]].reads:  # a view of another tensor
                source = steps[source[0]].reads[0]
            if step.delegated or steps[source[0]].delegated:
                crossing.add(source)
    return sum(sizes.get(source, 0) for source in crossing)


def float16_delegates(lowering: Lowering) -> list[int]:
    """Return the instructions whose delegate computes a float32 graph in float16."""
    return [
        index
        for index, name in lowering.delegates.items()
        if reader_for(name).computes_in_half(lowering.delegate_events.get(index, {}))
    ]


def library_operators(lowering: Lowering) -> dict[int, tuple[str, ...]]:
    """Return each instruction's operators that run in a backend's kernel library."""
    by_handle = nodes_by_handle(
        node for node in lowering.edge if backend_of_operator(node.target) != PORTABLE
    )
    found = {
        index: tuple(node.target for handle in handles for node in by_handle[handle])
        for index, handles in lowering.instructions.items()
        if index not in lowering.delegates
    }
    return {index: targets for index, targets in found.items() if targets}


def edge_nodes(lowering: Lowering, calls: Mapping[int, str]) -> dict[int, tuple[EdgeNode, ...]]:
    """Return the graph of each partition whose reader needs it. `calls` maps handles to calls."""
    wanted = [i for i, name in lowering.delegates.items() if reader_for(name).needs_edge_nodes]
    if not wanted:
        return {}
    # An ETRecord may contain the graph both before and after its passes. The later one is the one
    # that was partitioned.
    stage = _stage(lowering.edge[-1]) if lowering.edge else ""
    nodes = [node for node in lowering.edge if _stage(node) == stage]
    by_name = {node.name: node for node in nodes}
    by_handle = nodes_by_handle(
        node
        for node in nodes
        if node.target not in ("input", "weight") and not operators.conversion(node.target)
    )

    graphs = {}
    for index in wanted:
        handles = dict.fromkeys(lowering.instructions.get(index, ()))
        members = [node for handle in handles for node in by_handle[handle]]
        graphs[index] = _as_edge_nodes(members, by_name, calls)
    return graphs


def _stage(node: GraphNode) -> str:
    return node.name.rpartition(":")[0]


def _as_edge_nodes(
    members: list[GraphNode], by_name: Mapping[str, GraphNode], calls: Mapping[int, str]
) -> tuple[EdgeNode, ...]:
    places: dict[str, int] = {}
    found: list[EdgeNode] = []
    for node in members:
        sources = [_before_conversions(name, by_name) for name in node.inputs]
        producers = tuple(dict.fromkeys(places[name] for name in sources if name in places))
        own_name = node.name.rpartition(":")[2].rpartition("/")[2]
        call = "" if node.handle is None else calls.get(node.handle, "")
        shape = None if node.formulas else node.shape
        places[node.name] = len(found)
        found.append(EdgeNode(own_name, node.target, call, shape, producers))
    return tuple(found)


def _before_conversions(name: str, by_name: Mapping[str, GraphNode]) -> str:
    while name in by_name and by_name[name].inputs and operators.conversion(by_name[name].target):
        name = by_name[name].inputs[0]
    return name
