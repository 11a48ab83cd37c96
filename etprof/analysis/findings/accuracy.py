"""Findings about wrong or meaningless numbers."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from etprof.analysis.findings.finding import Finding
from etprof.records.program import XNNPACK
from etprof.records.recipe import CUSTOM

if TYPE_CHECKING:
    from etprof.analysis.tables import Tables

# Below these, a layer's agreement with its own definition is more than rounding explains.
_FLOAT32_DB, _HALF_DB, _INTEGER_DB, _DYNAMIC_DB = 40, 15, 30, 10
_STEPS = 2
_UNSPECIFIED = {
    "topk",
    "sort",
    "argsort",
    "empty",
    "empty_like",
    "rand",
    "randn",
    "rand_like",
    "randn_like",
    "randint",
}
_NEAR_ZERO = 1e-5


def backend_mismatch(tables: "Tables") -> Iterator[Finding]:
    errors = {tables.layer_of(error.call): error for error in tables.measurement.errors}
    halved = tables.recipe.base == "fp16"
    for row in tables.layers[tables.layers["backend_sqnr_db"] < _FLOAT32_DB].itertuples():
        error = errors[row.layer]
        half = (
            halved
            or row.precision in ("float16", "bfloat16")
            or _dtype(tables, error.call) in ("float16", "bfloat16")
        )
        if not math.isnan(error.backend_steps):
            wrong = error.backend_steps > _STEPS and row.backend_sqnr_db < _INTEGER_DB
        else:  # a backend picks dynamic scales its own way, so it is wrong only if it is also far from float
            limit = (
                _DYNAMIC_DB if row.precision == "quantized" else _HALF_DB if half else _FLOAT32_DB
            )
            wrong = max(row.backend_sqnr_db, row.local_sqnr_db) < limit
        if wrong and row.op not in _UNSPECIFIED and not (half and error.non_finite):
            check = "" if row.backend == "portable" else "Confirm it with backend='portable'. "
            yield Finding(
                "backend-mismatch",
                "error",
                row.layer,
                row.module,
                f"{row.backend} computes {row.layer} wrongly: on the same inputs it reads {row.backend_sqnr_db:.1f} dB "
                "against the layer's own definition. That is a bug, not rounding or quantization loss.",
                f"{check}Write this {row.op} another way, or keep it out of the delegate; and report it to ExecuTorch.",
                min(100 - row.backend_sqnr_db, 200),
            )


def _dtype(tables: "Tables", call: str) -> str:
    return next(each.dtype for each in tables.measurement.calls if each.id == call)


def non_finite(tables: "Tables") -> Iterator[Finding]:
    counts = {
        tables.layer_of(error.call): error.non_finite
        for error in tables.measurement.errors
        if error.non_finite
    }
    first = next((row for row in tables.layers.itertuples() if row.layer in counts), None)
    outputs = [output for output in tables.measurement.outputs if output.metrics.get("non_finite")]
    if not (first or outputs):
        return
    layer, module = (first.layer, first.module) if first else ("", "")
    where = f"{layer} is the first layer with" if first else f"Output {outputs[0].name} has"
    count = counts[layer] if first else int(outputs[0].metrics["non_finite"])
    fix = "Check this layer's inputs for a division by zero or an overflow, and compare with backend='portable'."
    if tables.recipe.base == "fp16" and first:
        readers = [
            call.module
            for call in tables.measurement.calls
            if {layer, *first.fused}.intersection(call.inputs)
        ]
        fix = f"float16 ends at 65504. Rescale this layer, or use recipe={keeping(tables, module, *readers)}."
    message = f"{where} NaN or infinity where the float model differs: {count:,} values."
    yield Finding("non-finite", "error" if outputs else "warning", layer, module, message, fix, 300)


def weak_reference(tables: "Tables") -> Iterator[Finding]:
    outputs = tables.measurement.outputs
    if outputs and tables.summary.get("inputs_made_up"):
        message = "The inputs were made up, so the SQNR says little about real data."
        yield Finding(
            "weak-reference",
            "warning",
            "",
            "",
            message,
            "Pass args=, and samples= with real data.",
            0,
        )
    for output in outputs:
        size = output.metrics.get("reference_rms", math.nan)
        if size < _NEAR_ZERO and "float" in output.dtype:
            message = f"The float model's {output.name!r} is almost zero (RMS {size:.1g}), so its SQNR means little."
            yield Finding(
                "weak-reference",
                "warning",
                "",
                "",
                message,
                "Load trained weights, and pass real inputs.",
                0,
            )


def keeping(tables: "Tables", *modules: str, **options: object) -> str:
    """The code for the profile's recipe, with `modules` kept in float and `options` set as well."""
    recipe = tables.measurement.recipe
    backend = recipe.backend if recipe.backend not in (XNNPACK, CUSTOM) else None
    kept, options = (
        list(dict.fromkeys([*recipe.keep_float, *modules])),
        {**recipe.options, **options},
    )
    given = "".join(
        f", {k}={v!r}"
        for k, v in {"backend": backend, "keep_float": kept, "options": options}.items()
        if v
    )
    return (
        f"etprof.Recipe({'your_quantizer' if recipe.base == CUSTOM else repr(recipe.base)}{given})"
    )
