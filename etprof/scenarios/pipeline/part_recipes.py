"""Gives each part its recipe, from one for all parts or a mapping by part."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from etprof.errors import EtprofError
from etprof.lowering import recipes
from etprof.lowering.backends.backend import Backend
from etprof.records import places
from etprof.records.recipe import PLACES, Recipe
from etprof.scenarios.pipeline import choosing
from etprof.scenarios.pipeline.application import FORWARD, Site

_STAGE = "Choosing the recipe"


class PartRecipes:
    """Checks the user's `recipe` at once. In a mapping, a module's entry covers the parts in it."""

    def __init__(self, given: Any, backend: Any, model: torch.nn.Module) -> None:
        self._default = recipes.resolve(None if isinstance(given, Mapping) else given, backend)
        self._by_site: dict[Site, tuple[Recipe, Backend]] = {}
        if isinstance(given, Mapping):
            for name, recipe in given.items():
                (site,) = choosing.find_sites(model, [name])
                self._by_site[site] = recipes.resolve(recipe, backend)
        modules = dict(model.named_modules(remove_duplicate=False))
        for recipe, _ in (self._default, *self._by_site.values()):
            for place in _places(recipe):
                if not _names_one_of(place, modules):
                    advice = "a module's whole name, as in model.named_modules()"
                    raise EtprofError(_STAGE, f"the model has no module {place!r}", advice)

    def check_parts(self, parts: Sequence[Site]) -> None:
        """An entry that lies inside a part, or beside all of them, would silently do nothing."""
        for entry in self._by_site:
            if not any(_covers(entry, part) for part in parts):
                advice = f"names from {[part.name for part in parts]}"
                raise EtprofError(_STAGE, f"{entry.name!r} is not one of the parts", advice)

    def too_large(self, model: torch.nn.Module) -> list[torch.nn.Module]:
        """The modules that cannot be one part, because the mapping names something inside them."""
        named = [entry.path for entry in self._by_site]
        return [
            module
            for path, module in model.named_modules()
            if any(name != path and places.inside(name, path) for name in named)
        ]

    def of(self, part: Site) -> tuple[Recipe, Backend]:
        entries = [entry for entry in self._by_site if _covers(entry, part)]
        chosen = self._default
        if entries:
            closest = max(entries, key=lambda each: (each.module is part.module, len(each.name)))
            chosen = self._by_site[closest]
        return _limited_to(part, chosen[0]), chosen[1]


def _covers(entry: Site, part: Site) -> bool:
    if entry.method != FORWARD:
        return entry.module is part.module and entry.method == part.method
    return any(module is part.module for module in entry.module.modules())


def _places(recipe: Recipe) -> list[str]:
    return [place for field in (*PLACES, "formats") for place in getattr(recipe, field)]


def _names_one_of(place: str, modules: Iterable[str]) -> bool:
    """Whether a module, pattern or layer id in a recipe is about any of these modules."""
    if places.is_layer_id(place):
        return place.rpartition(":")[0] in modules
    return any(places.covers([place], module) for module in modules)


def _limited_to(part: Site, recipe: Recipe) -> Recipe:
    """Leave out the modules and layers of other parts, which this part's build would refuse."""
    modules = dict(part.module.named_modules(prefix=part.path, remove_duplicate=False))
    foreign = {place for place in _places(recipe) if not _names_one_of(place, modules)}
    return recipe.without_places(foreign)
