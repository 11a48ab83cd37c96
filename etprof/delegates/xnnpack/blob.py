"""Parses the graph in an XNNPACK delegate's blob.

Field positions follow backends/xnnpack/serialization/schema.fbs.
"""

import math
import struct

from etprof.delegates.xnnpack.names import MATRIX
from etprof.formats.flatbuffer import Table
from etprof.records.program import Blob, DelegateNode

_INSERTED = 65535  # the debug handle of a node that the backend's own passes made
_QUANTIZED = {3, 4, 9, 11}  # the activation datatypes qint8, quint8, qdint8 and qpint8
_FLOAT = {1, 2, 13, 14}
_HALF = {2, 14}  # fp16 and bf16
_QUANTIZED_VALUE = 2  # the member of XValueUnion that wraps a plain tensor
_EXTERNAL_OUTPUT = 2

# The members of XNodeUnion in order, each with the fields that hold its inputs and its output.
_UNARY, _BINARY, _CONV, _POOL = ((0,), 1), ((0, 1), 2), ((15, 16), 18), ((10,), 11)
_FIELDS = {
    "Add": _BINARY, "FullyConnected": ((0, 1), 3), "Softmax": _UNARY, "Sigmoid": _UNARY,
    "StaticTranspose": ((2,), 3), "Clamp": _UNARY, "Conv2d": _CONV, "Div": _BINARY,
    "StaticResizeBilinear2D": ((2,), 3), "StaticConstantPad": ((3,), 4), "AvgPooling2d": _POOL,
    "Minimum": _BINARY, "DepthwiseConv2d": _CONV, "MaxPooling2d": _POOL, "Multiply": _BINARY,
    "Subtract": _BINARY, "Floor": _UNARY, "Convert": _UNARY, "GlobalAvgPooling2d": _UNARY,
    "StaticReshape": ((2,), 3), "ArgMaxPooling2d": ((6,), 7), "SquareRoot": _UNARY,
    "Ceiling": _UNARY, "Hardswish": _UNARY, "LeakyReLU": ((1,), 2), "Maximum": _BINARY,
    "Negate": _UNARY, "Square": _UNARY, "ELU": ((1,), 2), "Abs": _UNARY, "PReLU": _BINARY,
    "Concatenate2": ((1, 2), 5), "Concatenate3": ((1, 2, 3), 5), "Concatenate4": ((1, 2, 3, 4), 5),
    "StaticSlice": ((3,), 4), "ScaledDotProductAttention": ((0, 1, 2), 5),
    "BatchMatrixMultiply": _BINARY, "Concatenate5": ((1, 2, 3, 4, 7), 5), "ConvTranspose2d": _CONV,
    "ReciprocalSquareRoot": _UNARY, "Log": _UNARY, "Gelu": _UNARY, "Tanh": _UNARY, "Exp": _UNARY,
    "Sin": _UNARY, "Copy": _UNARY, "Cos": _UNARY, "ApproxGelu": _UNARY,
}  # fmt: skip
KINDS = dict(enumerate(_FIELDS, 1))


def read_blob(blob: memoryview) -> Blob:
    weight_bytes = 0
    if blob[4:8] == b"XH00":
        start, size, _, weight_bytes = struct.unpack_from("<IIIQ", blob, 10)
        blob = blob[start : start + size]
    graph = Table.at_offset(blob)
    keys = {entry.text(2) for entry in graph.tables(8)} - {""}
    return Blob(weight_bytes, _nodes(graph), keys=keys)


def _nodes(graph: Table) -> tuple[DelegateNode, ...]:
    tensors = {}
    for value in graph.tables(2):
        tensor = value.table(1)
        if value.number(0, "B") == _QUANTIZED_VALUE:
            tensor = tensor.table(0)
        tensors[tensor.number(6, "I")] = tensor
    # A constant is converted once, on loading, so only the other fp16 tensors matter to a run.
    halves = {
        number
        for number, tensor in tensors.items()
        if tensor.number(0, "h") in _HALF and not tensor.number(3, "I")
    }

    nodes: list[DelegateNode] = []
    writers: dict[int, int] = {}  # maps a tensor id to the index of the node that writes it
    for node in graph.tables(1):
        kind, handle = KINDS.get(node.number(0, "B")), node.number(2, "I")
        if handle == _INSERTED:
            handle = None
        if kind is None:
            nodes.append(DelegateNode("Unknown", handle))
            continue
        input_fields, output_field = _FIELDS[kind]
        inputs = [node.table(1).number(field, "I") for field in input_fields]
        output = node.table(1).number(output_field, "I")
        datatypes = [tensors[each].number(0, "h") for each in inputs]
        result = tensors[output]

        overhead = ""
        if kind == "StaticTranspose" and handle is None:
            overhead = "transpose"
        elif kind == "Convert" and result.number(0, "h") in _QUANTIZED:
            overhead = "quantize"
        elif kind == "Convert" and datatypes[0] in _QUANTIZED:
            overhead = "dequantize"
        is_external = result.number(5, "I") & _EXTERNAL_OUTPUT
        nodes.append(
            DelegateNode(
                kind,
                handle,
                producers=tuple(writers[each] for each in inputs if each in writers),
                overhead=overhead,
                clamps=bool(node.optional(3)),
                argument=result.number(4, "I") if is_external else None,
                elements=math.prod(result.numbers(2, "I")),
                integer=kind in MATRIX and not _FLOAT.issuperset(datatypes),
                half_inputs=tuple(each for each in inputs if each in halves),
                half_output=output if output in halves else None,
            )
        )
        writers[output] = len(nodes) - 1
    return tuple(nodes)
