"""Embeddings with int8 or int4 weights, on ExecuTorch's own quantized kernels."""

import torch
from torch import Tensor
from torch.fx import Node

from etprof.lowering.rewrites import editing, writes
from etprof.records.recipe import EMBEDDING_BITS
from etprof.upstream import private

OPTION, BITS = EMBEDDING_BITS, (8, 4)
_GROUP_SIZE = 32  # of int4. In int8 a whole row has one scale


def quantize(nodes: list[Node], bits: int) -> int | None:
    """Change those of `nodes` that look up rows of a fixed table of floats.

    Returns the fewest bits that a table got, or None if there is no such table.
    """
    private.register_quantized_embeddings()

    tables: dict[str, tuple[Node, Node]] = {}  # by weight, its levels and their scales
    given_bits = set()
    changing = writes.written(nodes[0].graph) if nodes else set()
    for node in filter(_is_lookup, nodes):
        weight, indices = node.args[:2]
        if weight in changing:
            continue
        if weight.target not in tables:
            table = editing.weight_of(weight)
            levels, scales = _round(table.detach().float(), bits)
            given_bits.add(4 if levels.dtype == torch.uint8 else 8)
            tables[weight.target] = (
                editing.add_constant(node, levels),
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
    """The levels and their scales. A table whose width int4's groups do not divide takes int8."""
    rows, width = table.shape
    is_packed = bits == 4 and width % _GROUP_SIZE == 0
    groups = table.reshape(rows, -1, _GROUP_SIZE if is_packed else width)
    highest = 7 if is_packed else 127
    scales = (groups.abs().amax(-1) / highest).clamp(min=torch.finfo(torch.float32).tiny)
    levels = (groups / scales[..., None]).round_().reshape(rows, width).to(torch.int8)
    if not is_packed:
        return levels, scales
    nibbles = (levels + 8).to(torch.uint8)
    return nibbles[:, 0::2] * 16 + nibbles[:, 1::2], scales


def look_up(levels: Tensor, scales: Tensor, indices: Tensor, dtype: torch.dtype) -> Tensor:
    operators = torch.ops.quantized_decomposed
    indices = indices.long()  # the kernels take no other kind
    if levels.dtype == torch.uint8:
        return operators.embedding_4bit.dtype(levels, scales, None, -8, 7, indices, dtype=dtype)
    return operators.embedding_byte.dtype(levels, scales, None, -128, 127, indices, dtype=dtype)
