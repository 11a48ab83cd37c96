"""Which recipe made a program that was lowered elsewhere."""

import json

from etprof.analysis import operators
from etprof.records.graph import Lowering
from etprof.records.program import PORTABLE
from etprof.records.recipe import CUSTOM, Recipe

# The first of these operators that a graph holds gives its recipe away.
_SIGNS = {
    "dequantize_affine": "8da4w",
    "dequantize_per_channel_group": "8da4w",
    "choose_qparams": "int8-dynamic",
    "dequantize_per_channel": "int8",
    "dequantize_per_tensor": "int8-per-tensor",
}


def likely_recipe(record: Lowering) -> Recipe:
    """The recipe that etprof wrote into the record, or else the one that its graph looks like."""
    stated = Recipe(**json.loads(record.recipe)) if record.recipe else Recipe()
    ops = {operators.short_name(node.target) for node in record.edge}
    halved = any(node.dtype == "float16" for node in record.edge if node.target == "weight")
    base = next((name for op, name in _SIGNS.items() if op in ops), "fp16" if halved else "fp32")
    backends = sorted(set(record.delegates.values())) or [PORTABLE]
    return Recipe(
        base if stated.base in (None, CUSTOM, "fp32") else stated.base,
        backends[0] if stated.backend in (None, CUSTOM) else stated.backend,
        stated.keep_float,
        stated.options,
    )
