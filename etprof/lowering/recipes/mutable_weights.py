"""Keeps PT2E quantization from freezing a tensor that the model writes to.

PT2E knows only of writes by `copy_` and `index_put_`. It treats any other buffer as a constant, and
stores its first value, quantized.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.fx import Graph, GraphModule, Node

from etprof.lowering.rewrites import editing, writes
from etprof.model import graph
from etprof.upstream import hooks
from etprof.upstream.patching import wrap


def keep_float(module: GraphModule) -> None:
    """Hide from the quantizer each layer whose weights change, since no scale would fit them."""
    changing = _made_from_state(module.graph)
    for node in module.graph.nodes:
        if changing.intersection(editing.weights(node)):
            node.target, node.args = call_unquantized, (node.target, *node.args)
    module.recompile()


def _made_from_state(fx_graph: Graph) -> set[Node]:
    """The weights that are written to, their views, and all that is computed from them."""
    written, aliases = writes.written(fx_graph), writes.aliases(fx_graph)
    state: set[Node] = set()
    for weight in written.intersection(fx_graph.find_nodes(op="get_attr")):
        state |= aliases[weight]
    return editing.computed_from(fx_graph, state)


def _quantized_parameters(module: GraphModule) -> set[Node]:
    """The nodes that quantize a parameter by channel, with their inputs.

    torchao does not fold anything that a written tensor was computed from, even by `zeros_like`.
    The runtime would then have to quantize the weight itself, and it aborts on that.
    """
    parameters = dict(module.named_parameters(remove_duplicate=False))
    found: set[Node] = set()
    for node in module.graph.nodes:
        if graph.op(node) == "quantize_per_channel" and node.args[0].target in parameters:
            found |= {node, *node.all_input_nodes}
    return found


def call_unquantized(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return operator(*args, **kwargs)


@contextmanager
def preserving_writes() -> Iterator[None]:
    """Keep `prepare_pt2e` and `convert_pt2e` from folding a written tensor or dropping a write."""

    def find_all_written(find_mutable_buffers: Any, folder: Any) -> set[Node]:
        found = find_mutable_buffers(folder) - _quantized_parameters(folder.module)
        return found | writes.written(folder.module.graph)

    def run_unless_written(run_node: Any, folder: Any, node: Node) -> Any:
        return folder.unknown_value if node in folder.mutable_buffers else run_node(folder, node)

    def is_impure_or_writes(is_impure: Any, node: Node, *args: Any, **kwargs: Any) -> bool:
        """A `no_grad` or `autocast` block whose result nobody reads would count as dead code."""
        is_block = node.op == "call_function" and bool(graph.branches(node))
        return is_impure(node, *args, **kwargs) or (is_block and bool(writes.written_by(node)))

    with (
        wrap(hooks.FIND_MUTABLE_BUFFERS, find_all_written),
        wrap(hooks.FOLD_NODE, run_unless_written),
        wrap(hooks.IS_IMPURE, is_impure_or_writes),
    ):
        yield
