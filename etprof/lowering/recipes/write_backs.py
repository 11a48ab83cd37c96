"""Keeps a change of number format from losing a model's in-place writes.

A quantizer or a cast gives a tensor's readers a converted copy. A write such as `y[:, :2] = x` then
goes to one copy, and the next layer reads another. So such a graph is made functional first: it
computes new tensors, and ends with a write-back for each buffer or input that it changes.

Arm's quantizers also trace the graph again. That copies a buffer, renames it, and gives each of its
readers another name for it. So they are shown the state as inputs, and the write-backs as outputs.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import CodeGen

from etprof.lowering.rewrites import editing, writes
from etprof.upstream import private

_COPY = torch.ops.aten.copy_.default


def has_delay_line(fx_graph: Graph) -> bool:
    """Whether a weight or an input that is written to is also copied into another.

    ExecuTorch writes them back in the order of their declaration, so a copy can get a new value.
    """
    copies = fx_graph.find_nodes(op="call_function", target=_COPY)
    if not copies:
        return False
    written, aliases = writes.written(fx_graph), writes.aliases(fx_graph)
    state = set().union(*(aliases[node] for node in written if node.op == "placeholder"))
    return any(state.issuperset(copy.args[:2]) for copy in copies)


def functional_module(program: ExportedProgram) -> GraphModule:
    """The program's graph, with no write other than the write-backs at its end."""
    module = program.run_decompositions({}).module(check_guards=False)
    copies = module.graph.find_nodes(op="call_function", target=_COPY)
    written = writes.written(module.graph)
    # In a delay line, one buffer gets the value that another had before its own write-back.
    for copy in copies:
        if (value := copy.args[1]) in written:
            with module.graph.inserting_before(copies[0]):
                kept = module.graph.call_function(torch.ops.aten.clone.default, (value,))
            kept.meta["val"] = editing.value_of(value)
            copy.update_arg(1, kept)
    module.recompile()
    return module


@dataclass(frozen=True)
class Detached:
    """What `detach` took out of a graph."""

    state: dict[str, torch.Tensor]  # by name; these are now the graph's last inputs
    targets: list[int]  # for each of the graph's last outputs, the input that it is written to
    codegen: Any  # how the graph's arguments and results were nested


def detach(module: GraphModule) -> Detached:
    """Make a functional module take its state as inputs, and return the write-backs' values."""
    fx_graph = module.graph
    copies = fx_graph.find_nodes(op="call_function", target=_COPY)
    state = {}
    for copy in copies:
        target = copy.args[0]
        if target.op == "get_attr":
            state[target.target] = editing.weight_of(target)
            _make_last_input(target)

    inputs = fx_graph.find_nodes(op="placeholder")
    targets = [inputs.index(copy.args[0]) for copy in copies]
    output = fx_graph.output_node()
    output.args = ((*output.args[0], *copies),)
    for copy in copies:
        copy.replace_all_uses_with(copy.args[1])
        fx_graph.erase_node(copy)

    detached = Detached(state, targets, private.codegen_of(fx_graph))
    fx_graph.set_codegen(CodeGen())
    module.recompile()
    return detached


def counting_calls(module: GraphModule, detached: Detached) -> set[Node]:
    """The calls that read a counter: a single value that is computed from the state alone.

    They stay in float. A counter outgrows any calibrated range, and XNNPACK fails on a 0-dim one.
    """
    inputs = module.graph.find_nodes(op="placeholder")
    counters = set(filter(_is_single_value, inputs[len(inputs) - len(detached.state) :]))
    for node in module.graph.nodes:
        sources = node.all_input_nodes
        if sources and counters.issuperset(sources) and _is_single_value(node):
            counters.add(node)
    return {reader for counter in counters for reader in counter.users}


def _is_single_value(node: Node) -> bool:
    if not editing.is_float(node) or not editing.has_fixed_shape(node):
        return False
    return editing.value_of(node).numel() == 1


def _make_last_input(weight: Node) -> None:
    first_call = next(node for node in weight.graph.nodes if node.op == "call_function")
    with weight.graph.inserting_before(first_call):
        placeholder = weight.graph.placeholder(f"state_{weight.name}")
    placeholder.meta["val"] = editing.value_of(weight)
    weight.replace_all_uses_with(placeholder)
    weight.graph.erase_node(weight)


def attach(module: GraphModule, detached: Detached) -> None:
    """Undo `detach`, on the graph that the quantizer made."""
    fx_graph = module.graph
    inputs = fx_graph.find_nodes(op="placeholder")
    first_state = len(inputs) - len(detached.state)
    for node, (name, tensor) in zip(inputs[first_state:], detached.state.items()):
        _store(module, name, tensor)
        node.op, node.target = "get_attr", name

    output = fx_graph.output_node()
    results = list(output.args[0])
    first_value = len(results) - len(detached.targets)
    with fx_graph.inserting_before(output):
        for position, value in zip(detached.targets, results[first_value:]):
            fx_graph.call_function(_COPY, (inputs[position], value))
    output.args = (tuple(results[:first_value]),)
    fx_graph.set_codegen(detached.codegen)
    module.recompile()


def _store(module: GraphModule, name: str, tensor: torch.Tensor) -> None:
    path, _, own_name = name.rpartition(".")
    owner: torch.nn.Module = module
    for part in filter(None, path.split(".")):
        if not hasattr(owner, part):
            owner.add_module(part, torch.nn.Module())
        owner = owner.get_submodule(part)
    if isinstance(tensor, torch.nn.Parameter):
        owner.register_parameter(own_name, tensor)
    else:
        owner.register_buffer(own_name, tensor)
