"""Attention as two matrix products and a softmax.

ExecuTorch's own decomposition guards the softmax against a wholly masked row. That guard runs on
slow portable kernels, and can be most of a model's time.
"""

import math

import torch
from torch import Tensor
from torch.fx import Graph, Node

from etprof.capture.rewrites import editing

MASKED_ROWS = (
    "The rewrite plain-attention is not exact on a row that is wholly masked: PyTorch gives "
    "zeros there, and this program the mean of the values."
)


def find(graph: Graph) -> list[Node]:
    target = torch.ops.aten.scaled_dot_product_attention.default
    return list(filter(_fits, graph.find_nodes(op="call_function", target=target)))


def _fits(node: Node) -> bool:
    given = editing.arguments(node)
    if given["dropout_p"] or not editing.is_float(node):
        return False
    query, key, value = (editing.value_of(given[name]) for name in ("query", "key", "value"))
    # Sizes are compared as text, since comparing a dynamic size would constrain it.
    batch = slice(-3) if given["enable_gqa"] else slice(-2)
    is_alike = str(query.shape[batch]) == str(key.shape[batch])
    return is_alike and str(key.shape[:-2]) == str(value.shape[:-2])


def caveat(nodes: list[Node]) -> str:
    has_mask = any(editing.arguments(node)["attn_mask"] is not None for node in nodes)
    return MASKED_ROWS if has_mask else ""


def change(nodes: list[Node]) -> None:
    biases: dict[object, Node] = {}  # the blocks of a model most often share one mask
    changing = editing.written(nodes[0].graph)
    for node in nodes:
        given = editing.arguments(node)
        query, key, mask = given["query"], given["key"], given["attn_mask"]
        dtype, bias = editing.value_of(query).dtype, None
        if given["is_causal"]:
            sizes = editing.value_of(query).shape[-2], editing.value_of(key).shape[-2]
            if (str(sizes), dtype) not in biases:
                biases[str(sizes), dtype] = _add_causal_bias(node, query, key)
            bias = biases[str(sizes), dtype]
        elif mask is not None:
            if (mask, dtype) not in biases or mask in changing:
                shaped = editing.value_of(mask).to(dtype)
                biases[mask, dtype] = editing.add_call(node, shaped, bias_of, mask, dtype)
            bias = biases[mask, dtype]
        editing.redirect(node, attend, query, key, given["value"], bias, given["scale"])


def _add_causal_bias(node: Node, query: Node, key: Node) -> Node:
    like = editing.value_of(query)
    rows, columns = like.shape[-2], editing.value_of(key).shape[-2]
    if isinstance(rows, int) and isinstance(columns, int):
        return editing.add_constant(node, _causal_bias(rows, columns, like.dtype))
    return editing.add_call(node, like.new_empty(rows, columns), causal_bias_of, query, key)


def causal_bias_of(query: Tensor, key: Tensor) -> Tensor:
    return _causal_bias(query.shape[-2], key.shape[-2], query.dtype)


def _causal_bias(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return bias_of(torch.arange(columns) <= torch.arange(rows)[:, None], dtype)


def bias_of(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """What to add to the scores. It is finite, so that a wholly masked row gives no NaN."""
    lowest = torch.finfo(dtype).min / 2
    if mask.dtype == torch.bool:
        return (mask.to(dtype) - 1) * -lowest
    return mask.to(dtype).clamp(min=lowest)


def attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float | None
) -> Tensor:
    """The products are of 3-D tensors, since any other `matmul` expands its operands first."""
    *heads, rows, width = query.shape
    columns, pairs = key.shape[-2], math.prod(key.shape[:-2])
    if scale is None:
        scale = width**-0.5
    # Where heads share their keys, their queries are stacked, which saves repeating the keys.
    queries = (query * scale).reshape(pairs, -1, width)
    scores = torch.bmm(queries, key.reshape(pairs, columns, width).transpose(1, 2))
    if bias is not None:
        scores = (scores.reshape(*heads, rows, columns) + bias).reshape(scores.shape)
    mixed = torch.bmm(scores.softmax(-1), value.reshape(pairs, columns, -1))
    return mixed.reshape(*heads, rows, -1)
