"""Chooses a recipe, and turns the float graph into the one that it describes.

Every recipe works on the exported graph, not on the model. So the model is exported once, and each
node keeps its provenance, which is what gives a layer one id in every variant. A new recipe is one
function, and one entry of `RECIPES`.
"""

import difflib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram

from etprof.capture import backends
from etprof.capture.backends.backend import Backend
from etprof.capture.recipes import fp16, int4, pt2e
from etprof.capture.recipes.blueprint import Blueprint
from etprof.capture.recipes.pt2e import calibrated, calibrates, quantizer_of
from etprof.errors import EtprofError, stage
from etprof.records.recipe import DEFAULT_BACKEND, Recipe, inside

__all__ = ["Blueprint", "apply", "calibrated", "calibrates", "quantizer_of", "resolve"]

RECIPES: dict[str, Callable[[Blueprint], ExportedProgram]] = {
    "fp32": lambda blueprint: blueprint.subject.program,
    "fp16": fp16.apply,
    **dict.fromkeys(pt2e.SCHEMES, pt2e.apply),
    "8da4w": int4.apply,
}
_OPTIONS = ("channels_last", "group_size")  # a backend adds its own
_STAGE = "Choosing the recipe"


def resolve(recipe: Any, backend: Any) -> tuple[Recipe, Backend]:
    """The user's `recipe` and `backend` arguments as one complete `Recipe`, and its backend."""
    recipe = _flatten(recipe)
    if backend is None:
        backend = DEFAULT_BACKEND if recipe.backend is None else recipe.backend
    recipe = replace(recipe, backend=backend)
    builder = backends.resolve(recipe)

    base = builder.default_recipe if recipe.base is None else recipe.base
    is_known = isinstance(base, str) and base in RECIPES
    if not is_known and not hasattr(base, "annotate"):
        advice = f"one of {', '.join(RECIPES)}; a PT2E Quantizer; or an etprof.Recipe"
        raise EtprofError(_STAGE, f"there is no recipe {base!r}", advice)
    options = (*_OPTIONS, *builder.options)
    for name in sorted(recipe.options):
        if name not in options:
            raise EtprofError(
                _STAGE, f"there is no option {name!r}", f"one of {', '.join(options)}"
            )
    _check_passes(recipe)
    return replace(recipe, base=base), builder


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
    """Make a `Recipe` of a name or a quantizer. One whose base is a `Recipe` adds to that one."""
    if not isinstance(recipe, Recipe):
        return Recipe(recipe)
    inner = recipe.base
    if not isinstance(inner, Recipe):
        return recipe
    return Recipe(
        inner.base,
        inner.backend if recipe.backend is None else recipe.backend,
        inner.keep_float + recipe.keep_float,
        {**inner.options, **recipe.options},
        inner.passes + recipe.passes,
    )


def apply(blueprint: Blueprint) -> ExportedProgram:
    """The graph that the blueprint's recipe describes, ready to lower."""
    _check_kept_modules(blueprint)
    base = blueprint.recipe.base
    transform = RECIPES[base] if isinstance(base, str) else pt2e.apply
    advice = (
        "another recipe, or etprof.Recipe(..., keep_float=[...]) with the module that the error "
        "names"
    )
    with stage("Quantization", advice):
        return transform(blueprint)


def _check_kept_modules(blueprint: Blueprint) -> None:
    subject = blueprint.subject
    modules = {node.module for node in subject.nodes}
    modules.update(dict(subject.model.named_modules(remove_duplicate=False)))
    for kept in blueprint.recipe.keep_float:
        if not any(inside(module, kept) for module in modules):
            close = difflib.get_close_matches(kept, modules)
            advice = f"one of {', '.join(close)}" if close else "a name from model.named_modules()"
            cause = f"keep_float names {kept!r}, and the model has no such module"
            raise EtprofError(_STAGE, cause, advice)
