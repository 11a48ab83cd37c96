"""Groups saved profiles into series. A series is one model, built in one way.

Titles do not tell models apart, since many share a class name such as "Sequential", and a model
also changes between commits. So a profile joins the series whose latest model is most similar.
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from etprof.analysis import clocks, words
from etprof.analysis.comparison import matching, variants
from etprof.analysis.tables import Tables
from etprof.records.measurement import DEVICE, ESTIMATE
from etprof.records.recipe import LISTS, Recipe

_REPORTING_OPTIONS = ("sram_budget", "clock_hz")  # options that leave the program as it is
_SOURCES = {DEVICE: ", from a dump", ESTIMATE: ", estimated"}
# One edit may add or remove this share of a model's calls, or a few (a conv, its norm and ReLU).
_EDITED_SHARE, _FEW_CALLS = 0.35, 3
# Two models are different if most of their layers differ in size by more than this factor.
_GROWTH = 3
_FEW_RESIZED = 2  # widening a layer also resizes the layer that reads it


@dataclass
class _Series:
    name: str
    build: Hashable
    latest: Tables


def series_names(profiles: Iterable[Tables]) -> list[str]:
    """Return the name of each profile's series. `profiles` must be in chronological order."""
    known: list[_Series] = []
    names = []
    for profile in profiles:
        build = _build(profile)
        candidates = [(_distance(s.latest, profile), s) for s in known if s.build == build]
        distance, series = min(candidates, key=lambda each: each[0], default=(math.inf, None))
        if series is None or distance == math.inf:
            name = words.unused(_name(profile), [each.name for each in known])
            series = _Series(name, build, profile)
            known.append(series)
        series.latest = profile
        names.append(series.name)
    return names


def _recipe(profile: Tables) -> Recipe:
    recipe = profile.measurement.recipe
    options = {key: value for key, value in recipe.options.items() if key not in _REPORTING_OPTIONS}
    lists: dict[str, Any] = {name: sorted(set(getattr(recipe, name))) for name in LISTS}
    formats = dict(sorted(recipe.formats.items()))
    return replace(recipe, options=dict(sorted(options.items())), formats=formats, **lists)


def _build(profile: Tables) -> Hashable:
    return _name(profile), _recipe(profile).to_json()


def _name(profile: Tables) -> str:
    recipe, name = _recipe(profile), profile.title
    if recipe.base:
        name += f" · {variants.name_of(recipe)}"
    if machine := clocks.device(profile.measurement):
        return f"{name}, on {clocks.describe_device(machine)}"
    return name + _SOURCES.get(profile.origin, "")


def _distance(old: Tables, new: Tables) -> float:
    """Return 0 for the same model, more for an edited one, and infinity for a different model."""
    if not old.calls or not new.calls:
        return 0
    paired = matching.pairs(old.measurement.calls, new.measurement.calls)
    edits = len(old.calls) + len(new.calls) - 2 * len(paired)
    sizes = [(old.calls[a].weight_bytes, new.calls[b].weight_bytes) for a, b in paired.items()]
    sizes = [(min(pair), max(pair)) for pair in sizes if any(pair)]
    distance = edits + sum(1 - small / large for small, large in sizes)

    label = new.environment.get("label")
    if distance and label and label == old.environment.get("label"):
        return math.inf  # both have the same version label, so neither is an edit of the other
    fewer, more = sorted([len(old.calls), len(new.calls)])
    if edits > max(_FEW_CALLS, _EDITED_SHARE * more) or len(paired) < fewer / 2:
        return math.inf
    # It is the same model if half of the weights kept about the same size, or half of the layers
    # kept exactly the same size.
    lighter = min(sum(call.weight_bytes for call in each.calls.values()) for each in (old, new))
    kept = sum(small for small, large in sizes if large <= _GROWTH * small)
    unchanged = sum(small == large for small, large in sizes)
    if kept >= lighter / 2 or unchanged >= max(len(sizes) / 2, 1):
        return distance
    # It is also the same model if only one layer was resized and the inputs are unchanged.
    if len(sizes) - unchanged <= _FEW_RESIZED and _inputs(old) == _inputs(new):
        return distance
    return math.inf


def _inputs(profile: Tables) -> list[str]:
    method = profile.measurement.method
    return [str(each) for each in method.inputs] if method else []
