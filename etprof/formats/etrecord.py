"""An ETRecord's graphs and maps, from its JSON alone.

The stock reader unpickles weights and evaluates shape strings, and fails on output classes that the process has
not imported. None of that is needed to name layers.
"""

import json
import re
import zipfile
from dataclasses import replace
from typing import Any

from etprof.errors import EtprofError
from etprof.formats import files, pte
from etprof.records.graph import GraphNode, Lowering, Provenance

COMMENT_PREFIX = (
    b"etprof recipe: "  # the stock reader refuses an entry that it does not know, but not a comment
)
_EDGE = "edge_dialect_exported_program"
_DTYPES = dict(
    enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"), 1)
)
_DTYPES |= dict(
    enumerate(("complex32", "complex64", "complex128", "bool", "bfloat16", "uint16"), 9)
)
_DTYPES |= {15: "float8_e5m2", 16: "float8_e4m3fn"}
_REMAKE = "make a new one with etprof.generate_etrecord, or to_edge_transform_and_lower(..., generate_etrecord=True)"
_MAX_ENTRIES = 10_000

Json = dict[str, Any]


def read(path: files.FilePath, method: str | None = None) -> Lowering:
    file = files.expect(path, "etrecord")
    with files.reading(file, _REMAKE), zipfile.ZipFile(file) as archive:
        names = set(archive.namelist())
        if len(names) > _MAX_ENTRIES:
            raise files.refusal(
                file, f"it has {len(names):,} entries, and the limit is {_MAX_ENTRIES:,}", _REMAKE
            )

        def entry(name: str) -> Any:
            if name not in names:
                return {}
            size = archive.getinfo(name).file_size
            if size > files.MAX_JSON_BYTES:
                cause = f"{name} is too large: it unpacks to {size:,} bytes, and the limit is {files.MAX_JSON_BYTES:,}"
                raise files.refusal(file, cause, _REMAKE)
            with archive.open(name) as stream:
                return json.loads(stream.read(size))

        maps = entry("debug_handle_map")
        method = method or (next(iter(maps)) if len(maps) == 1 else "forward")
        # The graph of a program's only method is filed under "forward", whatever the method's name.
        places = [f"{_EDGE}/{method}"] + [f"{_EDGE}/forward", _EDGE] * (
            len([m for m in maps.values() if m]) <= 1
        )
        graphs = [name for name in places if name in names]
        if not maps or not any(name.startswith(_EDGE) for name in names):
            raise files.refusal(
                file,
                "it is too old or incomplete: it holds no edge graph or no handle map",
                _REMAKE,
            )
        if method not in maps or not graphs:
            cause = f"{file.name} has no method {method!r}"
            raise EtprofError("Choosing the method", cause, f"method= one of {list(maps)}")

        edge = _Graph(0).read(entry(graphs[0]))
        edge += _Graph(0, "transformed/").read(entry(f"edge_after_transform/{method}"))
        source = _Graph(entry("export_graph_id") or 0).read(
            entry("exported_program") if method == "forward" else {}
        )
        delegates = entry("delegate_map").get(method, {})
        recipe = (
            archive.comment.removeprefix(COMMENT_PREFIX)
            if archive.comment.startswith(COMMENT_PREFIX)
            else b""
        )
        return lowering(source, edge, maps[method], delegates, recipe.decode())


def lowering(
    source: tuple[GraphNode, ...],
    edge: tuple[GraphNode, ...],
    handles: dict,
    delegates: dict,
    recipe: str = "",
) -> Lowering:
    """A `Lowering`, from ExecuTorch's `debug_handle_map` and `delegate_map` of one method."""

    def many(value: Any) -> tuple[int, ...]:
        return tuple(
            int(each)
            for each in (value if isinstance(value, list | tuple) else [value])
            if each is not None
        )

    instructions = {int(index): many(value) for index, value in handles.items()}
    if any(re.search(r"[._]out$", node.target) for node in edge):
        edge = tuple(_before_emission(node, instructions) for node in edge)
    return Lowering(
        source,
        edge,
        instructions,
        {int(index): pte.backend_name(entry["name"]) for index, entry in delegates.items()},
        {
            int(index): {
                str(event): many(value) for event, value in (entry["delegate_map"] or {}).items()
            }
            for index, entry in delegates.items()
        },
        recipe,
    )


def _before_emission(node: GraphNode, instructions: dict[int, tuple[int, ...]]) -> GraphNode:
    """`to_executorch` works in place, and leaves each kernel's instruction index where its debug handle was."""
    if (
        node.handle is None
        or "/" in node.name
        or not re.fullmatch(r"\w+\.\w+\.\w+", node.target)
        or "memory." in node.target
    ):
        return node
    return replace(node, handle=next(iter(instructions.get(node.handle, ())), None))


class _Graph:
    """Flattens a serialized program, with the graphs of its delegates in place of the calls to them."""

    def __init__(self, graph_id: int, prefix: str = "") -> None:
        self.graph_id, self.prefix = graph_id, prefix
        self.writers: dict[str, str] = {}  # a tensor's name to its node's
        self.nodes: list[GraphNode] = []

    def read(self, program: Json, arguments: list[str] | None = None) -> tuple[GraphNode, ...]:
        if not program:
            return ()
        graph, signature = program["graph_module"]["graph"], program["graph_module"]["signature"]
        self.values = graph["tensor_values"]
        specs = signature.get("input_specs", [])
        given = signature.get("user_inputs") or _names(
            [spec["user_input"] for spec in specs if "user_input" in spec]
        )
        self.writers |= dict(zip(given, arguments or ()))
        for name in _names(graph["inputs"]):
            if name not in self.writers:
                self._add(name, "input" if name in given else "weight", [name], [], {})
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
            self.nodes += inner.read(
                json.loads(arguments[0]["as_string"])["original_module"], inputs
            )
            self.writers |= dict(zip(outputs, inner.outputs))
        elif target.endswith("memory.alloc"):
            return
        elif target.endswith("getitem") and inputs:
            self.writers |= dict.fromkeys(outputs, inputs[0])
        else:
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
        # Old records have no `from_node`; there the parts of one operator are known by their one handle.
        provenance = Provenance(
            self.graph_id, name if handle is None else f"handle_{handle}", target
        )
        sources = json.loads(metadata.get("from_node") or "[]")
        while sources:
            provenance = Provenance(
                sources[-1]["graph_id"], sources[-1]["name"], sources[-1]["target"]
            )
            sources = sources[-1]["from_node"]
        value = self.values.get(outputs[0]) if outputs else None
        value = value and value.get("meta", value)
        shape = tuple(map(_size, value["sizes"])) if value else None
        dtype = _DTYPES.get(value["dtype"], "") if value else ""
        module, trace = (
            _module(metadata.get("nn_module_stack", "")),
            str(metadata.get("stack_trace", "")),
        )
        name = self.prefix + name
        self.nodes.append(
            GraphNode(
                name, target, provenance, tuple(inputs), module, trace, shape, dtype, handle, scale
            )
        )
        self.writers |= dict.fromkeys(outputs, name)


def _names(argument: Any) -> list[str]:
    """The names of the tensors in a serialized argument, or in a list of them."""
    if isinstance(argument, list):
        return [name for each in argument for name in _names(each)]
    if not isinstance(argument, dict):
        return []
    if "name" in argument:
        return [argument["name"]]
    return _names(
        [argument.get(key) for key in ("arg", "as_tensor", "as_tensors", "as_optional_tensors")]
    )


def _size(size: Json) -> int:
    """A dimension; for a dynamic one, the example's."""
    if size.get("as_int") is None:
        size = size["as_expr"].get("hint") or {"as_int": 0}
    return int(size["as_int"])


def _module(stack: str) -> str:
    """The innermost path in "key,path,type;key,path,type". A path may itself hold either mark."""
    fields = re.split(r";(?=L__|L\[)" if re.match(r"L__|L\[", stack) else ";", stack)[-1].split(
        ","
    )[:-1]
    return ",".join(
        fields[len(fields) // 2 :]
    )  # the key ends in the path, so it has as many commas
