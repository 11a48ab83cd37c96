"""The call behind each node of an XNNPACK graph. The backend's own passes leave some no handle."""

from collections import Counter, defaultdict

from etprof.delegates.reader import Partition
from etprof.delegates.xnnpack import names
from etprof.records.graph import Call

_LINEAR = ("linear", "addmm", "mm", "matmul")


def node_calls(partition: Partition) -> list[str]:
    """The call of each node, or "" where that is not certain."""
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

    # The reshapes around a conv1d serve that conv. A node that computes is never a neighbour's.
    for index, node in enumerate(nodes):
        if node.handle is None and not node.overhead and node.kind in names.VANISHING:
            owners[index] = matrix_call(index, producer) or matrix_call(index, reader)
    # A transpose or a quantize serves the node that reads it.
    for index in sorted(reader, reverse=True):
        if nodes[index].overhead in ("transpose", "quantize"):
            owners[index] = owners[reader[index]] or owners[index]
    for index, source in producer.items():
        if nodes[index].overhead and not owners[index]:
            owners[index] = owners[source]
    return owners


def _rebuilt(partition: Partition, placed: set[str]) -> dict[int, str]:
    """By node, the call of each node that a pass built anew, with no handle.

    Such a node stands where its call's last part stood. So the nodes of one kind come in the order
    of the calls that are left with no node, and they are paired if there are as many of each.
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
    """The kinds of node that a pass makes of a call. `hosts` can take in a batch norm."""
    if call.op in _LINEAR:  # it came in parts: its weight is computed, or `to_edge` split it
        return ("FullyConnected",)
    if call.op == "silu":  # in fp16
        return ("Sigmoid", "Multiply")
    if "batch_norm" in call.op and hosts.isdisjoint(call.inputs):
        return ("FullyConnected",) if len(call.shape or ()) == 2 else ("DepthwiseConv2d",)
    return ()


def _is_weighted(call: Call) -> bool:
    return call.op in _LINEAR or call.op.startswith("conv")
