"""Finds the layers that another recipe would not quantize either, so that none is advised."""

from collections import defaultdict
from collections.abc import Sequence

from torch.fx import Graph, Node

from etprof.lowering.rewrites import editing, writes
from etprof.model import graph
from etprof.records.graph import Call

_CHANGING = "its weights can change from run to run, and only fixed ones are quantized"
_GROUPED = "XNNPACK's quantizer leaves out a transposed convolution with groups"
_SHARED = (
    "another layer reads the same table in float, so an int8 copy would only be stored beside it"
)


def survey(fx_graph: Graph, calls: Sequence[Call], is_xnnpack: bool) -> dict[str, str]:
    """Map the id of each such layer to the reason, as a clause."""
    changing = _changing(fx_graph)
    tables_in_float = _tables_read_in_float(fx_graph)
    reasons = {}
    for node in fx_graph.nodes:
        if node.op != "call_function" or not graph.schema(node):
            continue
        op, name = graph.op(node), graph.provenance(node).name
        if op not in ("embedding", "linear") and not op.startswith("conv"):
            continue
        weight = editing.arguments(node).get("weight")
        if weight in changing:
            reasons[name] = _CHANGING
        elif op == "embedding" and weight in tables_in_float:
            reasons[name] = _SHARED
        elif is_xnnpack and op.startswith("conv_transpose") and _has_groups(node):
            reasons[name] = _GROUPED
    return {call.id: reasons[call.node] for call in calls if call.node in reasons}


def _has_groups(convolution: Node) -> bool:
    return editing.arguments(convolution)["groups"] > 1


def _changing(fx_graph: Graph) -> set[Node]:
    """The inputs, the weights that are written to, and all that is computed from either."""
    inputs = set(fx_graph.find_nodes(op="placeholder"))
    state = writes.written(fx_graph).intersection(fx_graph.find_nodes(op="get_attr"))
    return editing.computed_from(fx_graph, inputs | state)


def _tables_read_in_float(fx_graph: Graph) -> set[Node]:
    """The weights that a call needs in their stored form, under any of their names."""
    names: dict[int, list[Node]] = defaultdict(list)
    for weight in fx_graph.find_nodes(op="get_attr"):
        names[id(editing.weight_of(weight))].append(weight)

    def reads_float(reader: Node) -> bool:
        op = graph.op(reader)
        reads_no_values = op.startswith("new_") or op.endswith("_like")
        if reads_no_values or editing.value_of(reader) is None:
            return False
        return op not in ("embedding", "linear")  # a delegate stores its own copy for a Linear

    found: set[Node] = set()
    for tied in names.values():
        if any(reads_float(reader) for weight in tied for reader in weight.users):
            found.update(tied)
    return found
