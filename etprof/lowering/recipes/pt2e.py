"""PT2E quantization with the backend's quantizer or the user's: prepare, calibrate and convert."""

from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from etprof.errors import EtprofError, stage
from etprof.lowering.recipes import mutable_weights
from etprof.lowering.recipes.blueprint import Blueprint
from etprof.records.number_format import FORMATS


def quantizer_of(blueprint: Blueprint) -> Any | None:
    """The PT2E quantizer of the blueprint's recipe, or None if it has none."""
    number_format = blueprint.recipe.format
    if not number_format.has_quantizer:
        return None
    if number_format.is_known:
        quantizer = blueprint.backend.quantizer(number_format)
    else:
        quantizer = blueprint.recipe.base  # the user's own
    if blueprint.recipe.dynamic:
        return _with_dynamic_layers(blueprint, quantizer)
    if blueprint.recipe.keep_float:
        return blueprint.backend.keep_float(quantizer, blueprint.kept)
    return quantizer


def _with_dynamic_layers(blueprint: Blueprint, static: Any) -> Any:
    """Quantize the recipe's `dynamic` layers dynamically, and the rest with `static`.

    A layer in `keep_float` stays in float, even if `dynamic` lists it too.
    """
    from torchao.quantization.pt2e.quantizer import ComposableQuantizer

    backend, kept = blueprint.backend, blueprint.kept
    is_dynamic = partial(blueprint.names, blueprint.recipe.dynamic)
    dynamic = backend.quantizer(FORMATS["int8-dynamic"])
    return ComposableQuantizer(
        [
            backend.keep_float(static, lambda node: kept(node) or is_dynamic(node)),
            backend.keep_float(dynamic, lambda node: kept(node) or not is_dynamic(node)),
        ]
    )


def calibrated(blueprint: Blueprint) -> GraphModule:
    """The graph with observers that have seen the calibration data."""
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

    if blueprint.is_already_quantized:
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

    prepared = calibrated(blueprint)
    with mutable_weights.preserving_writes():
        converted = convert_pt2e(prepared)
    return blueprint.export(converted)
