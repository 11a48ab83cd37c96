"""Reads an ETRecord's graphs and debug handle maps, using only its JSON entries.

ExecuTorch's own reader unpickles weights, evaluates shape strings, and fails on output classes that
the process has not imported. None of that is needed to name layers.
"""

import json
import re
import zipfile
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from etprof.errors import EtprofError
from etprof.formats import files
from etprof.records.graph import GraphNode, Lowering, Provenance

# The recipe goes in the zip comment, because ExecuTorch's reader rejects unknown entries.
COMMENT_PREFIX = b"etprof recipe: "
_EDGE = "edge_dialect_exported_program"
# The edge graphs after the transform passes and (only in etprof's ETRecords) after backend passes.
AFTER_BACKEND = "edge_after_backend"
_LATER_GRAPHS = ("edge_after_transform", AFTER_BACKEND)
_DTYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32",
    8: "float64", 9: "complex32", 10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16",
    14: "uint16", 15: "float8_e5m2", 16: "float8_e4m3fn",
}  # fmt: skip
_REMAKE = (
    "make a new one with etprof.generate_etrecord, "
    "or to_edge_transform_and_lower(..., generate_etrecord=True)"
)
_MAX_ENTRIES = 10_000

Json = dict[str, Any]


def read(path: files.FilePath, method: str | None = None) -> Lowering:
    """Read the graphs and maps of `method`, which defaults to the only method or to "forward"."""
    file = files.expect(path, "etrecord")
    with files.reading(file, _REMAKE), zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        if len(names) > _MAX_ENTRIES:
            cause = f"it has {len(names):,} entries, and the limit is {_MAX_ENTRIES:,}"
            raise files.refusal(file, cause, _REMAKE)
        entry = partial(_entry, file, archive)
        maps = entry("debug_handle_map")
        if not maps or not any(name.startswith(_EDGE) for name in names):
            cause = "it is too old or incomplete: it holds no edge graph or no handle map"
            raise files.refusal(file, cause, _REMAKE)

        method = method or (next(iter(maps)) if len(maps) == 1 else "forward")
        places = [f"{_EDGE}/{method}"]
        # a single method is stored as "forward", whatever its name
        is_only_method = sum(map(bool, maps.values())) <= 1
        if is_only_method:
            places += [f"{_EDGE}/forward", _EDGE]
        place = next((name for name in places if name in names), None)
        if method not in maps or place is None:
            cause = f"{file.name} has no method {method!r}"
            raise EtprofError("Choosing the method", cause, f"method= one of {list(maps)}")

        edge = _Graph(0).read(entry(place))
        for name in _LATER_GRAPHS:
            edge = with_later_graph(edge, _Graph(0, f"{name}:").read(entry(f"{name}/{method}")))
        exported = entry("exported_program") if method == "forward" or is_only_method else {}
        source = _Graph(entry("export_graph_id") or 0).read(exported)
        delegates = entry("delegate_map").get(method, {})
        _, _, recipe = archive.comment.partition(COMMENT_PREFIX)
        return lowering(source, edge, maps[method], delegates, recipe.decode())


def with_later_graph(
    edge: tuple[GraphNode, ...], later: tuple[GraphNode, ...]
) -> tuple[GraphNode, ...]:
    """Join two graphs' nodes. If a pass renumbered the debug handles, drop the earlier handles."""
    before, after = _origins(edge), _origins(later)
    if any(before[handle].isdisjoint(after[handle]) for handle in before.keys() & after.keys()):
        edge = tuple(replace(node, handle=None) for node in edge)
    return edge + later


def _origins(graph: tuple[GraphNode, ...]) -> dict[int, set[str]]:
    """Map each debug handle to the exported nodes that its ATen operators came from."""
    origins = defaultdict(set)
    for node in graph:
        has_history = not node.provenance.name.startswith("handle_")
        if node.handle is not None and node.target.startswith("aten.") and has_history:
            origins[node.handle].add(node.provenance.name)
    return origins


def methods(path: files.FilePath) -> list[str]:
    """Return the names of the methods that have instructions."""
    file = files.expect(path, "etrecord")
    with files.reading(file, _REMAKE), zipfile.ZipFile(file) as archive:
        return [name for name, held in _entry(file, archive, "debug_handle_map").items() if held]


def _entry(file: Path, archive: zipfile.ZipFile, name: str) -> Any:
    """Parse a zip entry as JSON, or return {} if the entry is missing."""
    if name not in archive.namelist():
        return {}
    size, limit = archive.getinfo(name).file_size, files.MAX_JSON_BYTES
    if size > limit:
        cause = f"{name} is too large: it unpacks to {size:,} bytes, and the limit is {limit:,}"
        raise files.refusal(file, cause, _REMAKE)
    with archive.open(name) as stream:
        return json.loads(stream.read(size))


def lowering(
    source: tuple[GraphNode, ...],
    edge: tuple[GraphNode, ...],
    handles: dict,
    delegates: dict,
    recipe: str = "",
) -> Lowering:
    """Build a `Lowering` from ExecuTorch's `debug_handle_map` and `delegate_map` for one method."""
    instructions = {int(index): _handles(value) for index, value in handles.items()}
    if any(re.search(r"[._]out$", node.target) for node in edge):
        edge = tuple(_before_emission(node, instructions) for node in edge)
    ids, events = {}, {}
    for index, delegate in delegates.items():
        stated = delegate["delegate_map"] or {}
        ids[int(index)] = delegate["name"]
        events[int(index)] = {str(event): _handles(value) for event, value in stated.items()}
    return Lowering(source, edge, instructions, ids, events, recipe)


def _handles(value: Any) -> tuple[int, ...]:
    """Normalize a map value, which may be one handle, a list or None, to a tuple."""
    listed = value if isinstance(value, list | tuple) else [value]
    return tuple(int(each) for each in listed if each is not None)


def _before_emission(node: GraphNode, instructions: dict[int, tuple[int, ...]]) -> GraphNode:
    """Restore a kernel's debug handle, which `to_executorch` overwrites with its instruction."""
    is_kernel = re.fullmatch(r"\w+\.\w+\.\w+", node.target) and "memory." not in node.target
    is_delegated = "/" in node.name
    if node.handle is None or is_delegated or not is_kernel:
        return node
    return replace(node, handle=next(iter(instructions.get(node.handle, ())), None))


class _Graph:
    """Flattens a serialized program, inlining each delegate's graph at the call to it."""

    def __init__(self, graph_id: int, prefix: str = "") -> None:
        self.graph_id, self.prefix = graph_id, prefix
        self.writers: dict[str, str] = {}  # maps a tensor's name to the node that writes it
        self.nodes: list[GraphNode] = []

    def read(self, program: Json, arguments: list[str] | None = None) -> tuple[GraphNode, ...]:
        if not program:
            return ()
        graph, signature = program["graph_module"]["graph"], program["graph_module"]["signature"]
        self.values = graph["tensor_values"]
        specs = [spec.get("user_input") for spec in signature.get("input_specs", [])]
        given = signature.get("user_inputs") or _names(specs)
        self.writers |= dict(zip(given, arguments or ()))
        state = _written_buffers(signature)
        for name in _names(graph["inputs"]):
            if name not in self.writers:
                self._add(name, "input" if name in given else "weight", [name], [], {})
                self.nodes[-1] = replace(self.nodes[-1], is_state=name in state)
        for index, node in enumerate(graph["nodes"]):
            self._node(node, node.get("name") or f"node_{index}")
        self.outputs = [self.writers.get(name, "") for name in _names(graph["outputs"])]
        return tuple(self.nodes)

    def _node(self, node: Json, name: str) -> None:
        arguments = [each["arg"] for each in node["inputs"]]
        inputs = [self.writers[each] for each in _names(arguments) if each in self.writers]
        outputs, target = _names(node["outputs"]), re.sub(r"^.*?\bops\.", "", node["target"])
        if target.endswith("executorch_call_delegate"):
            inner = _Graph(self.graph_id, f"{self.prefix}{name}/")
            lowered = json.loads(arguments[0]["as_string"])
            self.nodes += inner.read(lowered["original_module"], inputs)
            self.writers |= dict(zip(outputs, inner.outputs))
        elif target.endswith("getitem") and inputs:
            self.writers |= dict.fromkeys(outputs, inputs[0])
        elif not target.endswith("memory.alloc"):
            static = "quantize_per_tensor.default" in target
            scale = (arguments[1]["as_float"], arguments[2]["as_int"]) if static else None
            self._add(name, target, outputs, inputs, node["metadata"], scale)

    def _add(
        self,
        name: str,
        target: str,
        outputs: list[str],
        inputs: list[str],
        metadata: Json,
        scale: Any = None,
    ) -> None:
        handle = int(metadata["debug_handle"]) if metadata.get("debug_handle") else None
        # Old records have no `from_node`. There the parts of one operator share one handle.
        own_name = name if handle is None else f"handle_{handle}"
        provenance = Provenance(self.graph_id, own_name, target)
        sources = json.loads(metadata.get("from_node") or "[]")
        while sources:
            source = sources[-1]
            provenance = Provenance(source["graph_id"], source["name"], source["target"])
            sources = source["from_node"]

        module = _module(metadata.get("nn_module_stack", ""))
        node = GraphNode(
            self.prefix + name,
            target,
            provenance,
            tuple(inputs),
            module,
            stack_trace=str(metadata.get("stack_trace", "")),
            handle=handle,
            quantization=scale,
        )
        if outputs and (value := self.values.get(outputs[0])):
            value = value.get("meta", value)
            shape, dtype = tuple(map(_size, value["sizes"])), _DTYPES.get(value["dtype"], "")
            node = replace(node, shape=shape, dtype=dtype, formulas=_formulas(value["sizes"]))
        self.nodes.append(node)
        self.writers |= dict.fromkeys(outputs, node.name)


def _written_buffers(signature: Json) -> list[str]:
    """Return the names of the graph inputs that are mutated buffers."""
    mutations = [spec.get("buffer_mutation") for spec in signature.get("output_specs", [])]
    written = {each["buffer_name"] for each in mutations if each}
    buffers = [spec.get("buffer") for spec in signature.get("input_specs", [])]
    return _names([each for each in buffers if each and each["buffer_name"] in written])


def _names(argument: Any) -> list[str]:
    """The names of the tensors in a serialized argument, or in a list of them."""
    if isinstance(argument, list):
        return [name for each in argument for name in _names(each)]
    if not isinstance(argument, dict):
        return []
    if "name" in argument:
        return [argument["name"]]
    holders = ("arg", "as_tensor", "as_tensors", "as_optional_tensors")
    return _names([argument.get(key) for key in holders])


def _size(size: Json) -> int:
    """Return a dimension's size. For a dynamic dimension, this is its size in the example input."""
    if size.get("as_int") is None:
        size = size["as_expr"].get("hint") or {"as_int": 0}
    return int(size["as_int"])


def _formulas(sizes: list[Json]) -> tuple[str, ...]:
    if not any(size.get("as_expr") for size in sizes):
        return ()
    return tuple(
        str(size["as_expr"]["expr_str"] if size.get("as_expr") else size["as_int"])
        for size in sizes
    )


def _module(stack: str) -> str:
    """Return the innermost module path in "key,path,type;key,path,type".

    A path may itself contain commas and semicolons.
    """
    between = r";(?=L__|L\[|\d+(?:@\d+)?,)" if re.match(r"L__|L\[|\d+,", stack) else ";"
    # Strict export lists a module held in a global variable, outside the model, as "G['name']".
    entries = [each for each in re.split(between, stack) if ",G['" not in each] or [""]
    *fields, _ = entries[-1].split(",")
    if fields and re.fullmatch(r"\d+(@\d+)?", fields[0]):  # a strict export's key is a number
        return ",".join(fields[1:])
    # the key ends with the path, so both have the same number of commas
    return ",".join(fields[len(fields) // 2 :])
