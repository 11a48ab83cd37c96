"""Ties the graph of a model that the user quantized to the graph of its float model.

A recipe works on the float graph, so each node that it makes descends from a float call. A model
that was quantized elsewhere has no such history. Here it is given one, and from then on it is
measured as a recipe's graph is.

Calls are paired only where that is certain: within one module, and either one for one in operator
and shape, or all together where the float module makes a single call. The second is how `quantize_`
leaves a Linear: as a cast, a matmul, a scaling and an add.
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
    """The nodes that have one provenance."""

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
    """Make the nodes of `program` descend from those of `reference`.

    If `program` lacks a call that quantization would have kept, it is another model: nothing is
    changed, and the result is False.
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
    """The float counterpart of each of one module's calls that has one."""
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
    """Those that depend on an input. Quantization may compute the others once and for all."""
    live: set[Node] = set()
    for node in program.graph.nodes:
        is_input = node.name in program.graph_signature.user_inputs
        if is_input or not live.isdisjoint(node.all_input_nodes):
            live.add(node)
    return live


def _make_own_origin(node: Node) -> None:
    """Under a name that no float call has, since names are what the two graphs are joined by."""
    node.meta.pop("from_node", None)
    origin = NodeSource(node, "etprof", NodeSourceAction.CREATE)
    origin.node_info.name = f"added_{node.name}"
    node.meta["from_node"] = [origin]
