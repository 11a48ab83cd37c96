"""Embeddings with int8 or int4 weights, on ExecuTorch's own quantized kernels."""

import torch
from torch import Tensor
from torch.fx import Node

from etprof.lowering.rewrites import editing, writes
from etprof.upstream import private

_GROUP_SIZE = 32  # how many int4 weights share a scale. In int8, a whole row shares one


def quantize(nodes: list[Node], bits: int) -> int | None:
    """Quantize the embeddings among `nodes` whose tables are floats that the model never writes.

    Returns the fewest bits that a table got, or None if no table was quantized.
    """
    private.register_quantized_embeddings()

    tables: dict[str, tuple[Node, Node]] = {}  # by the weight's name: its integers and scales
    given_bits = set()
    written = writes.written(nodes[0].graph) if nodes else set()
    for node in filter(_is_lookup, nodes):
        weight, indices = node.args[:2]
        if weight in written:
            continue
        if weight.target not in tables:
            table = editing.weight_of(weight)
            integers, scales = _round(table.detach().float(), bits)
            given_bits.add(4 if integers.dtype == torch.uint8 else 8)
            tables[weight.target] = (
                editing.add_constant(node, integers),
                editing.add_constant(node, scales),
            )
        editing.redirect(
            node, look_up, *tables[weight.target], indices, editing.value_of(node).dtype
        )
    return min(given_bits, default=None)


def _is_lookup(node: Node) -> bool:
    if node.target is not torch.ops.aten.embedding.default or not editing.is_float(node):
        return False
    return node.args[0].op == "get_attr"


def _round(table: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Return integers and scales. A width that is no multiple of the group size gets int8."""
    rows, width = table.shape
    is_packed = bits == 4 and width % _GROUP_SIZE == 0
    groups = table.reshape(rows, -1, _GROUP_SIZE if is_packed else width)
    highest = 7 if is_packed else 127
    scales = (groups.abs().amax(-1) / highest).clamp(min=torch.finfo(torch.float32).tiny)
    integers = (groups / scales[..., None]).round_().reshape(rows, width).to(torch.int8)
    if not is_packed:
        return integers, scales
    nibbles = (integers + 8).to(torch.uint8)
    return nibbles[:, 0::2] * 16 + nibbles[:, 1::2], scales


def look_up(integers: Tensor, scales: Tensor, indices: Tensor, dtype: torch.dtype) -> Tensor:
    operators = torch.ops.quantized_decomposed
    indices = indices.long()  # the kernels take only int64 indices
    if integers.dtype == torch.uint8:
        return operators.embedding_4bit.dtype(integers, scales, None, -8, 7, indices, dtype=dtype)
    return operators.embedding_byte.dtype(integers, scales, None, -128, 127, indices, dtype=dtype)
