"""Loads an ETRecord's graphs, with their weights, as exported programs.

Unlike formats/etrecord.py, this uses ExecuTorch's own deserializer, which evaluates code from the
file. ExecuTorch's `parse_etrecord` is not used, since it loads every graph, and fails on output
classes that this process has not imported.
"""

import io
import json
import re
import zipfile
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from etprof.upstream import private

_EDGE = "edge_dialect_exported_program"
_EXAMPLE = "representative_inputs"
_PLAIN_CONTAINERS = (None, "builtins.tuple", "builtins.list", "builtins.dict")
# The modules that define operators outside ATen, by the operators' namespace.
_OPERATOR_MODULES = {
    "quantized_decomposed": "executorch.kernels.quantized",
    "torchao": "torchao.quantization",
    "llama": "executorch.extension.llm.custom_ops.custom_ops",
}

Json = dict[str, Any]


def read_example(etrecord: Path) -> list[Any] | None:
    """The flat example input, or None if the ETRecord has none."""
    with zipfile.ZipFile(etrecord) as archive:
        if _EXAMPLE not in archive.namelist():
            return None
        return list(torch.load(io.BytesIO(archive.read(_EXAMPLE)), weights_only=True))


def read_edge(etrecord: Path, method: str) -> ExportedProgram:
    """The graph that the partitioners were given: after the recipe and the user's passes."""
    with zipfile.ZipFile(etrecord) as archive:
        # A single method is stored as "forward", whatever its name.
        known = f"edge_after_transform/{method}", f"{_EDGE}/{method}", f"{_EDGE}/forward", _EDGE
        entry = next(each for each in known if each in archive.namelist())
        return _read(archive, entry, flatten=False)


def read_model(etrecord: Path) -> torch.nn.Module:
    """The model before the recipe. It takes flat inputs, and returns a flat tuple."""
    with zipfile.ZipFile(etrecord) as archive:
        return _read(archive, "exported_program", flatten=True).module(check_guards=False)


def operator_modules(graph_text: str) -> list[str]:
    """The modules to import before a graph can be loaded, given its code or its JSON."""
    modules = _OPERATOR_MODULES.items()
    return [module for name, module in modules if re.search(rf"\b{name}[._]", graph_text)]


def _read(archive: zipfile.ZipFile, entry: str, flatten: bool) -> ExportedProgram:
    from executorch.exir.serde.export_serialize import SerializedArtifact
    from executorch.exir.serde.serialize import deserialize

    content = json.loads(archive.read(entry), object_hook=_without_stack_trace)
    _simplify_nesting(content["graph_module"], flatten)
    text = json.dumps(content)
    for module in operator_modules(text):
        import_module(module)
    held = [archive.read(f"{entry}_{part}") for part in ("state_dict", "constants")]
    return deserialize(SerializedArtifact(text.encode(), *held, b""))


def _without_stack_trace(entry: Json) -> Json:
    """Stack traces hold the user's paths and source code."""
    entry.pop("stack_trace", None)
    return entry


def _simplify_nesting(module: Json, flatten: bool) -> None:
    """Make the inputs or outputs flat if they are nested in classes, which may not be imported."""
    root = module["module_call_graph"][0]
    module["module_call_graph"] = [root]
    signature, pytree = root["signature"], private.pytree
    for field in ("in_spec", "out_spec"):
        _, spec = json.loads(signature[field])
        if flatten or not _is_plain(spec):
            leaves = (0,) * _count_leaves(spec)
            flat: Any = (leaves, {}) if field == "in_spec" else leaves
            signature[field] = pytree.treespec_dumps(pytree.tree_structure(flat))


def _is_plain(spec: Json) -> bool:
    return spec["type"] in _PLAIN_CONTAINERS and all(map(_is_plain, spec["children_spec"]))


def _count_leaves(spec: Json) -> int:
    return 1 if spec["type"] is None else sum(map(_count_leaves, spec["children_spec"]))
