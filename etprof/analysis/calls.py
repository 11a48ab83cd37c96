"""From graphs to the calls of the float model, and the debug handles that stand for each."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PureWindowsPath

from etprof.analysis import operators
from etprof.formats.flatbuffer import ELEMENT_BYTES
from etprof.records.graph import Call, GraphNode, Links, Lowering

_NOT_A_CALL = re.compile(
    r"^(input|weight)$|^(_operator|operator|math)\.|\.(_assert|sym_)|<built-in|^(torch\.)?sym_"
)
_OPERATOR = re.compile(r"\w+\.\w+\.\w+")
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')

Key = tuple[int, str]


def link(
    lowering: Lowering, reference: Sequence[GraphNode] = ()
) -> tuple[tuple[Call, ...], Links, bool]:
    """The calls, their links, and whether they are those of `reference`.

    `reference` is a fresh export of the float model. It knows calls that quantization has folded away, so it is
    preferred; but only if every call that the lowering names is in it.
    """
    calls, keys = _calls(lowering.source, lowering.edge)
    ids = {key: call.id for key, call in zip(keys, calls)}
    fresh = {(call.node, call.module, call.op): call for call in _calls(reference, ())[0]}
    twins = {call.id: fresh.get((call.node, call.module, call.op)) for call in calls}
    same = bool(fresh) and all(twins[call.id] for call in calls if call.node)
    if same:
        taken = {call.id for call in fresh.values()}
        rest = [
            replace(c, id=c.id + "'" * (c.id in taken), inputs=()) for c in calls if not twins[c.id]
        ]
        others = iter(rest)
        ids = {key: (twins[old] or next(others)).id for key, old in ids.items()}
        calls = [*fresh.values(), *rest]

    handles = {
        n.handle: ids[_key(n)] for n in lowering.edge if n.handle is not None and _key(n) in ids
    }
    _adopt(lowering.edge, calls, handles)
    precision = _precisions(lowering.edge, ids)
    links = Links(handles, lowering.instructions, lowering.delegates, lowering.delegate_events)
    return tuple(replace(call, precision=precision.get(call.id, "")) for call in calls), links, same


def calls_of(graph: Sequence[GraphNode]) -> tuple[Call, ...]:
    return tuple(_calls(graph, ())[0])


def _key(node: GraphNode) -> Key:
    return node.provenance.graph, node.provenance.name


def _computes(node: GraphNode) -> bool:
    return not (_NOT_A_CALL.search(node.target) or operators.conversion(node.target))


def _adrift(node: GraphNode) -> bool:
    """Whether undoing an in-place call added this node, under an provenance that is no call of the model."""
    writes_back = operators.short_name(node.target) == "copy" and len(node.inputs) == 2
    return writes_back or (
        _computes(node) and node.provenance.name.startswith("activation_post_process")
    )


def _adopt(edge: Sequence[GraphNode], calls: Sequence[Call], handles: dict[int, str]) -> None:
    """A write-back belongs to the call that made the value. A view taken again is the view call that has no node."""
    by_name, placed = {node.name: node for node in edge}, set(handles.values())
    for node in edge:
        if not _adrift(node) or node.handle is None or node.handle in handles or not node.inputs:
            continue
        maker = handles.get(by_name[node.inputs[-1]].handle or -1, "")
        views = [
            call.id
            for call in calls
            if call.id not in placed and maker in call.inputs and call.shape == node.shape
        ]
        owners = [maker] if len(node.inputs) == 2 else views
        if maker and len(owners) == 1:
            handles[node.handle] = owners[0]


def _calls(source: Sequence[GraphNode], edge: Sequence[GraphNode]) -> tuple[list[Call], list[Key]]:
    """One call for each provenance in `source`, then for each that only `edge` has."""
    graphs = Counter(node.provenance.graph for node in source or edge if _computes(node))
    main = max(graphs, key=graphs.__getitem__, default=0)
    calls: dict[Key, Call] = {}
    numbers: Counter[tuple[str, str]] = Counter()
    for graph in (source, edge):
        parts: dict[Key, list[GraphNode]] = defaultdict(list)
        for node in graph:
            if (
                _computes(node)
                and _key(node) not in calls
                and not (graph is edge and _adrift(node))
            ):
                parts[_key(node)].append(node)
        for key, nodes in parts.items():
            first, last = nodes[0], nodes[-1]
            op = operators.short_name(
                first.provenance.target
                if _OPERATOR.fullmatch(first.provenance.target)
                else first.target
            )
            name = f"{first.module}:{op}#{numbers[first.module, op]}"
            numbers[first.module, op] += 1
            # A name from an inlined subgraph can repeat one of the main graph, so it identifies nothing.
            node_name = key[1] if key[0] == main else ""
            calls[key] = Call(
                name, first.module, op, node_name, (), last.shape, last.dtype, source=_source(first)
            )
        _connect(graph, calls, parts)
    return list(calls.values()), list(calls)


def _connect(
    graph: Sequence[GraphNode], calls: dict[Key, Call], parts: dict[Key, list[GraphNode]]
) -> None:
    """Give each call in `parts` its inputs, weights and MACs. Conversions between calls are looked through."""
    by_name = {node.name: node for node in graph}
    feeds: dict[str, list[GraphNode]] = {}
    live: set[str] = set()
    for node in graph:
        passes = not _computes(node) and node.inputs
        feeds[node.name] = feeds[node.inputs[0]] if passes else [node]
        if node.target == "input" or live.intersection(node.inputs):
            live.add(node.name)
    counted: set[str] = set()
    for key, nodes in parts.items():
        call, read = (
            calls[key],
            [fed for node in nodes for name in node.inputs for fed in feeds[name]],
        )
        weights = {
            node.name: node for node in read if node.target == "weight" and node.name not in counted
        }
        counted |= weights.keys()
        transposed = call.op.startswith("conv_transpose")
        work = [
            operators.macs(
                operators.short_name(n.target),
                [by_name[i].shape for i in n.inputs],
                n.shape,
                transposed,
            )
            for n in nodes
        ]
        known = [each for each in work if not math.isnan(each)]
        calls[key] = replace(
            call,
            inputs=tuple(
                dict.fromkeys(
                    calls[_key(n)].id for n in read if _key(n) != key and _key(n) in calls
                )
            ),
            macs=float(sum(known)) if known else math.nan,
            weight_bytes=sum(
                math.prod(n.shape or ()) * ELEMENT_BYTES.get(n.dtype, 0) for n in weights.values()
            ),
            constant=not any(node.name in live for node in nodes),
        )


def _precisions(edge: Sequence[GraphNode], ids: dict[Key, str]) -> dict[str, str]:
    """A matrix operator is quantized if its second operand, the weight, comes out of a dequantize node."""
    by_name = {node.name: node for node in edge}
    precision: dict[str, str] = {}
    for node in edge:
        op = operators.short_name(node.target)
        if _key(node) not in ids or operators.category(op) != "matrix" or len(node.inputs) < 2:
            continue
        weight = by_name[node.inputs[-1 if op in ("addmm", "baddbmm") else 1]]
        while (
            weight.inputs
            and operators.category(operators.short_name(weight.target)) == "data movement"
        ):
            weight = by_name[weight.inputs[0]]
        precision[ids[_key(node)]] = (
            "quantized" if operators.conversion(weight.target) else node.dtype
        )
    return precision


def _source(node: GraphNode) -> str:
    """The innermost line outside PyTorch itself. The folder is left out, so that a report names no one's disk."""
    frames = [(PureWindowsPath(file), line) for file, line in _FRAME.findall(node.stack_trace)]
    own = [frame for frame in frames if "torch" not in frame[0].parts] or frames
    return f"{own[-1][0].name}:{own[-1][1]}" if own else ""
