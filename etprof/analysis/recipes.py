"""Infers from a lowered graph which recipe built it, and where that recipe had little effect."""

import json
from collections.abc import Sequence
from dataclasses import replace

from etprof.analysis import operators
from etprof.analysis.attribution import partitions
from etprof.delegates import backend_of_operator, reader_for
from etprof.records.graph import Call, Lowering
from etprof.records.program import PORTABLE
from etprof.records.recipe import CUSTOM, DEFAULT_BACKEND, THEN, Recipe

CALIBRATE = (
    "call the prepared model on real data between prepare_pt2e and convert_pt2e; dynamic "
    "quantization needs one call too. Or pass the float model with recipe='int8' and calibration="
)
_LITTLE_PCT = 50
# The first of these operators that is found in a graph identifies its recipe.
_RECIPE_BY_OPERATOR = {
    "dequantize_affine": "8da4w",
    "dequantize_per_channel_group": "8da4w",
    "choose_qparams": "int8-dynamic",
    "dequantize_per_channel": "int8",
    "dequantize_per_tensor": "int8-per-tensor",
}


def likely_recipe(record: Lowering) -> Recipe:
    """Return the recipe that etprof stored in the ETRecord, or else infer one from the graph."""
    stated = Recipe(**json.loads(record.recipe)) if record.recipe else Recipe()
    ops = {operators.short_name(node.target) for node in record.edge}
    is_float16 = any(node.dtype == "float16" for node in record.edge if node.target == "weight")
    is_float16 = is_float16 or bool(partitions.float16_delegates(record))
    base = next(
        (name for op, name in _RECIPE_BY_OPERATOR.items() if op in ops),
        "fp16" if is_float16 else "fp32",
    )
    # An already quantized model is lowered with the recipe fp32, so for fp32 trust the graph.
    if stated.format.is_known and not stated.format.is_float32:
        base = stated.base
    return replace(
        stated,
        base=base,
        backend=_likely_backend(record) if stated.backend in (None, CUSTOM) else stated.backend,
    )


def _likely_backend(record: Lowering) -> str:
    """Infer the backend. With several delegates, assume that the default one is the fallback."""
    names = {reader_for(name).backend for name in record.delegates.values()}
    if not names:
        names = {backend_of_operator(node.target) for node in record.edge} - {PORTABLE}
    in_order = sorted(names, key=lambda name: (name == DEFAULT_BACKEND, name))
    return THEN.join(in_order) or PORTABLE


def shortfalls(recipe: Recipe, record: Lowering, calls: Sequence[Call]) -> list[str]:
    """Return notes on where the recipe did less than its name promises."""
    if recipe.format.is_float32:
        titles = {
            reader_for(record.delegates[index]).title
            for index in partitions.float16_delegates(record)
        }
        return [f"{title} computes in float16, as its partitioner asks." for title in titles]
    if recipe.format.is_float16:
        if record.source and not any(node.dtype == "float32" for node in record.source):
            return [f"The recipe {recipe.base} changed nothing: the model has no float32 tensor."]
        readers = map(reader_for, sorted(set(record.delegates.values())))
        return [note for reader in readers if (note := reader.shortfall(recipe.format, calls))]

    changed = f"The recipe {recipe.label} changed"
    if not any(node.target.startswith(("quantized_decomposed", "torchao")) for node in record.edge):
        return [f"{changed} nothing: it quantized no operator of this model."]
    matrix = [call for call in calls if call.macs > 0 and call.precision]
    total = sum(call.macs for call in matrix)
    quantized = sum(call.macs for call in matrix if call.precision == "quantized")
    if 100 * quantized < _LITTLE_PCT * total:
        return [f"{changed} little: it quantized {100 * quantized / total:.0f}% of the MACs."]
    return []
