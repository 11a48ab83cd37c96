"""Turns the float graph into the one that a recipe describes. A new recipe is one entry of `RECIPES`.

Every recipe works on the exported graph, not on the model. So the model is exported once, and each node keeps its
provenance, which is what gives a layer one id in every variant.
"""

import difflib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from etprof.capture import backends, graph, state
from etprof.capture.backends.backend import Backend
from etprof.capture.export import Subject
from etprof.capture.inputs import Batch
from etprof.errors import EtprofError, stage
from etprof.records.program import XNNPACK
from etprof.records.recipe import Recipe, inside

_OPTIONS = ("channels_last", "group_size")
_GROUP_SIZE = 32


@dataclass(frozen=True)
class Blueprint:
    subject: Subject
    recipe: Recipe
    backend: Backend
    calibration: Iterable[Batch]

    def module(self) -> GraphModule:
        return self.subject.program.module(check_guards=False)

    def kept(self, node: Node) -> bool:
        return self.recipe.keeps(graph.module_of(node))


def _fp32(blueprint: Blueprint) -> ExportedProgram:
    return blueprint.subject.program


def _fp16(blueprint: Blueprint) -> ExportedProgram:
    module = blueprint.module()
    dtypes: dict[Node, torch.dtype] = {}  # of the values that were float32
    for node in list(module.graph.nodes):
        if "_assert_tensor_metadata" in graph.target(node):
            module.graph.erase_node(node)
            continue
        wide = (
            blueprint.kept(node)
            if node.op == "call_function"
            else node.op == "get_attr" and all(map(blueprint.kept, node.users))
        )
        wanted = torch.float32 if wide else torch.float16
        values = node.meta.get("val")
        if any(
            getattr(v, "dtype", None) == torch.float32
            for v in (values if isinstance(values, list | tuple) else [values])
        ):
            dtypes[node] = (
                dtypes.get(node.args[0], wanted) if "getitem" in graph.target(node) else wanted
            )
        if node.op == "get_attr" and dtypes.get(node) == torch.float16:
            owner, _, name = node.target.rpartition(".")
            held = getattr(module.get_submodule(owner), name)
            half = _narrowed(held).half()
            setattr(
                module.get_submodule(owner),
                name,
                torch.nn.Parameter(half) if isinstance(held, torch.nn.Parameter) else half,
            )
        elif node.op == "call_function" and "getitem" not in graph.target(node):
            if not wide:
                node.args, node.kwargs = torch.fx.node.map_aggregate(
                    (node.args, node.kwargs), _narrowed
                )
            if (
                node in dtypes
                and "dtype" in node.kwargs.keys() | _keywords(node)
                and not node.all_input_nodes
            ):
                node.update_kwarg("dtype", wanted)
            for source in (
                each for each in node.all_input_nodes if dtypes.get(each, wanted) != wanted
            ):
                with module.graph.inserting_before(node):
                    cast = module.graph.call_function(torch.ops.aten.to.dtype, (source, wanted))
                cast.meta = dict(node.meta)  # the cast is part of the layer that needs it
                node.replace_input_with(source, cast)
    module.recompile()
    return blueprint.subject.export(
        module,
        blueprint.subject.tracing_example.map(
            lambda t: t.half() if t.dtype == torch.float32 else t
        ),
    )


def _keywords(node: Node) -> set[str]:
    return {
        each.name
        for each in getattr(getattr(node.target, "_schema", None), "arguments", ())
        if each.kwarg_only
    }


def _narrowed(value: Any) -> Any:
    """Attention masks hold float32's lowest value, which float16 cannot."""
    limit = torch.finfo(torch.float16).max
    if isinstance(value, torch.Tensor):
        return torch.where(value.isfinite(), value.clamp(-limit, limit), value)
    if isinstance(value, float) and limit < abs(value) < float("inf"):
        return limit if value > 0 else -limit
    return torch.float16 if value is torch.float32 else value


def quantizer_of(blueprint: Blueprint) -> Any | None:
    """The PT2E quantizer of the blueprint's recipe, or None if it has none."""
    base = blueprint.recipe.base
    if isinstance(base, str) and base not in _PT2E:
        return None
    quantizer = blueprint.backend.quantizer(*_PT2E[base]) if isinstance(base, str) else base
    return (
        blueprint.backend.keep_float(quantizer, blueprint.kept)
        if blueprint.recipe.keep_float
        else quantizer
    )


def calibrated(blueprint: Blueprint) -> GraphModule:
    """The graph with observers that have seen the calibration data."""
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

    module = blueprint.module()
    buffers = state.Snapshot(module) if blueprint.subject.stateful else None
    prepared = prepare_pt2e(module, quantizer_of(blueprint))
    for batch in blueprint.calibration:
        batch = batch.map(lambda tensor: tensor.clone(memory_format=torch.contiguous_format))
        with stage("Calibration", "pass batches of finite values, shaped like the example input"):
            prepared(*batch.args, **batch.kwargs)
        if buffers:
            buffers.restore_values()
    return prepared


def _pt2e(blueprint: Blueprint) -> ExportedProgram:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

    return blueprint.subject.export(
        convert_pt2e(calibrated(blueprint)), blueprint.subject.tracing_example
    )


def _8da4w(blueprint: Blueprint) -> ExportedProgram:
    """torchao quantizes `nn.Linear` modules, so each linear node becomes a call of one."""
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    module, size = blueprint.module(), blueprint.recipe.options.get("group_size", _GROUP_SIZE)
    config = Int8DynamicActivationIntxWeightConfig(
        weight_dtype=torch.int4, weight_granularity=PerGroup(size)
    )
    held = dict(module.named_parameters(remove_duplicate=False))
    for number, node in enumerate(
        module.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    ):
        if not all(each is None or each.target in held for each in node.args[1:]) or blueprint.kept(
            node
        ):
            continue
        weight, bias = (
            held[node.args[1].target],
            held.get(node.args[-1].target) if node.args[2:] and node.args[2] else None,
        )
        if weight.shape[1] % size:
            continue
        linear = torch.nn.Linear(weight.shape[1], weight.shape[0], device="meta")
        linear.weight, linear.bias = torch.nn.Parameter(weight.detach()), bias
        quantize_(torch.nn.Sequential(linear), config)
        module.add_module(f"linear_8da4w_{number}", linear)
        node.op, node.target, node.args = "call_module", f"linear_8da4w_{number}", node.args[:1]
    module.graph.eliminate_dead_code(lambda node: node.op != "get_attr")
    module.recompile()
    return blueprint.subject.export(module, blueprint.subject.tracing_example)


_PT2E = {
    "int8": (True, False),
    "int8-per-tensor": (False, False),
    "int8-dynamic": (True, True),
}  # per channel, dynamic
RECIPES: dict[str, Callable[[Blueprint], ExportedProgram]] = {
    "fp32": _fp32,
    "fp16": _fp16,
    **dict.fromkeys(_PT2E, _pt2e),
    "8da4w": _8da4w,
}


def resolve(recipe: Any, backend: Any) -> tuple[Recipe, Backend]:
    """The user's `recipe` and `backend` arguments as one complete `Recipe`, and its backend."""
    wrong = partial(EtprofError, "Choosing the recipe")
    recipe = recipe if isinstance(recipe, Recipe) else Recipe(recipe)
    if isinstance(recipe.base, Recipe):
        inner = recipe.base
        kept, options = inner.keep_float + recipe.keep_float, {**inner.options, **recipe.options}
        recipe = Recipe(
            inner.base, inner.backend if recipe.backend is None else recipe.backend, kept, options
        )
    recipe = replace(
        recipe,
        backend=next(each for each in (backend, recipe.backend, XNNPACK) if each is not None),
    )
    made = backends.resolve(recipe)
    base = made.default_recipe if recipe.base is None else recipe.base
    if base not in RECIPES if isinstance(base, str) else not hasattr(base, "annotate"):
        raise wrong(
            f"there is no recipe {base!r}",
            f"one of {', '.join(RECIPES)}; a PT2E Quantizer; or an etprof.Recipe",
        )
    if unknown := recipe.options.keys() - {*_OPTIONS, *made.options}:
        raise wrong(
            f"there is no option {min(unknown)!r}",
            f"one of {', '.join((*_OPTIONS, *made.options))}",
        )
    return replace(recipe, base=base), made


def calibrates(recipe: Recipe) -> bool:
    return not isinstance(recipe.base, str) or not _PT2E.get(recipe.base, (True, True))[1]


def apply(blueprint: Blueprint) -> ExportedProgram:
    modules = {node.module for node in blueprint.subject.nodes} | dict(
        blueprint.subject.model.named_modules(remove_duplicate=False)
    ).keys()
    for kept in blueprint.recipe.keep_float:
        if not any(inside(module, kept) for module in modules):
            close = difflib.get_close_matches(kept, modules)
            advice = f"one of {', '.join(close)}" if close else "a name from model.named_modules()"
            raise EtprofError(
                "Choosing the recipe",
                f"keep_float names {kept!r}, and the model has no such module",
                advice,
            )
    advice = "another recipe, or etprof.Recipe(..., keep_float=[...]) with the module that the error names"
    with stage("Quantization", advice):
        return (
            RECIPES[blueprint.recipe.base](blueprint)
            if isinstance(blueprint.recipe.base, str)
            else _pt2e(blueprint)
        )
