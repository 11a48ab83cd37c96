"""Rewrites attention as two matrix products and a softmax.

ExecuTorch's own decomposition searches the scores of every head for fully masked rows, on slow
portable kernels. That can take most of a model's time. This rewrite searches the mask, once.
"""

import math

import torch
from torch import Tensor
from torch.fx import Graph, Node

from etprof.lowering.rewrites import editing, writes

_MASKED_SCORE = torch.finfo(torch.float32).min / 2  # a score that the softmax turns into zero


def find(graph: Graph) -> list[Node]:
    target = torch.ops.aten.scaled_dot_product_attention.default
    return list(filter(_fits, graph.find_nodes(op="call_function", target=target)))


def _fits(node: Node) -> bool:
    given = editing.arguments(node)
    if given["dropout_p"] or not editing.is_float(node):
        return False
    if given["is_causal"] and given["attn_mask"] is not None:
        return False  # PyTorch's kernels disagree on what the two mean together
    query, key, value = (editing.value_of(given[name]) for name in ("query", "key", "value"))
    sizes = [*query.shape, *key.shape, *value.shape]
    if not all(map(editing.example_size, sizes)):
        return False  # a size is zero, or depends on the data and so might be zero
    # Sizes are compared as text, since comparing a dynamic size would constrain it.
    batch = slice(-3) if given["enable_gqa"] else slice(-2)
    has_same_batch = str(query.shape[batch]) == str(key.shape[batch])
    return has_same_batch and str(key.shape[:-2]) == str(value.shape[:-2])


def change(nodes: list[Node]) -> None:
    # A model's blocks usually share one mask, so they share the bias that is made from it too.
    causal_biases: dict[str, Node] = {}
    masks: dict[Node, tuple[Node, Node]] = {}
    written = writes.written(nodes[0].graph)
    for node in nodes:
        given = editing.arguments(node)
        query, key, mask = given["query"], given["key"], given["attn_mask"]
        bias, kept_rows = None, None
        if given["is_causal"]:
            sizes = str((editing.value_of(query).shape[-2], editing.value_of(key).shape[-2]))
            if sizes not in causal_biases:
                causal_biases[sizes] = _add_causal_bias(node, query, key)
            bias = causal_biases[sizes]
        elif mask is not None:
            if mask not in masks or mask in written:
                masks[mask] = _add_bias_and_kept_rows(node, mask)
            bias, kept_rows = masks[mask]
        editing.redirect(node, attend, query, key, given["value"], bias, kept_rows, given["scale"])


def _add_bias_and_kept_rows(node: Node, mask: Node) -> tuple[Node, Node]:
    like = editing.value_of(mask)
    one_per_row = like.new_empty((*like.shape[:-1], 1), dtype=torch.float32)
    kept_rows = editing.add_call(node, one_per_row, rows_with_key, mask)
    whole = like.new_empty(like.shape, dtype=torch.float32)
    return editing.add_call(node, whole, bias_of, mask, kept_rows), kept_rows


def _add_causal_bias(node: Node, query: Node, key: Node) -> Node:
    like = editing.value_of(query)
    rows, columns = like.shape[-2], editing.value_of(key).shape[-2]
    if isinstance(rows, int) and isinstance(columns, int):
        return editing.add_constant(node, _causal_bias(rows, columns))
    shaped = like.new_empty((rows, columns), dtype=torch.float32)
    return editing.add_call(node, shaped, causal_bias_of, query, key)


def causal_bias_of(query: Tensor, key: Tensor) -> Tensor:
    return _causal_bias(query.shape[-2], key.shape[-2])


def _causal_bias(rows: int, columns: int) -> Tensor:
    """Every row sees the first key, so none is fully masked."""
    return (torch.arange(columns) > torch.arange(rows)[:, None]).float() * _MASKED_SCORE


def rows_with_key(mask: Tensor) -> Tensor:
    """1 for each row that attends to some key, and 0 for one that is fully masked.

    As in PyTorch, only False and -inf mask a key fully. The lowest finite number does not.
    """
    if mask.dtype == torch.bool:
        return mask.any(-1, keepdim=True).float()
    return (mask.amax(-1, keepdim=True) != -math.inf).float()


def bias_of(mask: Tensor, kept_rows: Tensor) -> Tensor:
    """The bias to add to the scores. A fully masked row stays finite, or its softmax is NaN."""
    if mask.dtype == torch.bool:
        return torch.where(mask, 0.0, _MASKED_SCORE)
    floor = torch.where(kept_rows > 0, -math.inf, 0.0)
    return torch.maximum(mask.float(), floor)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    kept_rows: Tensor | None,
    scale: float | None,
) -> Tensor:
    """Attention with `bmm` on 3-D tensors, because `matmul` would expand its operands first.

    It computes in float32, as PyTorch does. In float16 a score can overflow, or be lost to rounding
    when the mask is added.
    """
    *heads, rows, width = query.shape
    columns, key_heads = key.shape[-2], math.prod(key.shape[:-2])
    if scale is None:
        scale = width**-0.5
    # Where heads share their keys, their queries are stacked, which saves repeating the keys.
    queries = (query.float() * scale).reshape(key_heads, -1, width)
    scores = torch.bmm(queries, key.float().reshape(key_heads, columns, width).transpose(1, 2))
    if bias is not None:
        scores = (scores.reshape(*heads, rows, columns) + bias.float()).reshape(scores.shape)
    mixed = torch.bmm(scores.softmax(-1), value.float().reshape(key_heads, columns, -1))
    mixed = mixed.reshape(*heads, rows, -1)
    if kept_rows is not None:
        mixed = mixed * kept_rows.float()
    return mixed.to(query.dtype)
