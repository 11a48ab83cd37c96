"""Records the settings of a sweep's result, so that a later sweep can tell if it is up to date."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from etprof.records.measurement import Measurement
from etprof.records.recipe import CUSTOM, DEFAULT_BACKEND, Recipe
from etprof.records.values import plain
from etprof.workflows.sweeps.fingerprint import fingerprint

Settings = dict[str, str]

# Extra keys for a model that comes from a factory function (a "maker"). MAKER holds the function's
# fingerprint. NO_OWN_SETTINGS is present if it returned a tuple, and not a dict of arguments.
MAKER, NO_OWN_SETTINGS = "(maker)", "(no own settings)"
# The arguments that a function may draw at random each time that it is called.
DATA = frozenset({"model", "args", "kwargs", "calibration", "samples", "reference"})
_INFERRED = "(inferred)"  # marks settings that were inferred from a saved measurement
_RECORDED_OPTIONS = ("clock_hz", "sram_budget")


def settings_of(arguments: Mapping[str, Any], recipe: Any) -> Settings:
    """Fingerprint each of `profile`'s arguments. Data and objects are compared by content."""
    given = {name: value for name, value in arguments.items() if value is not None}
    values = {"backend": DEFAULT_BACKEND, "threads": 1, "errors": True} | given
    if isinstance(recipe, Recipe):
        values |= recipe.options
        values["backend"] = recipe.backend or values["backend"]
        recipe = replace(recipe, backend=None, options={})
    values["recipe"] = recipe
    return {name: _text(name, value) for name, value in values.items()}


def _text(name: str, value: Any) -> str:
    if name == "backend":
        names = Recipe(backend=value).named().backend
        return fingerprint(value) if names == CUSTOM else names
    if name not in DATA:
        value = plain(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return fingerprint(value)


def inferred_from(measurement: Measurement) -> Settings:
    """Recover what settings we can from a result that was saved without them."""
    recipe, timings = measurement.recipe, measurement.timings
    values = {name: recipe.options.get(name) for name in _RECORDED_OPTIONS} | {
        "backend": recipe.backend,
        "threads": measurement.environment.get("threads"),
        "runs": len(timings.get("et", ())) or None,
        "errors": bool(measurement.outputs),
    }
    found = {name: _text(name, value) for name, value in values.items() if value is not None}
    return found | {_INFERRED: ""}


def agree(earlier: Settings, now: Settings, ignored: frozenset[str] = frozenset()) -> bool:
    """Whether the `earlier` settings match those of `now`, apart from the `ignored` names."""
    names = (earlier.keys() | now.keys()) - ignored - {MAKER, NO_OWN_SETTINGS, _INFERRED}
    if _INFERRED in earlier:
        # Assume that its model and recipe match. Any other unknown setting is a mismatch.
        names -= {"model", "args", "kwargs", "recipe"}
        if "runs" not in now:
            names.discard("runs")
    return all(earlier.get(name) == now.get(name) for name in names)
