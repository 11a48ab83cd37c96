"""The graph in an XNNPACK delegate's blob. Field positions follow backends/xnnpack/serialization/schema.fbs."""

import math
import struct

from etprof.formats.flatbuffer import Table
from etprof.records.program import DelegateNode

_INSERTED = 65535  # the debug handle of a node that the backend's own passes made
_QUANTIZED = {3, 4, 9, 11}  # the activation datatypes qint8, quint8, qdint8 and qpint8
_FLOAT = {1, 2, 13, 14}
_EXTERNAL_OUTPUT = 2

# The members of XNodeUnion in order, each with the fields that hold its inputs and its output.
_UNARY, _BINARY, _CONV, _POOL = ((0,), 1), ((0, 1), 2), ((15, 16), 18), ((10,), 11)
_KINDS = [
    ("Add", _BINARY), ("FullyConnected", ((0, 1), 3)), ("Softmax", _UNARY), ("Sigmoid", _UNARY),
    ("StaticTranspose", ((2,), 3)), ("Clamp", _UNARY), ("Conv2d", _CONV), ("Div", _BINARY),
    ("StaticResizeBilinear2D", ((2,), 3)), ("StaticConstantPad", ((3,), 4)), ("AvgPooling2d", _POOL),
    ("Minimum", _BINARY), ("DepthwiseConv2d", _CONV), ("MaxPooling2d", _POOL), ("Multiply", _BINARY),
    ("Subtract", _BINARY), ("Floor", _UNARY), ("Convert", _UNARY), ("GlobalAvgPooling2d", _UNARY),
    ("StaticReshape", ((2,), 3)), ("ArgMaxPooling2d", ((6,), 7)), ("SquareRoot", _UNARY), ("Ceiling", _UNARY),
    ("Hardswish", _UNARY), ("LeakyReLU", ((1,), 2)), ("Maximum", _BINARY), ("Negate", _UNARY), ("Square", _UNARY),
    ("ELU", ((1,), 2)), ("Abs", _UNARY), ("PReLU", _BINARY), ("Concatenate2", ((1, 2), 5)),
    ("Concatenate3", ((1, 2, 3), 5)), ("Concatenate4", ((1, 2, 3, 4), 5)), ("StaticSlice", ((3,), 4)),
    ("ScaledDotProductAttention", ((0, 1, 2), 5)), ("BatchMatrixMultiply", _BINARY),
    ("Concatenate5", ((1, 2, 3, 4, 7), 5)), ("ConvTranspose2d", _CONV), ("ReciprocalSquareRoot", _UNARY),
    ("Log", _UNARY), ("Gelu", _UNARY), ("Tanh", _UNARY), ("Exp", _UNARY), ("Sin", _UNARY), ("Copy", _UNARY),
    ("Cos", _UNARY), ("ApproxGelu", _UNARY),
]  # fmt: skip
KINDS = tuple(kind for kind, _ in _KINDS)


def read(blob: memoryview) -> tuple[tuple[DelegateNode, ...], set[str], int]:
    """The nodes in order, the keys of the weights that lie outside the blob, and the bytes of those inside."""
    inline = 0
    if blob[4:8] == b"XH00":
        start, size, _, inline = struct.unpack_from("<IIIQ", blob, 10)
        blob = blob[start : start + size]
    graph = Table.at_offset(blob)
    tensors = (
        v.table(1).table(0) if v.number(0, "B") == 2 else v.table(1) for v in graph.tables(2)
    )
    values = {tensor.number(6, "I"): tensor for tensor in tensors}

    nodes: list[DelegateNode] = []
    writers: dict[int, int] = {}
    for node in graph.tables(1):
        code, stated = node.number(0, "B"), node.number(2, "I")
        handle = None if stated == _INSERTED else stated
        if not 0 < code <= len(_KINDS):
            nodes.append(DelegateNode("Unknown", handle))
            continue
        (kind, (input_fields, output_field)), body = _KINDS[code - 1], node.table(1)
        inputs, output = (
            [body.number(field, "I") for field in input_fields],
            body.number(output_field, "I"),
        )
        result, overhead = values[output], ""
        if kind == "StaticTranspose" and handle is None:
            overhead = "transpose"
        elif kind == "Convert" and result.number(0, "h") in _QUANTIZED:
            overhead = "quantize"
        elif kind == "Convert" and values[inputs[0]].number(0, "h") in _QUANTIZED:
            overhead = "dequantize"
        producers = tuple(writers[value] for value in inputs if value in writers)
        argument = result.number(4, "I") if result.number(5, "I") & _EXTERNAL_OUTPUT else None
        writers[output] = len(nodes)
        elements = math.prod(result.numbers(2, "I"))
        matrix = kind.endswith(("Conv2d", "ConvTranspose2d", "FullyConnected", "MatrixMultiply"))
        integer = matrix and any(values[value].number(0, "h") not in _FLOAT for value in inputs)
        clamps = bool(node.optional(3))
        nodes.append(
            DelegateNode(kind, handle, producers, overhead, clamps, argument, elements, integer)
        )
    return tuple(nodes), {entry.text(2) for entry in graph.tables(8)} - {""}, inline
