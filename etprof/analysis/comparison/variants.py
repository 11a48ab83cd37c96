"""A name for each recipe of a comparison or a sweep."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from etprof.errors import EtprofError
from etprof.records.recipe import Recipe

DEFAULT = ("fp32", "int8")


def named(recipes: Any) -> dict[str, Any]:
    """`recipes` is one recipe, several, or a mapping from names to them."""
    if isinstance(recipes, Mapping):
        found = dict(recipes)
    else:
        found = {}
        for recipe in (
            recipes if isinstance(recipes, Iterable) and not isinstance(recipes, str) else [recipes]
        ):
            name = name_of(recipe)
            numbered = itertools.chain(
                [name], (f"{name} ({number})" for number in itertools.count(2))
            )
            found[next(each for each in numbered if each not in found)] = recipe
    check_names(found, "recipes", 'recipes=["fp32", "int8"], or a mapping from names to recipes')
    return found


def check_names(given: Mapping[Any, Any], what: str, advice: str) -> None:
    if not given:
        raise EtprofError("Reading the arguments", f"there are no {what}", advice)
    for name in given:
        if not isinstance(name, str) or not name:
            raise EtprofError(
                "Reading the arguments",
                f"one of the {what} is named {name!r}",
                "a string as its name",
            )


def name_of(recipe: Any) -> str:
    """Says all that the recipe itself states, so that two backends or two settings never share a name."""
    if not isinstance(recipe, Recipe):
        return (
            recipe if isinstance(recipe, str) else "" if recipe is None else type(recipe).__name__
        ) or "default"
    parts = [] if recipe.base is None else [name_of(recipe.base)]
    name = " on ".join(filter(None, [*parts, recipe.named().backend])) or "default"
    kept = recipe.keep_float
    what = (kept[0] or "all") if len(kept) == 1 else f"{len(kept)} modules"
    floats = [f"{what} in float"] if kept else []
    return ", ".join([name, *floats, *(f"{key}={value}" for key, value in recipe.options.items())])
