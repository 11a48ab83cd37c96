"""Rewrites select, split, squeeze and the like as `slice` and `view`, which XNNPACK takes.

Otherwise each of them copies its tensor on a portable kernel, and splits the partition in two.
"""

import itertools

import torch
from torch import Tensor
from torch.fx import Graph, Node

from etprof.lowering.rewrites import editing, writes
from etprof.lowering.rewrites.editing import arguments, redirect, value_of

aten = torch.ops.aten
_RESHAPES = (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default, aten.unbind.int)
_MOST_AXES = 6  # XNNPACK's limit


def find(graph: Graph) -> list[Node]:
    written = writes.written(graph)
    return [node for node in graph.nodes if _fits(node) and node not in written]


def _fits(node: Node) -> bool:
    if node.target not in (*_RESHAPES, *_SPLITS, aten.select.int, aten.expand.default):
        return False
    source = node.args[0]
    is_plain = editing.is_float(source) and editing.has_fixed_shape(source)
    if not is_plain or len(node.all_input_nodes) > 1 or value_of(source).ndim >= _MOST_AXES:
        return False
    if node.target is aten.expand.default:
        return value_of(node).numel() == value_of(source).numel()
    if node.target in _SPLITS:
        return all(part.numel() for part in value_of(node))  # XNNPACK has no empty tensors
    return True


def change(nodes: list[Node]) -> None:
    for node in nodes:
        source, given = node.args[0], arguments(node)
        if node.target in _SPLITS:
            redirect(node, sliced, source, given["dim"], [[*each.shape] for each in value_of(node)])
        elif node.target is aten.select.int:
            redirect(node, selected, source, given["dim"], given["index"], [*value_of(node).shape])
        else:
            redirect(node, torch.reshape, source, [*value_of(node).shape])


def selected(x: Tensor, axis: int, index: int, shape: list[int]) -> Tensor:
    return x.narrow(axis, index % x.shape[axis], 1).reshape(shape)


def sliced(x: Tensor, axis: int, shapes: list[list[int]]) -> list[Tensor]:
    """Cut `x` into parts with these shapes. For `unbind`, each lacks the axis and has length 1."""
    lengths = [shape[axis] if len(shape) == x.ndim else 1 for shape in shapes]
    starts = itertools.accumulate(lengths, initial=0)
    parts = [x.narrow(axis, start, length) for start, length in zip(starts, lengths)]
    return [part.reshape(shape) for part, shape in zip(parts, shapes)]
