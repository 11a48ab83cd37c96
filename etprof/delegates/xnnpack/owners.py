"""Finds the model call behind each XNNPACK node, including nodes that have no debug handle."""

from collections import Counter, defaultdict

from etprof.delegates.reader import Partition
from etprof.delegates.xnnpack import names
from etprof.records.graph import Call

_LINEAR = ("linear", "addmm", "mm", "matmul")


def node_calls(partition: Partition) -> list[str]:
    """Return the id of the model call behind each node, or "" where that is not certain."""
    nodes = partition.instruction.nodes
    owners = [partition.links.call_of(node.handle) for node in nodes]
    for index, call in _rebuilt(partition, set(owners)).items():
        owners[index] = call

    producer = {index: node.producers[0] for index, node in enumerate(nodes) if node.producers}
    reader: dict[int, int] = {}
    for index, node in enumerate(nodes):
        for source in node.producers:
            reader.setdefault(source, index)

    def matrix_call(start: int, neighbour: dict[int, int]) -> str:
        index = neighbour.get(start)
        while index is not None and nodes[index].overhead:
            index = neighbour.get(index)
        return owners[index] if index is not None and nodes[index].kind in names.MATRIX else ""

    # Attribute the reshapes around a conv1d to that conv. Nodes that do real arithmetic are never
    # attributed to a neighbour.
    for index, node in enumerate(nodes):
        if node.handle is None and not node.overhead and node.kind in names.VANISHING:
            owners[index] = matrix_call(index, producer) or matrix_call(index, reader)
    # Attribute a transpose or a quantize to the node that reads it.
    for index in sorted(reader, reverse=True):
        if nodes[index].overhead in ("transpose", "quantize"):
            owners[index] = owners[reader[index]] or owners[index]
    for index, source in producer.items():
        if nodes[index].overhead and not owners[index]:
            owners[index] = owners[source]
    return owners


def _rebuilt(partition: Partition, placed: set[str]) -> dict[int, str]:
    """Map each node that a pass rebuilt without a debug handle to its call.

    A rebuilt node takes the position of its call's last node. So rebuilt nodes of one kind are in
    the same order as the calls that have no node, and the two are paired if their counts match.
    """
    nodes, links = partition.instruction.nodes, partition.links
    last_first = links.calls_of(reversed(links.instructions.get(partition.index, ())))
    calls = [partition.calls[call] for call in reversed(last_first)]
    readers = Counter(source for call in partition.calls.values() for source in call.inputs)
    hosts = {call.id for call in calls if _is_weighted(call) and readers[call.id] == 1}

    expected = defaultdict(list)
    for call in calls:
        if call.id not in placed and not call.constant:
            for kind in _rebuilt_as(call, hosts):
                expected[kind].append(call.id)
    found: dict[int, str] = {}
    for kind, ids in expected.items():
        lost = [i for i, node in enumerate(nodes) if node.kind == kind and node.handle is None]
        if len(lost) == len(ids):
            found |= dict(zip(lost, ids))
    return found


def _rebuilt_as(call: Call, hosts: set[str]) -> tuple[str, ...]:
    """Return the node kinds that a pass rebuilds `call` as. `hosts` can absorb a batch norm."""
    # the linear was decomposed: its weight is computed, or `to_edge` split it
    if call.op in _LINEAR:
        return ("FullyConnected",)
    if call.op == "silu":  # an fp16 silu is split into two nodes
        return ("Sigmoid", "Multiply")
    if "batch_norm" in call.op and hosts.isdisjoint(call.inputs):
        return ("FullyConnected",) if len(call.shape or ()) == 2 else ("DepthwiseConv2d",)
    return ()


def _is_weighted(call: Call) -> bool:
    return call.op in _LINEAR or call.op.startswith("conv")
