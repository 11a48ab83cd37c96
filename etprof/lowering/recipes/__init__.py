"""Checks a recipe, and applies it to the float graph.

Every recipe works on the exported graph, not on the model. So the model is exported once, and each
node keeps its provenance, which gives a layer one id in every variant.
records/number_format.py says how to add a number format.
"""

import difflib
from dataclasses import replace
from importlib import import_module
from typing import Any

from torch.export import ExportedProgram

from etprof.errors import EtprofError, stage
from etprof.lowering import backends, corrections, rewrites
from etprof.lowering.backends import options as backend_options
from etprof.lowering.backends.backend import Backend
from etprof.lowering.recipes import mixed
from etprof.lowering.recipes.blueprint import Blueprint
from etprof.lowering.recipes.pt2e import calibrated, quantizer_of
from etprof.records.number_format import FORMATS, Format
from etprof.records.places import covers, is_layer_id, is_pattern
from etprof.records.recipe import (
    DEFAULT_BACKEND,
    EMBEDDING_BITS,
    LISTS,
    PLACES,
    Recipe,
)

__all__ = ["Blueprint", "apply", "calibrated", "quantizer_of", "resolve"]

# The options of every recipe. A backend adds its own.
_OPTIONS: dict[str, backend_options.Option] = {
    "channels_last": backend_options.FLAG,
    "group_size": (lambda size: type(size) is int and size > 0, "a whole number, such as 32"),
    EMBEDDING_BITS: (lambda bits: bits in (None, 8, 4), "8 or 4"),
}
_STAGE = "Choosing the recipe"


def resolve(recipe: Any, backend: Any) -> tuple[Recipe, Backend]:
    """Turn the user's `recipe` and `backend` into a complete, checked `Recipe` and its backend."""
    recipe = _flatten(recipe)
    if backend is None:
        backend = DEFAULT_BACKEND if recipe.backend is None else recipe.backend
    recipe = replace(recipe, backend=backend)
    _check_format_names(recipe)
    builder = backends.resolve(recipe)

    base = builder.default_recipe if recipe.base is None else recipe.base
    is_known = isinstance(base, str) and base in FORMATS
    if not is_known and not hasattr(base, "annotate"):
        advice = f"one of {', '.join(FORMATS)}; a PT2E Quantizer; or an etprof.Recipe"
        raise EtprofError(_STAGE, f"there is no recipe {base!r}", advice)
    options = (*_OPTIONS, *builder.options)
    for name in sorted(recipe.options):
        if name not in options:
            raise EtprofError(
                _STAGE, f"there is no option {name!r}", f"one of {', '.join(options)}"
            )
    recipe = replace(recipe, base=base, options={**builder.default_options, **recipe.options})
    if recipe.format in builder.own_formats and recipe.layer_formats:
        cause = f"this backend's compiler applies {base} to every layer that it takes"
        raise EtprofError(_STAGE, cause, "keep_portable=[...] in place of keep_float, or fp32")
    _check_passes(recipe)
    corrections.check_names(recipe.corrections)
    _check_rewrites(recipe)
    _check_formats(recipe, builder)
    backend_options.check(recipe, _OPTIONS)
    builder.check_recipe(recipe)
    return recipe, builder


def _check_rewrites(recipe: Recipe) -> None:
    for name in recipe.rewrites:
        if not isinstance(name, str) or name not in rewrites.REWRITES:
            advice = f"one of {', '.join(rewrites.REWRITES)}; a pass of your own goes in passes="
            raise EtprofError(_STAGE, f"there is no rewrite {name!r}", advice)


def _check_format_names(recipe: Recipe) -> None:
    for field in (*PLACES, "formats"):
        for place in getattr(recipe, field):
            if not isinstance(place, str):
                cause = f"{field} has a {type(place).__name__}, and not a name"
                advice = "a name from model.named_modules(), or a layer's id"
                raise EtprofError(_STAGE, cause, advice)
    for place, name in recipe.formats.items():
        if not isinstance(name, str) or name not in FORMATS:
            cause = f"formats gives {place!r} the format {name!r}, and there is no such format"
            raise EtprofError(_STAGE, cause, f"one of {', '.join(FORMATS)}")


def _check_formats(recipe: Recipe, builder: Backend) -> None:
    """Refuse a format, or a mix of formats, that the backend cannot build."""
    of_layers = {FORMATS[name] for name in recipe.layer_formats.values()}
    quantized = {each for each in (recipe.base_format, *of_layers) if each.is_quantized}
    if any(each.has_wide_activations for each in quantized) and not builder.has_wide_activations:
        cause = "only an Ethos-U has 16-bit activations"
        raise EtprofError(_STAGE, cause, "backend='ethos-u55-128', or another format")
    for number_format in sorted(of_layers - {recipe.base_format}, key=lambda each: each.name):
        _check_layer_format(recipe, number_format)
    if len(quantized) > 1 and not builder.mixes_formats:
        names = " with ".join(sorted(each.name for each in quantized))
        cause = f"this backend's quantizer cannot mix {names} in one program"
        raise EtprofError(_STAGE, cause, "one quantized format, with keep_float=[...]")


def _check_layer_format(recipe: Recipe, number_format: Format) -> None:
    if number_format.is_float32:
        return
    if number_format.is_float:
        cause = f"{number_format.name} changes the program's inputs, so only the base can take it"
        advice = f"{number_format.name!r} as the base, with formats= for the other layers"
        raise EtprofError(_STAGE, cause, advice)
    is_named = isinstance(recipe.backend, str)
    if number_format.is_dynamic and is_named and backends.reader_of(recipe.backend).fixed_scales:
        field = "formats" if number_format.name in recipe.formats.values() else "dynamic"
        cause = f"{recipe.backend} has no dynamic scales, which {field}= asks for"
        raise EtprofError(_STAGE, cause, "keep_float=[...] in its place")
    # A backend refuses a layer's format for the same reasons as it would refuse that base.
    alone = recipe.with_base(number_format.name)
    backends.resolve(alone).check_recipe(alone)


def _check_passes(recipe: Recipe) -> None:
    advice = "passes=[...] with ExportPass objects, or functions of a GraphModule"
    for each in recipe.passes:
        if isinstance(each, str):
            cause = f"passes has only the name {each!r}, which is all that a profile keeps"
            raise EtprofError(_STAGE, cause, advice)
        if isinstance(each, type):
            raise EtprofError(_STAGE, f"passes has the class {each.__name__}", f"{each.__name__}()")
        if not callable(each):
            raise EtprofError(_STAGE, f"passes has {each!r}, which is not a pass", advice)


def _flatten(recipe: Any) -> Recipe:
    """Wrap a name or a quantizer in a `Recipe`. If its base is a `Recipe` too, merge the two."""
    if not isinstance(recipe, Recipe):
        return Recipe(recipe)
    inner = recipe.base
    if not isinstance(inner, Recipe):
        return recipe
    backend = inner.backend if recipe.backend is None else recipe.backend
    lists = {name: getattr(recipe, name) for name in LISTS}
    joined = inner.adding(options=recipe.options, formats=recipe.formats, **lists)
    return replace(joined, backend=backend, passes=inner.passes + recipe.passes)


def apply(blueprint: Blueprint) -> ExportedProgram:
    """The graph that the blueprint's recipe describes, ready to lower."""
    for field in (*PLACES, "formats"):
        _check_places(blueprint, field)
    advice = (
        "another recipe, or etprof.Recipe(..., keep_float=[...]) with the module that the error "
        "names"
    )
    with stage("Quantization", advice):
        if not blueprint.applies_format:
            return blueprint.unquantized()
        modules = {each.module for each in blueprint.formats if each.module}
        if len(modules) > 1:
            return mixed.apply(blueprint)
        return import_module(modules.pop()).apply(blueprint)


def _check_places(blueprint: Blueprint, field: str) -> None:
    """Check that the model has each module and layer that a list such as `keep_float` names."""
    subject = blueprint.subject
    modules = {node.module for node in subject.nodes}
    modules.update(dict(subject.model.named_modules(remove_duplicate=False)))
    for place in getattr(blueprint.recipe, field):
        if any(covers([place], module) for module in modules):
            continue
        kind, known, advice = "module", modules, "a name from model.named_modules()"
        if is_layer_id(place):
            kind, known = "layer", set(blueprint.layer_ids.values())
            advice = "an id from the `layer` column of a profile's `layers`"
        elif is_pattern(place):
            advice = "a pattern that matches a name from model.named_modules()"
        if place in known:
            continue
        if close := difflib.get_close_matches(place, known):
            advice = f"one of {', '.join(close)}"
        raise EtprofError(
            _STAGE, f"{field} names {place!r}, and the model has no such {kind}", advice
        )
