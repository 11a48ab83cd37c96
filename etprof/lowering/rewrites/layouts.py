"""Keeps a tensor's memory layout where the model depends on it.

A rewrite gives the same values, but its strides may differ from the original operator's. Strides
decide whether `view` is allowed and what `as_strided` reads. They also decide whether `reshape`
makes a copy, and so whether a later in-place write reaches the original tensor.
"""

from torch import Tensor
from torch.fx import Graph, Node

from etprof.lowering.rewrites import editing, writes
from etprof.model import graph as graphs

_MAY_COPY = ("contiguous", "flatten", "ravel", "reshape", "reshape_as")
_VIEWS = ("view", "view_as")


def find_stride_sensitive(graph: Graph) -> list[Node]:
    """The computed tensors whose strides matter. Call this before the graph is rewritten."""
    found = []
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if graphs.op(node) == "as_strided":
            found.append(_view_chain(node)[-1])
        elif graphs.op(node) in _VIEWS:
            chain = _view_chain(node)
            is_made_dense = any(graphs.op(each) == "contiguous" for each in chain)
            if not is_made_dense and not _is_contiguous(chain[-1]):
                found.append(chain[-1])
        for target in writes.written_by(node):
            owner = _view_chain(target)[-1]
            earlier = [graphs.op(view) for view in _views_of(owner) if view < node]
            if any(op in (*_MAY_COPY, *_VIEWS) for op in earlier):
                found.append(owner)
    return [node for node in dict.fromkeys(found) if _is_computed_tensor(node)]


def _view_chain(node: Node) -> list[Node]:
    """The node, the tensor that it is a view of, and so on back to the owner of the memory."""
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
    """The axes from outermost in memory to innermost. Dynamic strides take the example's values."""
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
        node.next, editing.value_of(node), with_axis_order, node, _axis_order(node)
    )
    restored.meta = dict(node.meta)  # it is part of the same layer
    for reader in readers:
        reader.replace_input_with(node, restored)


def with_axis_order(x: Tensor, order: list[int]) -> Tensor:
    if order == sorted(order):
        return x.contiguous()
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.ndim)])
