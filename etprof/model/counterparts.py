"""Matches the graph of a model that the user quantized to the graph of its float model.

A recipe starts from the float graph, so each node that it makes records which float call it came
from (its provenance). A model that was quantized elsewhere has no such record. This module adds
one, so that the model can be measured like any recipe's graph.

Calls are paired only where that is certain. They must be in the same module, and either match one
to one in operator and shape, or all map to the float module's only call. The second case covers a
Linear after `quantize_`, which becomes a cast, a matmul, a scaling and an add.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.traceback import NodeSource, NodeSourceAction

from etprof.analysis import operators
from etprof.model import graph

_MAY_VANISH = operators.BATCH_NORMS | operators.IDENTITIES


@dataclass(frozen=True, eq=False)
class _Call:
    """The nodes that came from one call in the original export."""

    nodes: list[Node]
    op: str
    module: str

    @property
    def form(self) -> Hashable:
        return self.op, graph.shape_of(self.nodes[-1])

    @property
    def invocation(self) -> Hashable:
        """Tells apart the calls of a module that runs more than once."""
        return tuple(self.nodes[0].meta.get("nn_module_stack", ()))


def tie(program: ExportedProgram, reference: ExportedProgram) -> bool:
    """Set the provenance of the nodes in `program` to their counterparts in `reference`.

    If `program` lacks a call that quantization would have kept, it is a different model. Then this
    changes nothing and returns False.
    """
    ours, theirs = _calls_by_module(program), _calls_by_module(reference)
    twins: dict[_Call, _Call] = {}
    for module, wanted in theirs.items():
        twins |= _pair(ours.get(module, []), wanted)

    found, live = set(twins.values()), _live_nodes(reference)
    for calls in theirs.values():
        for call in calls:
            if call not in found and call.op not in _MAY_VANISH and call.nodes[-1] in live:
                return False

    origins = {node: twin.nodes[0] for call, twin in twins.items() for node in call.nodes}
    for node in program.graph.nodes:
        if origin := origins.get(graph.call_of(node)):
            node.meta["from_node"] = [NodeSource(origin, "etprof", NodeSourceAction.CREATE)]
        elif _is_call(node):
            _make_own_origin(node)
    graph.claim_branches(program)
    return True


def _pair(ours: list[_Call], theirs: list[_Call]) -> dict[_Call, _Call]:
    """Map one module's quantized calls to their float counterparts, where they have one."""
    our_runs = _group(ours, lambda call: call.invocation)
    their_runs = _group(theirs, lambda call: call.invocation)
    if len(our_runs) == len(their_runs) == len(theirs):
        return {call: twin for run, twin in zip(our_runs.values(), theirs) for call in run}
    twins: dict[_Call, _Call] = {}
    our_forms = _group(ours, lambda call: call.form)
    for form, wanted in _group(theirs, lambda call: call.form).items():
        if len(our_forms[form]) == len(wanted):
            twins.update(zip(our_forms[form], wanted))
    return twins


def _group(calls: Iterable[_Call], key: Callable[[_Call], Hashable]) -> dict[Hashable, list[_Call]]:
    groups = defaultdict(list)
    for call in calls:
        groups[key(call)].append(call)
    return groups


def _calls_by_module(program: ExportedProgram) -> dict[Hashable, list[_Call]]:
    parts = defaultdict(list)
    for node in filter(_is_call, program.graph.nodes):
        parts[graph.provenance(node)].append(node)
    calls = []
    for origin, nodes in parts.items():
        target = origin.target if origin.target.startswith("aten.") else graph.target(nodes[0])
        calls.append(_Call(nodes, operators.short_name(target), graph.module_of(nodes[0])))
    return _group(calls, lambda call: call.module)


def _is_call(node: Node) -> bool:
    is_check = "_assert" in graph.target(node) or graph.shape_of(node) is None
    is_operator = node.op == "call_function" and graph.call_of(node) is node
    return is_operator and not is_check and not graph.converts(node)


def _live_nodes(program: ExportedProgram) -> set[Node]:
    """Return the nodes that depend on an input. Quantization may fold the others into constants."""
    live: set[Node] = set()
    for node in program.graph.nodes:
        is_input = node.name in program.graph_signature.user_inputs
        if is_input or not live.isdisjoint(node.all_input_nodes):
            live.add(node)
    return live


def _make_own_origin(node: Node) -> None:
    """Give a node a provenance name that no float call has, since graphs are matched by name."""
    node.meta.pop("from_node", None)
    origin = NodeSource(node, "etprof", NodeSourceAction.CREATE)
    origin.node_info.name = f"added_{node.name}"
    node.meta["from_node"] = [origin]
