"""Live exported graphs: their nodes as records, where each call's result leaves it, and running them node by node."""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.traceback import NodeSource, NodeSourceAction

from etprof.analysis import operators
from etprof.records.graph import GraphNode, Provenance, Shape

Visit = Callable[[Node, Any], Any]
Around = Callable[[Node], AbstractContextManager[Any]]


def target(node: Node) -> str:
    """As in "aten.conv2d.default", for ATen and edge operators alike."""
    name = getattr(node.target, "__name__", "")
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return f"higher_order.{name}"
    return name if name.count(".") == 2 else str(node.target)


def provenance(node: Node) -> Provenance:
    """The oldest ancestor. Picking one result of a call is part of that call."""
    while node.target is operator.getitem:
        node = node.args[0]
    found, sources = Provenance(id(node.graph), node.name, target(node)), node.meta.get("from_node")
    while sources:
        found, sources = (
            Provenance(sources[-1].graph_id, sources[-1].name, sources[-1].target),
            sources[-1].from_node,
        )
    return found


def module_of(node: Node) -> str:
    stack = node.meta.get("nn_module_stack")
    return next(reversed(stack.values()))[0] if stack else ""


def shape_of(node: Node) -> Shape | None:
    """Of its first result; a dynamic dimension has the example's size."""
    value = _first_tensor(node)
    return (
        None
        if value is None
        else tuple(s if isinstance(s, int) else s.node.hint or 0 for s in value.shape)
    )


def _first_tensor(node: Node) -> torch.Tensor | None:
    value = node.meta.get("val")
    value = value[0] if isinstance(value, list | tuple) and value else value
    return value if isinstance(value, torch.Tensor) else None


def branches(node: Node) -> list[GraphModule]:
    """The subgraphs of `cond` and its kin."""
    held = (
        getattr(node.graph.owning_module, n.target, None)
        for n in node.all_input_nodes
        if n.op == "get_attr"
    )
    return [each for each in held if isinstance(each, GraphModule)]


def claim_branches(program: ExportedProgram) -> None:
    """Make the nodes of subgraphs descend from the call that holds them. Their own names repeat the main graph's."""
    for owner in program.graph.nodes:
        for module in (
            m for branch in branches(owner) for m in branch.modules() if isinstance(m, GraphModule)
        ):
            for node in module.graph.nodes:
                node.meta["from_node"] = [NodeSource(owner, "etprof", NodeSourceAction.CREATE)]


def nodes(program: ExportedProgram) -> tuple[GraphNode, ...]:
    """The graph as records, with the graphs of delegates in place of the calls to them."""
    found: list[GraphNode] = []
    _flatten(program, "", (), found)
    return tuple(found)


def _flatten(
    program: ExportedProgram, prefix: str, arguments: Sequence[str], found: list[GraphNode]
) -> list[str]:
    given = [
        spec.arg.name
        for spec in program.graph_signature.input_specs
        if spec.kind == InputKind.USER_INPUT
    ]
    writers: dict[str, Any] = dict(zip(given, arguments))
    for node in program.graph.nodes:
        inputs: list[Any] = []
        torch.fx.map_arg((node.args, node.kwargs), lambda n: inputs.append(writers.get(n.name)))  # noqa: B023
        inputs = [name for name in inputs if name]
        name = target(node)
        if node.op == "output":
            return inputs
        if node.op == "get_attr" or node.name in writers or "function alloc" in name:
            continue
        if node.target is operator.getitem:
            writers[node.name] = (
                inputs[0] if isinstance(inputs[0], str) else inputs[0][node.args[1]]
            )
        elif name.endswith("executorch_call_delegate"):
            lowered = getattr(program.graph_module, node.args[0].target)
            writers[node.name] = _flatten(
                lowered.original_module, f"{prefix}{node.name}/", inputs, found
            )
        else:
            if node.op == "placeholder":
                name = "input" if node.name in given else "weight"
            writers[node.name] = prefix + node.name
            found.append(_record(node, prefix + node.name, name, inputs))
    return []


def _record(node: Node, name: str, kind: str, inputs: list[str]) -> GraphNode:
    value, meta = _first_tensor(node), node.meta
    dtype = "" if value is None else str(value.dtype).removeprefix("torch.")
    scale = (
        (float(node.args[1]), int(node.args[2]))
        if kind.endswith("quantize_per_tensor.default")
        else None
    )
    trace, handle = meta.get("stack_trace") or "", meta.get("debug_handle")
    return GraphNode(
        name,
        kind,
        provenance(node),
        tuple(inputs),
        module_of(node),
        trace,
        shape_of(node),
        dtype,
        handle,
        scale,
    )


def converts(node: Node) -> bool:
    return node.op == "call_function" and bool(operators.conversion(target(node)))


def is_static_quantize(node: Node) -> bool:
    return target(node) == "quantized_decomposed.quantize_per_tensor.default"


def readers(node: Node) -> list[Node]:
    """The nodes that use its value, looking through quantize and dequantize."""
    return [each for user in node.users for each in (readers(user) if converts(user) else [user])]


def exits(program: ExportedProgram) -> dict[str, list[Node]]:
    """By the name of each provenance, its nodes whose tensors are read outside it: the results of that call."""
    found = defaultdict(list)
    provenances = {node: provenance(node) for node in program.graph.nodes}
    for node, own in provenances.items():
        inner = node.args[0] if node.target is operator.getitem else node
        if (
            node.op == "call_function"
            and isinstance(node.meta.get("val"), torch.Tensor)
            and not converts(inner)
        ):
            outside = (
                each for each in readers(node) if provenances[each] != own or each.op == "output"
            )
            if any(
                "choose_qparams" not in target(each) and "_assert" not in target(each)
                for each in outside
            ):
                found[own.name].append(node)
    return found


class _Visitor(Interpreter):
    def __init__(self, module: GraphModule, visit: Visit, around: Around) -> None:
        super().__init__(module)
        self.extra_traceback, self._visit, self._around = False, visit, around

    def run_node(self, node: Node) -> Any:
        with self._around(node):
            value = super().run_node(node)
        return self._visit(node, value)


def run(
    program: ExportedProgram,
    inputs: Sequence[Any],
    visit: Visit,
    stateful: bool,
    around: Around = nullcontext,
) -> Any:
    """Run the graph, taking as each node's value what `visit` returns for it. The program's state does not change."""
    held, given, arguments = program.constants | program.state_dict, iter(inputs), []
    for spec, node in zip(program.graph_signature.input_specs, program.graph.nodes):
        value = next(given) if spec.kind == InputKind.USER_INPUT else held[spec.target]
        if spec.kind == InputKind.USER_INPUT and isinstance(value, torch.Tensor):
            value = value.to(
                node.meta["val"].dtype, copy=True, memory_format=torch.contiguous_format
            )
        elif stateful and spec.kind != InputKind.PARAMETER and isinstance(value, torch.Tensor):
            value = value.clone()
        arguments.append(value)
    return _Visitor(program.graph_module, visit, around).run(*arguments, enable_io_processing=False)
