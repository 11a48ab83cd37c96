"""The reader for XNNPACK. Its blob holds a graph, and its events are that graph's kernels."""

import re
from collections.abc import Sequence
from dataclasses import replace

from etprof.delegates.reader import DelegateReader, Kernel, Partition
from etprof.delegates.xnnpack import advice, names, order, owners
from etprof.delegates.xnnpack.blob import read_blob
from etprof.records.graph import Call
from etprof.records.number_format import Format
from etprof.records.program import Instruction, Library

_KERNELS_DO_NOT_FIT = (
    "An XNNPACK delegate's kernels do not fit its graph, so they are left unmatched."
)
_FLOAT_WEIGHTS = (
    "XNNPACK stores the weights of convolutions as float32, "
    "so fp16 does not shrink them in the .pte."
)


class XnnpackReader(DelegateReader):
    backend = "xnnpack"
    library = Library("xnnpack_backend", "backend_xnnpack")
    has_int8_matmul = False  # its partitioner takes `bmm` only in float
    title = "XNNPACK"
    tick_ms = 0.001
    makes_up_starts = True
    traces_cheaply = True
    is_built = True
    edge_ops = names.EDGE_OPS
    lowering_advice = advice.LOWERING
    rewrites = advice.REWRITES
    leaves_layers_out = True
    scales_each_token = True

    read_blob = staticmethod(read_blob)
    node_calls = staticmethod(owners.node_calls)
    is_matrix = staticmethod(names.is_matrix)
    likely_rewrite = staticmethod(advice.likely_rewrite)
    is_integer = staticmethod(names.is_integer)

    def recognizes(self, event: str) -> bool:
        return " (N" in event  # a layout follows the name, as in "Add (ND)"

    def kernels(self, partition: Partition) -> list[Kernel]:
        """Attribute a kernel to a call only if all of its candidate nodes agree on that call."""
        nodes, events = partition.instruction.nodes, partition.events
        kernels = [
            Kernel(event, event.name, names.family(event.name), self.backend) for event in events
        ]
        if not nodes:
            return kernels
        choices = order.match([event.name for event in events], nodes)
        if choices is None:
            return [replace(kernel, note=_KERNELS_DO_NOT_FIT) for kernel in kernels]

        calls = self.node_calls(partition)
        for index, steps in enumerate(choices):
            known = [step for step in steps if step]
            meanings = {step.node.overhead or calls[step.origin] for step in known}
            if len(meanings) != 1 or None in steps:
                continue
            node, origin = min(known, key=lambda step: step.origin)
            if node.overhead:
                kernels[index] = replace(kernels[index], overhead=node.overhead, near=calls[origin])
            elif calls[origin]:
                kernels[index] = replace(kernels[index], calls=(calls[origin],))
        return kernels

    def fits(self, events: Sequence[str], instruction: Instruction) -> bool:
        return order.fits(events, instruction.nodes)

    def failed_handle(self, message: str) -> int | None:
        """XNNCompiler.cpp's error message gives the debug handle of the node that failed."""
        found = re.search(r"Failed to create .*?[Nn]ode (\d+)", message)
        return int(found[1]) if found else None

    def shortfall(self, number_format: Format, calls: Sequence[Call]) -> str:
        convolves = any(call.op.startswith("conv") and call.precision for call in calls)
        return _FLOAT_WEIGHTS if number_format.is_float16 and convolves else ""
