"""Sorts saved profiles into series: one model, built one way.

A title does not tell models apart, since many share a class name such as "Sequential". And a model
changes between commits. So a profile joins the series whose latest model is most like its own.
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

_NOT_BUILT_IN = ("sram_budget", "clock_hz")  # options that leave the program as it is
_SOURCES = {DEVICE: ", from a dump", ESTIMATE: ", estimated"}
# One model may gain or lose this share of its calls at a time, or a few: a conv, its norm and ReLU.
_EDITED_SHARE, _FEW_CALLS = 0.35, 3
_GROWTH = 3  # models whose layers mostly differ in size by more are two models
_FEW_RESIZED = 2  # a layer that is widened takes the one that reads it along


@dataclass
class _Series:
    name: str
    build: Hashable
    latest: Tables


def series_names(profiles: Iterable[Tables]) -> list[str]:
    """The name of each profile's series. The profiles are in the order of their making."""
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
    options = {key: value for key, value in recipe.options.items() if key not in _NOT_BUILT_IN}
    lists: dict[str, Any] = {name: sorted(set(getattr(recipe, name))) for name in LISTS}
    return replace(recipe, options=dict(sorted(options.items())), **lists)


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
    """0 for the same model, more for an edited one, and infinite for another model."""
    if not old.calls or not new.calls:
        return 0
    paired = matching.pairs(old.measurement.calls, new.measurement.calls)
    edits = len(old.calls) + len(new.calls) - 2 * len(paired)
    sizes = [(old.calls[a].weight_bytes, new.calls[b].weight_bytes) for a, b in paired.items()]
    sizes = [(min(pair), max(pair)) for pair in sizes if any(pair)]
    distance = edits + sum(1 - small / large for small, large in sizes)

    label = new.environment.get("label")
    if distance and label and label == old.environment.get("label"):
        return math.inf  # one version of a project has both, so neither came from the other
    fewer, more = sorted([len(old.calls), len(new.calls)])
    if edits > max(_FEW_CALLS, _EDITED_SHARE * more) or len(paired) < fewer / 2:
        return math.inf
    # Half of the weights must be about as they were, or half of the layers exactly so.
    lighter = min(sum(call.weight_bytes for call in each.calls.values()) for each in (old, new))
    kept = sum(small for small, large in sizes if large <= _GROWTH * small)
    unchanged = sum(small == large for small, large in sizes)
    if kept >= lighter / 2 or unchanged >= max(len(sizes) / 2, 1):
        return distance
    # Or just one layer grew, by however much, in a model that takes the same inputs.
    if len(sizes) - unchanged <= _FEW_RESIZED and _inputs(old) == _inputs(new):
        return distance
    return math.inf


def _inputs(profile: Tables) -> list[str]:
    method = profile.measurement.method
    return [str(each) for each in method.inputs] if method else []
