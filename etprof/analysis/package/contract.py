"""The content of a package's contract.json, as far as it comes from the profile."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from etprof.analysis import clocks, interface
from etprof.analysis.generation.tables import GenerationTables
from etprof.analysis.package import libraries
from etprof.analysis.tables import Tables
from etprof.records.measurement import HOST, Measurement
from etprof.records.program import Method, Port, Program

Json = dict[str, Any]

_VERSIONS = ("etprof", "executorch", "torch", "torchao")
_SIZES = ("pte_bytes", "arena_bytes", "peak_rss_bytes", "sram_peak_bytes")
_PROFILE_FIGURES = ("et_ms", "et_cycles", "load_ms", *_SIZES, "sqnr_db")
_GENERATION_FIGURES = (
    "prompt_tokens",
    "encoder_ms",
    "first_token_ms",
    "decode_tokens_per_s",
    *_SIZES,
    "kv_cache_bytes",
    "kl",
    "top1_agreement",
    "word_error_rate",
)
_OUTPUT_FIGURES = ("samples", "sqnr_db", "max_abs_error", "top1_agreement")


def of(tables: Tables, run: GenerationTables | None = None) -> Json:
    """For a language model, `tables` is the decode phase of `run`."""
    measurement, program = tables.measurement, tables.program
    assert program
    recipe, environment = measurement.recipe, measurement.environment
    if run:
        figures = _figures(run.summary, _GENERATION_FIGURES)
    else:
        figures = _figures(tables.summary, _PROFILE_FIGURES)
    # Only a phase's own measurement has the names and bounds of its method.
    phases = [each.measurement for each in run.phases.values()] if run else [measurement]
    profiled = {each.method.name: _method(each, each.method) for each in phases if each.method}
    others = [each for each in callable_methods(program) if each.name not in profiled]
    errors = {each.name: _figures(each.metrics, _OUTPUT_FIGURES) for each in measurement.outputs}
    return {
        "title": tables.title,
        "recipe": recipe.label if recipe.base else None,
        "profiled_with": {name: environment.get(name) for name in _VERSIONS},
        "methods": [*profiled.values(), *(_method(measurement, each) for each in others)],
        "constants": {name: list(map(_strict, each)) for name, each in constants(program).items()},
        "libraries": libraries.needed_by(program),
        "measured": {
            "methods": list(profiled),
            "machine": _machine(tables),
            "input_shapes": [] if run else list(map(list, measurement.input_shapes)),
            "figures": figures,
            "outputs": {} if run else errors,
        },
    }


def _is_constant(method: Method) -> bool:
    """Whether it only returns settings, as a language model's `get_max_context_len` does."""
    returns_tensors = any(value.shape is not None for value in method.outputs)
    return not (method.inputs or method.instructions or returns_tensors)


def callable_methods(program: Program) -> list[Method]:
    return [method for method in program.methods if not _is_constant(method)]


def graph_files(program: Program) -> dict[str, str]:
    """The name of each method's .pt2 file, by the method's name."""
    names = [method.name for method in callable_methods(program)]
    if len(names) == 1:
        return {names[0]: "graph.pt2"}
    return {name: f"graph-{number}.pt2" for number, name in enumerate(names, 1)}


def constants(program: Program) -> dict[str, list[Any]]:
    """The values that each constant method returns."""
    methods = filter(_is_constant, program.methods)
    return {method.name: [value.frozen for value in method.outputs] for method in methods}


def _method(measurement: Measurement, method: Method) -> Json:
    found = interface.of(method)
    return {
        "name": method.name,
        "inputs": [{"position": n, **_port(port)} for n, port in enumerate(found.inputs)],
        "outputs": [{"position": n, **_port(port)} for n, port in enumerate(found.outputs)],
        "state": list(map(_port, found.state)),
        "signature_order": list(found.signature_order) or None,
        "warnings": interface.warnings(measurement, method),
        "arena_bytes": method.arena_bytes,
    }


def _port(port: Port) -> Json:
    value = port.value
    entry: Json = {"name": port.name or None, "summary": interface.describe_type(port)}
    if value.shape is None:
        return entry | {"type": value.dtype.lower(), "value": _strict(value.frozen)}
    axes = [
        {"axis": a.index, "size": a.size or None, "min": a.minimum, "max": value.shape[a.index]}
        for a in port.axes
    ]
    entry |= {
        "type": "tensor",
        "dtype": value.dtype,
        "shape": list(value.shape),  # the upper bound, if it is dynamic
        "layout": value.layout,
        "dim_order": list(value.dim_order),
        "dynamic": value.dynamic,
        # A .pte alone does not say which of a dynamic tensor's axes vary.
        "dynamic_axes": None if value.dynamic and not axes else axes,
    }
    if port.updates is not None:
        entry["updates_input"] = port.updates
    return entry


def _machine(tables: Tables) -> Json:
    """Where the times are from. A device's address is private, so it is left out."""
    processor = tables.environment.get("cpu") if tables.origin == HOST else None
    if device := clocks.device(tables.measurement):
        processor = device.processor
    return {
        "origin": tables.origin,
        "processor": processor,
        "threads": tables.summary["threads"],
        "emulated": bool(tables.summary["emulated"]),
    }


def _figures(figures: Mapping[str, Any], keys: Sequence[str]) -> Json:
    """The figures that were measured."""
    found = {}
    for key in keys:
        value = figures.get(key)
        if value is not None and not math.isnan(value):
            found[key] = int(value) if isinstance(value, Integral) else _strict(float(value))
    return found


def _strict(value: Any) -> Any:
    """Strict JSON has no infinity or NaN, so those become the strings "inf" and "nan"."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
