"""A name for each recipe of a comparison or a sweep."""

from collections.abc import Iterable, Mapping
from typing import Any

from etprof.analysis import words
from etprof.errors import EtprofError
from etprof.records.places import count_places
from etprof.records.recipe import PLACES, Recipe

DEFAULT = ("fp32", "int8")


def named(recipes: Any) -> dict[str, Any]:
    """`recipes` is one recipe, several, or a mapping from names to them."""
    if isinstance(recipes, Mapping):
        found = dict(recipes)
    else:
        several = isinstance(recipes, Iterable) and not isinstance(recipes, str)
        listed = recipes if several else [recipes]
        found = words.numbered((name_of(recipe), recipe) for recipe in listed)
    check_names(found, "recipes", 'recipes=["fp32", "int8"], or a mapping from names to recipes')
    return found


def check_names(given: Mapping[Any, Any], what: str, advice: str) -> None:
    if not given:
        raise EtprofError("Reading the arguments", f"there are no {what}", advice)
    for name in given:
        if not isinstance(name, str) or not name:
            cause = f"one of the {what} is named {name!r}"
            raise EtprofError("Reading the arguments", cause, "a string as its name")


def name_of(recipe: object) -> str:
    """Return a name that lists all the recipe's settings, so that no two recipes share one."""
    if recipe is None or isinstance(recipe, str):
        return recipe or "default"
    if not isinstance(recipe, Recipe):
        return type(recipe).__name__  # a quantizer
    base = "" if recipe.base is None else name_of(recipe.base)
    parts = [" on ".join(filter(None, [base, recipe.named().backend])) or "default"]
    fates = {fate: getattr(recipe, field) for field, fate in PLACES.items()}
    fates |= {f"in {name}": places for name, places in recipe.places_by_format.items()}
    for fate, places in fates.items():
        if len(places) > 1:
            parts.append(f"{count_places(places)} {fate}")
        elif places:
            parts.append(f"{places[0] or 'all'} {fate}")
    parts += recipe.corrections
    parts += recipe.rewrites
    parts += recipe.named().passes
    parts += [f"{key}={value}" for key, value in recipe.options.items()]
    return ", ".join(parts)
