"""The functions with which rewrites read and change a graph.

A rewrite makes a node call a plain Python function. The next export traces that function, and every
traced node descends from the original one, so the layer keeps its id. Before that export, a
quantizer sees a single unknown call, and leaves it in float.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from etprof.upstream.graphs import schema

# The operators that a delegate takes only with stored weights, and the arguments that hold those.
_LAYERS = ("addmm", "batch_norm", "conv", "linear", "matmul", "mm", "prelu")
_WEIGHTS = ("weight", "bias", "running_mean", "running_var", "mat2", "other")


def arguments(node: Node) -> dict[str, Any]:
    """The arguments of an ATen call by name, including those left at their defaults."""
    declared = schema(node).arguments
    defaults = {each.name: each.default_value for each in declared}
    given = {each.name: value for each, value in zip(declared, node.args)}
    return defaults | given | dict(node.kwargs)


def value_of(node: Node) -> Any:
    """A tensor with the node's shape and dtype, and no data."""
    return node.meta.get("val")


def weight_of(node: Node) -> Any:
    """What a `get_attr` node reads from the module."""
    return operator.attrgetter(node.target)(node.graph.owning_module)


def example_size(size: int | torch.SymInt) -> int:
    """The size in the example input. Unlike `int(size)`, this leaves a dynamic size dynamic."""
    return size if isinstance(size, int) else size.node.hint or 0


def is_float(node: Node) -> bool:
    value = value_of(node)
    return torch.is_tensor(value) and value.dtype in (torch.float32, torch.float16)


def has_fixed_shape(node: Node) -> bool:
    """Whether no size is dynamic, and none is zero."""
    return all(isinstance(size, int) and size > 0 for size in value_of(node).shape)


def is_on_fixed_floats(node: Node) -> bool:
    """Whether the call's result and all of its inputs are floats of a fixed shape."""
    return all(is_float(each) and has_fixed_shape(each) for each in [node, *node.all_input_nodes])


def weights(node: Node) -> list[Node]:
    """The operands that are the weights of a Linear, a convolution or a similar layer."""
    if not schema(node):
        return []
    name = schema(node).name.removeprefix("aten::")
    if not name.startswith(_LAYERS):
        return []
    given = arguments(node)
    if name == "matmul" and value_of(given["other"]).ndim != 2:
        return []  # a product of two batches of matrices
    return [given[each] for each in _WEIGHTS if isinstance(given.get(each), Node)]


def computed_from(graph: Graph, sources: set[Node]) -> set[Node]:
    """`sources`, and every node that depends on one of them."""
    found = set(sources)
    for node in graph.nodes:
        if found.intersection(node.all_input_nodes):
            found.add(node)
    return found


def redirect(node: Node, function: Callable[..., Any], *args: Any) -> None:
    node.target, node.args, node.kwargs = function, args, {}


def add_call(owner: Node, value: torch.Tensor, function: Callable[..., Any], *args: Any) -> Node:
    """Insert a call before `owner`, as part of its layer. `value` gives the shape and dtype."""
    with owner.graph.inserting_before(owner):
        node = owner.graph.call_function(function, args)
    node.meta = owner.meta | {"val": value}
    return node


def add_constant(owner: Node, tensor: torch.Tensor) -> Node:
    """Add a weight for `owner` to read. It is a parameter, because batch norm folding needs one."""
    module = owner.graph.owning_module
    name = f"constant_of_{owner.name}"
    while hasattr(module, name):
        name += "_"
    dense = tensor.detach().clone(memory_format=torch.contiguous_format)
    module.register_parameter(name, torch.nn.Parameter(dense, requires_grad=False))
    with owner.graph.inserting_before(owner):
        node = owner.graph.get_attr(name)
    mode = value_of(owner).fake_mode
    node.meta["val"] = mode.from_tensor(getattr(module, name), static_shapes=True)
    return node
