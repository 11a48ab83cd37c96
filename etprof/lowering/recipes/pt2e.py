"""PT2E quantization with the backend's quantizer or the user's: prepare, calibrate and convert."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from etprof.errors import EtprofError, stage
from etprof.lowering.backends.quantizer_filter import skipping
from etprof.lowering.corrections.quantized_layers import round_observed_weights
from etprof.lowering.recipes import mutable_weights, write_backs
from etprof.lowering.recipes.blueprint import Blueprint
from etprof.model.inputs import Batch


def quantizer_of(blueprint: Blueprint) -> Any | None:
    """One PT2E quantizer for all of the recipe's formats that have one, or None if none has."""
    formats = [each for each in blueprint.formats if each.has_quantizer]
    if not formats:
        return None
    # The user's own quantizer comes first, and then those with static scales.
    first, *others = sorted(formats, key=lambda each: (each.is_known, each.is_dynamic))
    backend = blueprint.backend
    quantizer = backend.quantizer(first) if first.is_known else blueprint.recipe.base
    if not blueprint.recipe.layer_formats:
        return quantizer
    quantizer = backend.keep_float(quantizer, lambda node: not blueprint.takes(first, node))
    if not others:
        return quantizer
    return backend.add_formats(quantizer, {each: partial(blueprint.takes, each) for each in others})


def calibrated(blueprint: Blueprint, batches: Iterable[Batch] | None = None) -> GraphModule:
    """The graph with observers that have seen `batches`, or else all the calibration data."""
    if blueprint.is_already_quantized:
        raise EtprofError("Quantization", "the model is already quantized", "pass its float model")
    batches = blueprint.calibration if batches is None else batches
    return _calibrate(blueprint.module(), blueprint, batches)


def _calibrate(module: GraphModule, blueprint: Blueprint, batches: Iterable[Batch]) -> GraphModule:
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

    initial = blueprint.subject.snapshot(module)
    mutable_weights.keep_float(module)
    detached = write_backs.detach(module) if blueprint.is_made_functional else None
    quantizer = quantizer_of(blueprint)
    if detached and (counting := write_backs.counting_calls(module, detached)):
        quantizer = skipping(quantizer, counting.__contains__)
    with mutable_weights.preserving_writes():
        prepared = prepare_pt2e(module, quantizer)
    if detached:
        write_backs.attach(prepared, detached)
    for batch in batches:
        if initial and not batch.continues:
            initial.restore_values()
        batch = batch.copy(torch.contiguous_format)
        with stage("Calibration", "pass batches of finite values, shaped like the example input"):
            prepared(*batch.args, **batch.kwargs)
        if not blueprint.calibrates and _observes_only_weights(prepared):
            break  # further batches would show the observers the same values
    if initial:
        initial.restore_values()
    return prepared


def _observes_only_weights(prepared: GraphModule) -> bool:
    """Whether every observer either has a dynamic scale, or reads a stored weight."""
    for node in prepared.graph.nodes:
        if node.op != "call_module" or not node.args or node.args[0].op == "get_attr":
            continue
        if not getattr(prepared.get_submodule(node.target), "is_dynamic", False):
            return False
    return True


def quantized(module: GraphModule, blueprint: Blueprint, batches: Iterable[Batch]) -> GraphModule:
    """Calibrate `module` on the batches, and convert the layers that have a quantizer."""
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

    prepared = _calibrate(module, blueprint, batches)
    if blueprint.uses_gptq and round_observed_weights(prepared, blueprint.corrected):
        blueprint.record_gptq()
    with mutable_weights.preserving_writes():
        return convert_pt2e(prepared)


def apply(blueprint: Blueprint) -> ExportedProgram:
    return blueprint.export(quantized(blueprint.module(), blueprint, blueprint.calibration))
