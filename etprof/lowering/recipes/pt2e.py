"""PT2E quantization: the backend's quantizer or the user's, calibrated and then converted."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from etprof.errors import EtprofError, stage
from etprof.lowering.recipes import mutable_weights
from etprof.lowering.recipes.blueprint import Blueprint
from etprof.model import graph
from etprof.records.recipe import Recipe


@dataclass(frozen=True)
class Scheme:
    per_channel: bool  # weights have one scale for each output channel
    dynamic: bool  # activations get their scales as the program runs


SCHEMES = {
    "int8": Scheme(per_channel=True, dynamic=False),
    "int8-per-tensor": Scheme(per_channel=False, dynamic=False),
    "int8-dynamic": Scheme(per_channel=True, dynamic=True),
}


def calibrates(recipe: Recipe) -> bool:
    """Whether the recipe's scales come from calibration data. A user's quantizer's may."""
    if not isinstance(recipe.base, str):
        return True
    return recipe.base in SCHEMES and not SCHEMES[recipe.base].dynamic


def is_done(blueprint: Blueprint) -> bool:
    """Whether the recipe is one of `SCHEMES`, and the model has fixed scales already.

    An NPU's default recipe is one, and must not quantize a second time.
    """
    base = blueprint.recipe.base
    is_scheme = isinstance(base, str) and base in SCHEMES
    return is_scheme and any(map(graph.is_static_quantize, blueprint.subject.program.graph.nodes))


def quantizer_of(blueprint: Blueprint) -> Any | None:
    """The PT2E quantizer of the blueprint's recipe, or None if it has none."""
    base = blueprint.recipe.base
    if not isinstance(base, str):
        quantizer = base
    elif scheme := SCHEMES.get(base):
        quantizer = blueprint.backend.quantizer(scheme.per_channel, scheme.dynamic)
    else:
        return None
    if blueprint.recipe.dynamic:
        return _mix(blueprint, quantizer)
    if blueprint.recipe.keep_float:
        return blueprint.backend.keep_float(quantizer, blueprint.kept)
    return quantizer


def _mix(blueprint: Blueprint, static: Any) -> Any:
    """`static`, but for what the recipe lists as dynamic. `keep_float` outranks both."""
    from torchao.quantization.pt2e.quantizer import ComposableQuantizer

    backend, kept = blueprint.backend, blueprint.kept
    is_dynamic = partial(blueprint.names, blueprint.recipe.dynamic)
    dynamic = backend.quantizer(per_channel=True, dynamic=True)
    return ComposableQuantizer(
        [
            backend.keep_float(static, lambda node: kept(node) or is_dynamic(node)),
            backend.keep_float(dynamic, lambda node: kept(node) or not is_dynamic(node)),
        ]
    )


def calibrated(blueprint: Blueprint) -> GraphModule:
    """The graph with observers that have seen the calibration data."""
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

    if is_done(blueprint):
        raise EtprofError("Quantization", "the model is already quantized", "pass its float model")
    module = blueprint.module()
    initial = blueprint.subject.snapshot(module)
    mutable_weights.keep_float(module)
    with mutable_weights.preserving_writes():
        prepared = prepare_pt2e(module, quantizer_of(blueprint))
    for batch in blueprint.calibration:
        if initial and not batch.continues:
            initial.restore_values()
        batch = batch.copy(torch.contiguous_format)
        with stage("Calibration", "pass batches of finite values, shaped like the example input"):
            prepared(*batch.args, **batch.kwargs)
    if initial:
        initial.restore_values()
    return prepared


def apply(blueprint: Blueprint) -> ExportedProgram:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

    if is_done(blueprint):
        return blueprint.unquantized()
    prepared = calibrated(blueprint)
    with mutable_weights.preserving_writes():
        converted = convert_pt2e(prepared)
    return blueprint.export(converted)
