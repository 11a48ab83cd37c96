"""Gives each call of a shared convolution weights of its own.

In static int8, XNNPACK cannot load a convolution with a batch norm that the model calls twice.
"""

from torch.fx import Graph, Node

from etprof.lowering.rewrites import editing, writes
from etprof.model import graph as graphs


def find(graph: Graph) -> list[Node]:
    written = writes.written(graph)
    convolutions = [node for node in graph.nodes if _is_convolution(node)]
    convolutions = [node for node in convolutions if node.args[1] not in written]
    weights = [node.args[1].target for node in convolutions]
    return [node for node in convolutions if weights.count(node.args[1].target) > 1]


def _is_convolution(node: Node) -> bool:
    is_call = node.op == "call_function" and graphs.target(node).startswith("aten.conv")
    return is_call and node.args[1].op == "get_attr"


def change(nodes: list[Node]) -> None:
    written = writes.written(nodes[0].graph)
    for node in nodes:
        for source in node.all_input_nodes[1:]:
            if source.op == "get_attr" and source not in written:
                copy = editing.add_constant(node, editing.weight_of(source))
                node.replace_input_with(source, copy)
