"""Finds the float model's operator calls in its graphs, and maps debug handles to them."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PureWindowsPath

from etprof.analysis import operators
from etprof.analysis.attribution import partitions
from etprof.delegates import reader_for
from etprof.formats.flatbuffer import ELEMENT_BYTES
from etprof.records.graph import Call, GraphNode, Links, Lowering, Shape
from etprof.records.places import is_layer_id

_NOT_A_CALL = re.compile(
    r"^(input|weight)$|^(_operator|operator|math)\.|\.(_assert|sym_)|<built-in|^(torch\.)?sym_"
    r"|\.access_subclass_inner_tensor"  # it only picks a part of a torchao weight
)
_OPERATOR = re.compile(r"\w+\.\w+\.\w+")
_FRAME = re.compile(r'File "([^"]+)", line (\d+).*(?:\n(?!\s*File ")(.*))?')
_LIBRARY = re.compile(
    r"-packages[/\\](torch|torchao|executorch)[/\\]|torch[/\\]nn[/\\]"
    r"|etprof[/\\](model|lowering|scenarios|capture)[/\\]"  # older ETRecords name capture/
    r"|^<eval_with_key>"
)
_CELL = re.compile(r"ipykernel_\d+[/\\]\d+\.py$|^<ipython-input-")
_LINE_CHARACTERS = 120

# The graph and node name of a provenance, shared by all the nodes of one call.
Key = tuple[int, str]


def link(
    lowering: Lowering, reference: Sequence[GraphNode] = ()
) -> tuple[tuple[Call, ...], Links, bool]:
    """Return the calls, their links to the program, and whether the calls came from `reference`.

    `reference` is a fresh export of the float model. It still has the calls that quantization
    folded away, so it is preferred, provided that it contains every call named in the lowering.
    """
    # Only the edge graph marks which buffers are mutated. The other graphs mutate them in place.
    state = {node.name for node in lowering.edge if node.is_state}
    by_key = _calls(_with_state(lowering.source, state), lowering.edge)
    calls = list(by_key.values())
    fresh = {_identity(call): call for call in calls_of(_with_state(reference, state))}
    same = bool(fresh) and all(_identity(call) in fresh for call in calls if call.node)
    if same:
        calls = list(fresh.values())
        taken = {call.id for call in calls}
        for key, call in by_key.items():
            if _identity(call) in fresh:
                by_key[key] = fresh[_identity(call)]
            else:
                by_key[key] = replace(
                    call, id=f"{call.id}'" if call.id in taken else call.id, inputs=()
                )
                calls.append(by_key[key])

    ids = {node.name: by_key[_key(node)].id for node in lowering.edge if _key(node) in by_key}
    handles = {
        n.handle: ids[n.name] for n in lowering.edge if n.handle is not None and n.name in ids
    }
    _assign_orphans(lowering.edge, calls, handles)
    backends = {index: reader_for(name).backend for index, name in lowering.delegates.items()}
    links = Links(
        handles,
        lowering.instructions,
        backends,
        lowering.delegate_events,
        edge_nodes=partitions.edge_nodes(lowering, handles),
        library_operators=partitions.library_operators(lowering),
        has_default_scales=_has_default_scales(lowering.edge),
    )
    precision = _precisions(lowering.edge, ids, _calls_without_int8_matmul(links))
    for index in partitions.float16_delegates(lowering):
        in_float = [call for call in links.calls_at(index) if precision.get(call) == "float32"]
        precision |= dict.fromkeys(in_float, "float16")
    calls = _with_lowered_macs(calls, lowering.edge, ids)
    return tuple(replace(call, precision=precision.get(call.id, "")) for call in calls), links, same


def _with_lowered_macs(
    calls: Sequence[Call], edge: Sequence[GraphNode], ids: dict[str, str]
) -> list[Call]:
    """Count the MACs of an einsum, an LSTM cell or the like from the products that it became."""
    shapes = {node.name: node.shape for node in edge}
    uncounted = {call.id: call for call in calls if math.isnan(call.macs)}
    totals: dict[str, float] = defaultdict(float)
    for node in edge:
        call = uncounted.get(ids.get(node.name, ""))
        if call and operators.short_name(node.target) in ("mm", "bmm", "addmm", "linear"):
            totals[call.id] += _macs(node, shapes, call)
    return [replace(call, macs=totals.get(call.id, call.macs)) for call in calls]


def _has_default_scales(nodes: Sequence[GraphNode]) -> bool:
    """Whether most scales are 1 with a zero point of 0, as an uncalibrated observer leaves them.

    It cannot require all of them, because some tensors have a fixed scale and no observer, such as
    the output of a sigmoid.
    """
    static = [node.quantization for node in nodes if node.quantization]
    return static.count((1.0, 0)) > len(static) / 2


def calls_of(graph: Sequence[GraphNode]) -> tuple[Call, ...]:
    return tuple(_calls(graph, ()).values())


def _with_state(graph: Sequence[GraphNode], state: set[str]) -> list[GraphNode]:
    return [replace(node, is_state=True) if node.name in state else node for node in graph]


def _identity(call: Call) -> tuple[str, str, str]:
    """Return a key that identifies the same call in another export of the same model."""
    return call.node, call.module, call.op


def _key(node: GraphNode) -> Key:
    return node.provenance.graph, node.provenance.name


def _computes(node: GraphNode) -> bool:
    return not (_NOT_A_CALL.search(node.target) or operators.conversion(node.target))


def _is_orphan(node: GraphNode) -> bool:
    """Whether functionalization added this node, with a provenance that names no call."""
    writes_back = operators.short_name(node.target) == "copy" and len(node.inputs) == 2
    under_observer = node.provenance.name.startswith("activation_post_process")
    return writes_back or (_computes(node) and under_observer)


def _assign_orphans(
    edge: Sequence[GraphNode], calls: Sequence[Call], handles: dict[int, str]
) -> None:
    """Add the debug handles of orphan nodes (see `_is_orphan`) to `handles`.

    A copy back into a mutated tensor belongs to the call that computed the value. A regenerated
    view belongs to the view call that has no node yet.
    """
    by_name, placed = {node.name: node for node in edge}, set(handles.values())
    for node in filter(_is_orphan, edge):
        if node.handle is None or node.handle in handles or not node.inputs:
            continue
        producer = handles.get(by_name[node.inputs[-1]].handle or -1, "")
        readers = [call for call in calls if producer in call.inputs and call.id not in placed]
        views = [call.id for call in readers if call.shape == node.shape]
        owners = [producer] if len(node.inputs) == 2 else views
        if producer and len(owners) == 1:
            handles[node.handle] = owners[0]


def _calls(source: Sequence[GraphNode], edge: Sequence[GraphNode]) -> dict[Key, Call]:
    """Build one call for each provenance in `source`, then for each that only `edge` has."""
    graphs = Counter(node.provenance.graph for node in source or edge if _computes(node))
    main = max(graphs, key=graphs.__getitem__, default=0)
    calls: dict[Key, Call] = {}
    numbers: Counter[str] = Counter()
    for graph in (source, edge):
        parts: dict[Key, list[GraphNode]] = defaultdict(list)
        for node in filter(_computes, graph):
            if _key(node) not in calls and not (graph is edge and _is_orphan(node)):
                parts[_key(node)].append(node)
        for key, nodes in parts.items():
            first, last = nodes[0], nodes[-1]
            oldest = first.provenance
            op = operators.short_name(
                oldest.target if _OPERATOR.fullmatch(oldest.target) else first.target
            )
            name = f"{first.module}:{op}"
            calls[key] = Call(
                f"{name}#{numbers[name]}",
                first.module,
                op,
                # A name in an inlined subgraph may repeat one in the main graph, so leave it out.
                node=oldest.name if oldest.graph == main else "",
                shape=last.shape,
                dtype=last.dtype,
                source=source_line(first.stack_trace),
            )
            numbers[name] += 1
        _connect(graph, calls, parts)
    return calls


def _connect(
    graph: Sequence[GraphNode], calls: dict[Key, Call], parts: dict[Key, list[GraphNode]]
) -> None:
    """Fill in the inputs, weight size and MAC count of each call in `parts`."""
    shapes = {node.name: node.shape for node in graph}
    producers: dict[str, GraphNode] = {}  # the node that computes each value, skipping conversions
    live = _reached_by_inputs(graph)  # the values that depend on an input of the model
    for node in graph:
        producers[node.name] = (
            producers[node.inputs[0]] if node.inputs and not _computes(node) else node
        )

    counted: set[GraphNode] = set()
    for key, nodes in parts.items():
        read = [producers[name] for node in nodes for name in node.inputs]
        inputs = [calls[each].id for each in map(_key, read) if each != key and each in calls]
        weights = {node for node in read if node.target == "weight" and not node.is_state}
        weights -= counted
        counted |= weights
        work = [_macs(node, shapes, calls[key]) for node in nodes]
        is_sized = not any(node.formulas and node.shape is None for node in (*nodes, *read))
        known = [each for each in work if is_sized and not math.isnan(each)]
        calls[key] = replace(
            calls[key],
            inputs=tuple(dict.fromkeys(inputs)),
            macs=float(sum(known)) if known else math.nan,
            weight_bytes=sum(map(_bytes, weights)),
            constant=not any(node.name in live for node in nodes),
            reads_input=any(node.target == "input" for node in read),
        )


def _macs(node: GraphNode, shapes: dict[str, Shape | None], call: Call) -> float:
    op, operands = operators.short_name(node.target), [shapes[name] for name in node.inputs]
    return operators.macs(op, operands, node.shape, call.op.startswith("conv_transpose"))


def _bytes(node: GraphNode) -> int:
    return math.prod(node.shape or ()) * ELEMENT_BYTES.get(node.dtype, 0)


def _calls_without_int8_matmul(links: Links) -> set[str]:
    """The calls inside delegates that multiply two activations only in float."""
    found: set[str] = set()
    for index, backend in links.delegates.items():
        if not reader_for(backend).has_int8_matmul:
            found.update(links.calls_at(index))
    return found


def _precisions(
    edge: Sequence[GraphNode], ids: dict[str, str], without_int8_matmul: set[str]
) -> dict[str, str]:
    """Return the precision of each matrix operator, by its call's id.

    An operator with a stored weight is quantized if that weight comes out of a dequantize node.
    That is not enough for a product of two activations, as in attention: a float operator after a
    quantized layer reads a dequantize node too. So both operands and the result must be quantized,
    and the backend must have an integer kernel.
    """
    by_name = {node.name: node for node in edge}

    def origin(name: str) -> GraphNode:
        """The node that computed a value, looking through views and copies."""
        node = by_name[name]
        while node.inputs and _moves_data(node):
            node = by_name[node.inputs[0]]
        return node

    activations = _reached_by_inputs(edge)
    quantizes = [node for node in edge if operators.conversion(node.target) == "quantize"]
    quantized_results = {origin(node.inputs[0]).name for node in quantizes if node.inputs}
    precision = {}
    for node in edge:
        op = operators.short_name(node.target)
        if node.name not in ids or operators.category(op) != "matrix" or len(node.inputs) < 2:
            continue
        left, right = map(
            origin, node.inputs[-2:] if op in ("addmm", "baddbmm") else node.inputs[:2]
        )
        is_quantized = bool(operators.conversion(right.target))
        if is_quantized and right.name in activations:
            is_quantized = (
                bool(operators.conversion(left.target))
                and node.name in quantized_results
                and ids[node.name] not in without_int8_matmul
            )
        precision[ids[node.name]] = "quantized" if is_quantized else node.dtype
    return precision


def _reached_by_inputs(graph: Sequence[GraphNode]) -> set[str]:
    """Return the names of the values that depend on an input of the model, or on its state."""
    reached: set[str] = set()
    for node in graph:
        if node.target == "input" or node.is_state or reached.intersection(node.inputs):
            reached.add(node.name)
    return reached


def _moves_data(node: GraphNode) -> bool:
    return operators.category(operators.short_name(node.target)) == "data movement"


def source_line(stack_trace: str) -> str:
    """Return the innermost line of the model's own code, as in "net.py:12: x = self.stem(x)".

    The folder is left out, so that a shared report does not reveal the user's paths.
    """
    own = [frame for frame in _FRAME.findall(stack_trace) if not _LIBRARY.search(frame[0])]
    if not own:
        return ""
    file, line, text = own[-1]
    name = "a notebook cell" if _CELL.search(file) else PureWindowsPath(file).name
    place = f"{name}:{line}"
    return f"{place}: {text.strip()[:_LINE_CHARACTERS]}" if text.strip() else place


def lineage(place: str) -> list[str]:
    """Return the ancestors of a module or layer, from the root module ("") down to itself."""
    if is_layer_id(place):
        return [*lineage(place.rpartition(":")[0]), place]
    path = place.split(".") if place else []
    return [".".join(path[:depth]) for depth in range(len(path) + 1)]


def places(calls: Sequence[Call]) -> dict[str, str]:
    """Return each call's name in a recipe: its module, or its id if the module has submodules."""
    parents = {""}
    for call in calls:
        parents.update(lineage(call.module)[:-1])
    return {call.id: call.id if call.module in parents else call.module for call in calls}
