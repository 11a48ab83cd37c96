"""Inspects and runs exported graphs, and converts their nodes to records."""

import copy
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.traceback import NodeSource, NodeSourceAction

from etprof.analysis import operators
from etprof.model import notebook
from etprof.records.graph import GraphNode, Provenance, Shape
from etprof.upstream import hooks
from etprof.upstream.graphs import is_plain_tensor as is_plain_tensor
from etprof.upstream.graphs import schema as schema
from etprof.upstream.graphs import target as target
from etprof.upstream.graphs import weights as weights
from etprof.upstream.patching import wrap

Visit = Callable[[Node, Any], Any]
Around = Callable[[Node], AbstractContextManager[Any]]


def call_of(node: Node) -> Node:
    """Return the call that computes the node's value, looking through `getitem` nodes."""
    while node.target is operator.getitem:
        node = node.args[0]
    return node


def provenance(node: Node) -> Provenance:
    """Identify the node in the original export that this node came from."""
    node = call_of(node)
    sources = node.meta.get("from_node")
    if not sources:
        return Provenance(id(node.graph), node.name, target(node))
    oldest = sources[-1]
    while oldest.from_node:
        oldest = oldest.from_node[-1]
    return Provenance(oldest.graph_id, oldest.name, oldest.target)


def module_of(node: Node) -> str:
    """The path of the innermost module whose call made the node."""
    stack = node.meta.get("nn_module_stack")
    if not stack:
        return ""
    path, _class_name = list(stack.values())[-1]
    return path


def shape_of(node: Node) -> Shape | None:
    """Return the shape of the node's first result. Dynamic dimensions have the example's size."""
    value = _first_tensor(node)
    if value is None:
        return None
    return tuple(size if isinstance(size, int) else size.node.hint or 0 for size in value.shape)


def _first_tensor(node: Node) -> torch.Tensor | None:
    value = node.meta.get("val")
    if isinstance(value, list | tuple) and value:
        value = value[0]
    return value if torch.is_tensor(value) else None


def user_outputs(program: ExportedProgram) -> list[Any]:
    """The nodes that the model returns, without the buffers and inputs that it writes to."""
    returned = zip(program.graph.output_node().args[0], program.graph_signature.output_specs)
    return [node for node, spec in returned if spec.kind == OutputKind.USER_OUTPUT]


def branches(node: Node) -> list[GraphModule]:
    """Return the subgraphs of a control flow node such as `cond`."""
    names = [source.target for source in node.all_input_nodes if source.op == "get_attr"]
    held = [getattr(node.graph.owning_module, name, None) for name in names]
    return [each for each in held if isinstance(each, GraphModule)]


def claim_branches(program: ExportedProgram) -> None:
    """Set the provenance of each node in a subgraph to the call that holds the subgraph.

    Their own names cannot identify them, because they repeat names in the main graph.
    """

    def claim(holder: Node, owner: Node) -> None:
        for branch in branches(holder):
            for node in branch.graph.nodes:
                node.meta["from_node"] = [NodeSource(owner, "etprof", NodeSourceAction.CREATE)]
                claim(node, owner)

    for node in program.graph.nodes:
        claim(node, node)


@contextmanager
def inheriting(*keys: str) -> Iterator[None]:
    """Make each node that a pass creates with no history stand for the node that it replaces.

    `keys` are the entries of `meta` that it takes over.
    """

    def inherit(new: Node, old: Node) -> None:
        is_call = getattr(new, "op", "") == "call_function"
        if is_call and "from_node" not in new.meta and "debug_handle" not in new.meta:
            new.meta.update({key: old.meta[key] for key in keys if key in old.meta})
            for source in new.all_input_nodes:
                inherit(source, old)

    def replace_and_inherit(
        replace_uses: Any, old: Node, replace_with: Node, *args: Any, **kwargs: Any
    ) -> Any:
        result = replace_uses(old, replace_with, *args, **kwargs)
        if old.meta.get("debug_handle") is not None:
            inherit(replace_with, old)
        return result

    with wrap(hooks.REPLACE_NODE, replace_and_inherit):
        yield


def nodes(program: ExportedProgram) -> tuple[GraphNode, ...]:
    """Return the graph's nodes as records, inlining each delegate's graph at the call to it."""
    records: list[GraphNode] = []
    _flatten(program, "", (), records)
    return tuple(records)


def _flatten(
    program: ExportedProgram, prefix: str, arguments: Sequence[str], records: list[GraphNode]
) -> list[str]:
    """Add the program's nodes to `records`, and return the names of those that it outputs."""
    # Match by position: copying a graph renames "input", but its signature keeps the old name.
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = zip(placeholders, program.graph_signature.input_specs)
    user_inputs = [node.name for node, spec in specs if spec.kind == InputKind.USER_INPUT]
    signature = program.graph_signature
    written = set(signature.buffers_to_mutate.values())
    state = {name for name, buffer in signature.inputs_to_buffers.items() if buffer in written}
    # For each node, the name of the record that writes its value. A delegate has a list of them.
    writers: dict[str, Any] = dict(zip(user_inputs, arguments))
    for node in program.graph.nodes:
        sources: list[Node] = []  # unlike `all_input_nodes`, with repeats
        torch.fx.map_arg((node.args, node.kwargs), sources.append)
        inputs = [writers[source.name] for source in sources if writers.get(source.name)]
        kind = target(node)
        if node.op == "output":
            return inputs
        if node.op == "get_attr" or node.name in writers or "function alloc" in kind:
            continue
        name = prefix + node.name
        if node.target is operator.getitem:
            writer = inputs[0]
            writers[node.name] = writer if isinstance(writer, str) else writer[node.args[1]]
        elif kind.endswith("executorch_call_delegate"):
            lowered = getattr(program.graph_module, node.args[0].target)
            writers[node.name] = _flatten(lowered.original_module, f"{name}/", inputs, records)
        else:
            if node.op == "placeholder":
                kind = "input" if node.name in user_inputs else "weight"
            writers[node.name] = name
            record = _record(node, name, kind, inputs)
            records.append(replace(record, is_state=node.name in state))
    return []


def _record(node: Node, name: str, kind: str, inputs: list[str]) -> GraphNode:
    value = _first_tensor(node)
    quantization = None
    if kind.endswith("quantize_per_tensor.default"):
        scale, zero_point = node.args[1:3]
        quantization = float(scale), int(zero_point)
    return GraphNode(
        name,
        kind,
        provenance(node),
        tuple(inputs),
        module_of(node),
        notebook.name_cells(node.meta.get("stack_trace") or ""),
        shape_of(node),
        "" if value is None else str(value.dtype).removeprefix("torch."),
        node.meta.get("debug_handle"),
        quantization,
        _formulas(value),
    )


def _formulas(value: torch.Tensor | None) -> tuple[str, ...]:
    if value is None or all(isinstance(size, int) for size in value.shape):
        return ()
    return tuple(map(str, value.shape))


def op(node: Node) -> str:
    """Return the operator's short name, such as "conv2d"."""
    return operators.short_name(target(node))


def converts(node: Node) -> bool:
    """Return whether the node quantizes or dequantizes."""
    return node.op == "call_function" and bool(operators.conversion(target(node)))


def is_static_quantize(node: Node) -> bool:
    return target(node) == "quantized_decomposed.quantize_per_tensor.default"


def readers(node: Node) -> list[Node]:
    """The nodes that use its value, looking through quantize and dequantize."""
    found = []
    for user in node.users:
        found += readers(user) if converts(user) else [user]
    return found


def exits(program: ExportedProgram) -> dict[str, list[Node]]:
    """Map each original call's name to its result nodes: those that other calls read."""
    provenances = {node: provenance(node) for node in program.graph.nodes}

    def is_outside(reader: Node, node: Node) -> bool:
        if "choose_qparams" in target(reader) or "_assert" in target(reader):
            return False
        return reader.op == "output" or provenances[reader] != provenances[node]

    results = defaultdict(list)
    for node, call in provenances.items():
        computes = node.op == "call_function" and not converts(call_of(node))
        is_tensor = torch.is_tensor(node.meta.get("val"))
        if computes and is_tensor and any(is_outside(each, node) for each in readers(node)):
            results[call.name].append(node)
    return results


class _Visitor(Interpreter):
    def __init__(self, module: GraphModule, visit: Visit, around: Around) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._visit = visit
        self._around = around

    def run_node(self, node: Node) -> Any:
        """Run a node, skipping the metadata that `Interpreter` prepares only for tracing."""
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        with self._around(node):
            value = getattr(self, node.op)(node.target, args, kwargs)
        return self._visit(node, value)


def run(
    program: ExportedProgram,
    inputs: Sequence[Any],
    visit: Visit,
    state: dict[str, torch.Tensor],
    around: Around = nullcontext,
) -> Any:
    """Run the graph, replacing each node's value with what `visit` returns for it.

    `state` has copies of the buffers that the graph writes to, and the run updates those. So
    neither the inputs nor the program change. Each node runs inside `around(node)`.
    """
    held, signature = weights(program) | state, program.graph_signature
    given = iter(inputs)
    arguments = []
    for spec, node in zip(signature.input_specs, program.graph.nodes):
        is_input = spec.kind == InputKind.USER_INPUT
        value = next(given) if is_input else held[spec.target]
        if is_input and torch.is_tensor(value):
            dtype = node.meta["val"].dtype
            value = value.to(dtype, copy=True, memory_format=torch.contiguous_format)
        arguments.append(value)
    visitor = _Visitor(program.graph_module, visit, around)
    results = visitor.run(*arguments, enable_io_processing=False)
    # A graph that was made functional returns each buffer's new value instead of writing it.
    for spec, value in zip(signature.output_specs, results):
        if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
            state[spec.target] = value
    return results


def copy_weights(program: ExportedProgram, names: Collection[str]) -> dict[str, torch.Tensor]:
    """Copies of the program's tensors with these names. Those that share memory still do."""
    held = weights(program)
    return copy.deepcopy({name: held[name].detach() for name in names if name in held})


def rewrite_negated_sizes(program: ExportedProgram) -> None:
    """Turn `-size`, as in `x[-size:]`, into `size * -1`. An ETRecord cannot store the former."""
    nodes = program.graph.find_nodes(op="call_function", target=operator.neg)
    for node in nodes:
        node.target, node.args = operator.mul, (*node.args, -1)
    if nodes:
        program.graph_module.recompile()


def only_method(manager: Any) -> ExportedProgram:
    """The graph of an ExecuTorch program manager that has one method, whatever its name."""
    (name,) = manager.methods
    return manager.exported_program(name)


def copy_sharing_weights(program: ExportedProgram) -> ExportedProgram:
    """A copy whose graph can be changed. It holds the same weight tensors, and so is cheap."""
    shared = {id(weight): weight for weight in weights(program).values()}
    return copy.deepcopy(program, shared)
