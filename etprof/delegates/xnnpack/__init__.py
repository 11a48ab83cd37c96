"""XNNPACK, whose blob is a graph, and whose events are that graph's kernels."""

from collections.abc import Sequence
from dataclasses import replace

from etprof.delegates.reader import DelegateReader, Kernel, Partition
from etprof.delegates.xnnpack import alignment, names
from etprof.delegates.xnnpack.blob import read_blob
from etprof.records.graph import Call, Links
from etprof.records.measurement import Event
from etprof.records.program import DelegateNode, Instruction

_MISFIT = "An XNNPACK delegate's kernels do not fit its graph, so they are left unmatched."
_FLOAT_WEIGHTS = (
    "XNNPACK stores the weights of convolutions as float32, "
    "so fp16 does not shrink them in the .pte."
)


class XnnpackReader(DelegateReader):
    backend = "xnnpack"
    title = "XNNPACK"
    tick_ms = 0.001
    makes_up_starts = True
    edge_ops = names.EDGE_OPS

    read_blob = staticmethod(read_blob)
    is_matrix = staticmethod(names.is_matrix)
    is_integer = staticmethod(names.is_integer)

    def recognizes(self, event: str) -> bool:
        return " (N" in event  # a layout follows the name, as in "Add (ND)"

    def kernel_events(self, events: list[Event]) -> list[Event]:
        return events  # none holds another, whatever their made-up starts suggest

    def kernels(self, partition: Partition) -> list[Kernel]:
        """Tie a kernel to a call only if every node that it may be means the same."""
        nodes, events = partition.instruction.nodes, partition.events
        kernels = [
            Kernel(event, event.name, names.family(event.name), self.backend) for event in events
        ]
        if not nodes:
            return kernels
        candidates = alignment.align([event.name for event in events], nodes)
        if candidates is None:
            return [replace(kernel, note=_MISFIT) for kernel in kernels]

        owners = self.node_calls(nodes, partition.links)
        for index, choices in enumerate(candidates):
            known = sorted(choice for choice in choices if choice is not None)
            meanings = {nodes[choice].overhead or owners[choice] for choice in known}
            if len(meanings) != 1 or None in choices:
                continue
            overhead, owner = nodes[known[0]].overhead, owners[known[0]]
            if overhead:
                kernels[index] = replace(kernels[index], overhead=overhead, near=owner)
            elif owner:
                kernels[index] = replace(kernels[index], calls=(owner,))
        return kernels

    def node_calls(self, nodes: Sequence[DelegateNode], links: Links) -> list[str]:
        """A node that the backend inserted takes its neighbour's call."""
        owners = super().node_calls(nodes, links)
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

        # The reshapes around a conv1d serve that conv.
        for index, node in enumerate(nodes):
            if node.handle is None and not node.overhead:
                owners[index] = matrix_call(index, producer) or matrix_call(index, reader)
        # A transpose or a quantize serves the node that reads it.
        for index in sorted(reader, reverse=True):
            if nodes[index].overhead in ("transpose", "quantize"):
                owners[index] = owners[reader[index]] or owners[index]
        for index, source in producer.items():
            if nodes[index].overhead and not owners[index]:
                owners[index] = owners[source]
        return owners

    def fits(self, events: Sequence[str], instruction: Instruction) -> bool:
        return alignment.fits(events, instruction.nodes)

    def shortfall(self, recipe: str, calls: Sequence[Call]) -> str:
        convolves = any(call.op.startswith("conv") and call.precision for call in calls)
        return _FLOAT_WEIGHTS if recipe == "fp16" and convolves else ""
