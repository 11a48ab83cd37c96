"""Parses the operator list (Vulkan's "chain") in a Vulkan delegate's blob.

Field positions follow backends/vulkan/serialization/schema.fbs.
"""

import math
import struct

from etprof.formats.flatbuffer import Table
from etprof.records.program import Blob, DelegateNode

_TENSOR, _VALUE_LIST = 5, 9  # members of the union GraphTypes
# Kinds of overhead that the backend's passes add, by operator name prefix.
_OVERHEAD = {
    "prepack": "prepack",  # runs once, at load time
    "clone": "layout",  # the model's own clones are removed
    "quantize": "quantize",
    "choose_qparams": "quantize",
    "dequantize": "dequantize",
}


def read_blob(blob: memoryview) -> Blob:
    """Parse the blob. The node id in a shader's event is an index into the returned nodes."""
    if blob[4:8] != b"VH00":
        return Blob(len(blob))
    start, size, _, weight_bytes = struct.unpack_from("<IIIQ", blob, 10)
    graph = Table.at_offset(blob[start : start + size])
    keys = {constant.text(2) for constant in graph.tables(5)} - {""}

    values = graph.tables(2)
    writers: dict[int, int] = {}  # maps a value id to the index of the node that writes it
    nodes: list[DelegateNode] = []
    for operator in graph.tables(1):
        *arguments, result = operator.numbers(2, "i")
        read = [member for argument in arguments for member in _members(values, argument)]
        producers = tuple(dict.fromkeys(writers[each] for each in read if each in writers))
        written = _members(values, result)
        elements = _elements(values[written[0]]) if written else 0
        name = operator.text(1)
        nodes.append(DelegateNode(name, None, producers, overhead_of(name), elements=elements))
        writers |= dict.fromkeys(written, len(nodes) - 1)
    return Blob(weight_bytes, tuple(nodes), keys=keys)


def op_of(name: str) -> str:
    """Return an operator's short name, such as "softmax" for "aten._softmax.default"."""
    namespace, *rest = name.split(".")
    return (rest[0] if rest else namespace).strip("_")


def overhead_of(name: str) -> str:
    op = op_of(name).removeprefix("q8ta_")
    return next((kind for start, kind in _OVERHEAD.items() if op.startswith(start)), "")


def _members(values: list[Table], index: int) -> tuple[int, ...]:
    value = values[index]
    return value.table(1).numbers(0, "i") if value.number(0, "B") == _VALUE_LIST else (index,)


def _elements(value: Table) -> int:
    return math.prod(value.table(1).numbers(1, "I")) if value.number(0, "B") == _TENSOR else 0
