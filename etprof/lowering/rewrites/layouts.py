"""Keeps a tensor's memory layout where the model depends on it.

A rewrite gives the same values, but its strides may differ from the original operator's. Strides
decide whether `view` is allowed, what `as_strided` reads, and whether `reshape` copies, and so
whether a later write reaches the original.
"""

from torch import Tensor
from torch.fx import Graph, Node

from etprof.lowering.rewrites import editing, writes
from etprof.model import graph as graphs

_MAY_COPY = ("contiguous", "flatten", "ravel", "reshape", "reshape_as")
_VIEWS = ("view", "view_as")


def at_risk(graph: Graph) -> list[Node]:
    """The computed tensors whose strides matter. Call it before the graph is rewritten."""
    found = []
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if graphs.op(node) == "as_strided":
            found.append(_views_behind(node)[-1])
        elif graphs.op(node) in _VIEWS:
            chain = _views_behind(node)
            is_made_dense = any(graphs.op(each) == "contiguous" for each in chain)
            if not is_made_dense and not _is_contiguous(chain[-1]):
                found.append(chain[-1])
        for target in writes.written_by(node):
            owner = _views_behind(target)[-1]
            earlier = [graphs.op(view) for view in _views_of(owner) if view < node]
            if any(op in (*_MAY_COPY, *_VIEWS) for op in earlier):
                found.append(owner)
    return [node for node in dict.fromkeys(found) if _is_computed_tensor(node)]


def _views_behind(node: Node) -> list[Node]:
    """The node, what it is a view of, and so on back to the tensor that owns the memory."""
    chain = [node]
    while sources := writes.aliased_inputs(chain[-1]):
        chain.append(sources[0])
    return chain


def _views_of(node: Node) -> list[Node]:
    """The views of a tensor, and the views of those."""
    views = [user for user in node.users if node in writes.aliased_inputs(user)]
    return views + [further for view in views for further in _views_of(view)]


def _is_computed_tensor(node: Node) -> bool:
    return node.op == "call_function" and isinstance(editing.value_of(node), Tensor)


def _axis_order(node: Node) -> list[int]:
    """From the outermost axis in memory to the innermost. Dynamic strides are the example's."""
    strides = [editing.example_size(stride) for stride in editing.value_of(node).stride()]
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def _is_contiguous(node: Node) -> bool:
    if not _is_computed_tensor(node):
        return True
    shape = editing.value_of(node).shape
    order = [axis for axis in _axis_order(node) if editing.example_size(shape[axis]) != 1]
    return order == sorted(order)


def restore(node: Node) -> None:
    """Give the node's readers its value in the layout that it had before any rewrite."""
    readers = list(node.users)
    restored = editing.add_call(
        node.next, editing.value_of(node), laid_out, node, _axis_order(node)
    )
    restored.meta = dict(node.meta)  # it is part of the same layer
    for reader in readers:
        reader.replace_input_with(node, restored)


def laid_out(x: Tensor, order: list[int]) -> Tensor:
    if order == sorted(order):
        return x.contiguous()
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.ndim)])
