"""fp16: converts the graph to float16, with casts around the layers that are kept in float32."""

import math
import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from etprof.lowering.recipes.blueprint import Blueprint
from etprof.lowering.rewrites import writes
from etprof.model import graph, inputs
from etprof.upstream.graphs import schema

_LARGEST = torch.finfo(torch.float16).max


def apply(blueprint: Blueprint) -> ExportedProgram:
    module = blueprint.module()
    convert(module, blueprint)
    return blueprint.subject.export(module, blueprint.subject.tracing_example.map(input_to_half))


def convert(module: GraphModule, blueprint: Blueprint) -> None:
    dtypes: dict[Node, torch.dtype] = {}  # the new dtype of each value that was float32
    for node in list(module.graph.nodes):
        if "_assert_tensor_metadata" in graph.target(node):
            module.graph.erase_node(node)
            continue
        wanted = torch.float32 if _stays_float32(node, blueprint) else torch.float16
        if node.target is operator.getitem:
            wanted = dtypes.get(node.args[0], wanted)
        for target in writes.written_by(node):  # a cast would take the write in the target's place
            wanted = dtypes.get(target, wanted)
        results = inputs.leaves(node.meta.get("val"))
        if any(getattr(result, "dtype", None) == torch.float32 for result in results):
            dtypes[node] = wanted

        if node.op == "get_attr" and dtypes.get(node) == torch.float16:
            _weight_to_half(module, node.target)
        elif node.op == "call_function" and node.target is not operator.getitem:
            _convert_call(node, wanted, dtypes)
    module.recompile()


def _stays_float32(node: Node, blueprint: Blueprint) -> bool:
    """A quantized layer takes float32 tensors too, and its weights are rounded from float32."""
    if node.op == "get_attr":
        formats = [blueprint.format_of(user) for user in node.users]
        is_quantized = any(each.is_quantized for each in formats)
        return is_quantized or all(each.is_float32 for each in formats)
    return node.op == "call_function" and not blueprint.format_of(node).is_float16


def input_to_half(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.half() if tensor.dtype == torch.float32 else tensor


def _weight_to_half(module: GraphModule, path: str) -> None:
    owner_path, _, name = path.rpartition(".")
    owner = module.get_submodule(owner_path)
    weight = getattr(owner, name)
    half = _fit_to_half(weight).half()
    if isinstance(weight, torch.nn.Parameter):
        half = torch.nn.Parameter(half)
    setattr(owner, name, half)


def _convert_call(node: Node, wanted: torch.dtype, dtypes: dict[Node, torch.dtype]) -> None:
    """Make a call compute in `wanted`, by converting its constants, its dtype and its inputs."""
    if wanted == torch.float16:
        node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), _fit_to_half)
    creates_tensor = node in dtypes and not node.all_input_nodes
    if creates_tensor and _takes_dtype(node):
        node.update_kwarg("dtype", wanted)
    for source in node.all_input_nodes:
        if dtypes.get(source, wanted) != wanted:
            with node.graph.inserting_before(node):
                cast = node.graph.call_function(torch.ops.aten.to.dtype, (source, wanted))
            cast.meta = dict(node.meta)  # the cast is part of the layer that needs it
            node.replace_input_with(source, cast)


def _takes_dtype(node: Node) -> bool:
    if not schema(node):
        return False
    return any(each.name == "dtype" and each.kwarg_only for each in schema(node).arguments)


def _fit_to_half(value: Any) -> Any:
    """Clamp a constant to float16's range. Attention masks often hold float32's lowest value."""
    if isinstance(value, torch.Tensor):
        return torch.where(value.isfinite(), value.clamp(-_LARGEST, _LARGEST), value)
    if isinstance(value, float) and _LARGEST < abs(value) < math.inf:
        return math.copysign(_LARGEST, value)
    return torch.float16 if value is torch.float32 else value
