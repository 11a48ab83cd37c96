"""Constant folding: computes at build time every value that does not depend on an input."""

import operator

import torch
from torch.fx import Graph, Interpreter, Node

from etprof.lowering.rewrites import attention, editing, writes
from etprof.model import graph as graphs

# A result above this size is stored only if the weights that it is computed from are as large.
_ALWAYS_STORED_BYTES = 1 << 20


def find(graph: Graph) -> list[Node]:
    """The calls whose results will be stored, and the calls that feed only those."""
    written = writes.written(graph)
    made_from: dict[Node, set[Node]] = {}  # for each constant, the weights that it depends on
    for node in graph.nodes:
        if node in written:
            continue
        if node.op == "get_attr" and graphs.is_plain_tensor(editing.weight_of(node)):
            made_from[node] = {node}
        elif _is_pure(node) and all(source in made_from for source in node.all_input_nodes):
            made_from[node] = set().union(*(made_from[each] for each in node.all_input_nodes))

    folded: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op != "call_function" or node not in made_from:
            continue
        readers = _readers(node)
        is_returned = any(reader.op == "output" for reader in readers)
        is_needed = not folded.issuperset(readers)
        if not is_needed or (_is_worth_storing(node, made_from[node]) and not is_returned):
            folded.add(node)
    return [node for node in graph.nodes if node in folded]


def layers_with_folded_weights(folded: list[Node]) -> list[Node]:
    """The layers whose weights these calls compute. After folding, a delegate can take them."""
    results = set(folded)
    readers = dict.fromkeys(user for node in folded for user in node.users if user not in results)
    layers = [reader for reader in readers if results.intersection(editing.weights(reader))]
    # A delegate takes a batch norm only together with the layer before it.
    norms = [user for layer in layers for user in layer.users if graphs.op(user) == "batch_norm"]
    return layers + norms


def added_bytes(graph: Graph) -> int:
    """How much folding grows the file: the stored results, minus the weights that they replace."""
    folded = set(find(graph))

    def is_still_read(node: Node) -> bool:
        return not folded.issuperset(_readers(node))

    sources = {source for node in folded for source in node.all_input_nodes}
    dropped = [node for node in sources if node.op == "get_attr" and not is_still_read(node)]
    return sum(map(_bytes, filter(is_still_read, folded))) - sum(map(_bytes, dropped))


def _readers(node: Node) -> list[Node]:
    return [user for user in node.users if "_assert" not in graphs.target(user)]


def _is_pure(node: Node) -> bool:
    """Whether the call gives the same result on every run, and may be folded.

    Dequantize operators are not ATen's, and are left out so that quantized weights stay quantized.
    """
    if node.op != "call_function":
        return False
    if node.target in (operator.getitem, attention.bias_of, attention.rows_with_key):
        return True
    if not graphs.target(node).startswith("aten.") or editing.value_of(node) is None:
        return False
    if writes.written_by(node):
        return False
    if graphs.op(node) == "dropout":
        return not editing.arguments(node)["train"]
    return torch.Tag.nondeterministic_seeded not in node.target.tags


def _bytes(node: Node) -> int:
    value = editing.value_of(node)
    return value.numel() * value.element_size()


def _is_worth_storing(node: Node, weights: set[Node]) -> bool:
    if not torch.is_tensor(editing.value_of(node)) or not editing.has_fixed_shape(node):
        return False
    return _bytes(node) <= max(_ALWAYS_STORED_BYTES, sum(map(_bytes, weights)))


def change(nodes: list[Node]) -> None:
    graph, folded = nodes[0].graph, set(nodes)
    interpreter = Interpreter(graph.owning_module)

    def compute(node: Node) -> None:
        if node not in interpreter.env:
            for source in node.all_input_nodes:
                compute(source)
            interpreter.env[node] = interpreter.run_node(node)

    for node in nodes:
        compute(node)
    for node in reversed(nodes):
        for user in list(node.users):
            if "_assert_tensor_metadata" in graphs.target(user):
                graph.erase_node(user)
        if not folded.issuperset(node.users):
            node.replace_all_uses_with(editing.add_constant(node, interpreter.env[node]))
        graph.erase_node(node)
