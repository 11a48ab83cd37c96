"""Embeddings with int8 or int4 weights, on ExecuTorch's own quantized kernels."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Graph, Node

from etprof.lowering.rewrites import editing, writes
from etprof.upstream import private

GROUP_SIZE = 32  # how many int4 weights share a scale. In int8, a whole row shares one


def quantize(fx_graph: Graph, bits_of: Callable[[Node], int | None]) -> dict[Node, int]:
    """Quantize the embeddings that `bits_of` gives bits for, unless the model writes to the table.

    Returns the bits that each of them got.
    """
    lookups = [node for node in fx_graph.nodes if _is_lookup(node) and bits_of(node)]
    if not lookups:
        return {}
    private.register_quantized_embeddings()

    # The integers and scales of each table, by the weight's name and the bits asked for.
    tables: dict[tuple[str, int], tuple[Node, Node]] = {}
    given_bits = {}
    written = writes.written(fx_graph)
    for node in lookups:
        weight, indices = node.args[:2]
        if weight in written:
            continue
        table, bits = editing.weight_of(weight), bits_of(node)
        # A width that is no multiple of the group size gets int8.
        given_bits[node] = 4 if bits == 4 and table.shape[1] % GROUP_SIZE == 0 else 8
        key = weight.target, given_bits[node]
        if key not in tables:
            integers, scales = round_table(table.detach().float(), given_bits[node])
            if given_bits[node] == 4:
                integers = _pack_in_pairs(integers)
            tables[key] = editing.add_constant(node, integers), editing.add_constant(node, scales)
        editing.redirect(node, look_up, *tables[key], indices, editing.value_of(node).dtype)
    return given_bits


def _is_lookup(node: Node) -> bool:
    if node.target is not torch.ops.aten.embedding.default or not editing.is_float(node):
        return False
    return node.args[0].op == "get_attr"


def round_table(table: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Return the integers as int8, and their scales as (rows, groups)."""
    rows, width = table.shape
    groups = table.reshape(rows, -1, GROUP_SIZE if bits == 4 else width)
    highest = 2 ** (bits - 1) - 1
    scales = (groups.abs().amax(-1) / highest).clamp(min=torch.finfo(torch.float32).tiny)
    return (groups / scales[..., None]).round_().reshape(rows, width).to(torch.int8), scales


def _pack_in_pairs(integers: Tensor) -> Tensor:
    nibbles = (integers + 8).to(torch.uint8)
    return nibbles[:, 0::2] * 16 + nibbles[:, 1::2]


def look_up(integers: Tensor, scales: Tensor, indices: Tensor, dtype: torch.dtype) -> Tensor:
    operators = torch.ops.quantized_decomposed
    indices = indices.long()  # the kernels take only int64 indices
    if integers.dtype == torch.uint8:
        return operators.embedding_4bit.dtype(integers, scales, None, -8, 7, indices, dtype=dtype)
    return operators.embedding_byte.dtype(integers, scales, None, -128, 127, indices, dtype=dtype)
