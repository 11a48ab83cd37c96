"""What a sweep's result was made with, so that a later sweep can tell whether it still holds."""

import hashlib
from collections.abc import Mapping
from dataclasses import astuple
from functools import partial
from typing import Any

from etprof.records.device import Device
from etprof.records.measurement import Measurement
from etprof.records.recipe import CUSTOM, DEFAULT_BACKEND, Recipe
from etprof.records.values import plain

Settings = dict[str, str]

MAKER = "(maker)"  # the code of a model's function that returned no settings
_INFERRED = "(inferred)"  # marks settings that were read off a measurement
_DATA = ("model", "args", "kwargs")
_RECORDED_OPTIONS = ("clock_hz", "sram_budget")


def settings_of(arguments: Mapping[str, Any], recipe: Any) -> Settings:
    """`arguments` are those of `profile`. Data and objects count only by their type."""
    given = {name: value for name, value in arguments.items() if value is not None}
    values = {"backend": DEFAULT_BACKEND, "threads": 1} | given
    if isinstance(recipe, Recipe):
        values |= recipe.options
        values["backend"] = recipe.backend or values["backend"]
    return {name: _text(name, value) for name, value in values.items() if name not in _DATA}


def _text(name: str, value: Any) -> str:
    if name == "backend" and not isinstance(value, str):
        return CUSTOM
    if isinstance(value, Device):
        return " ".join(str(part) for part in astuple(value) if part)
    if not isinstance(value, list | tuple):
        value = plain(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value) if isinstance(value, str | int | float) else f"<{type(value).__name__}>"


def inferred_from(measurement: Measurement) -> Settings:
    """For a result that was saved without its settings, those that it shows."""
    recipe, timings = measurement.recipe, measurement.timings
    values = {name: recipe.options.get(name) for name in _RECORDED_OPTIONS} | {
        "backend": recipe.backend,
        "threads": measurement.environment.get("threads"),
        "runs": len(timings.get("et", ())) or None,
    }
    found = {name: _text(name, value) for name, value in values.items() if value is not None}
    return found | {_INFERRED: ""}


def agree(earlier: Settings, now: Settings) -> bool:
    if _INFERRED not in earlier:
        return now == {name: text for name, text in earlier.items() if name != MAKER}
    shown = [name for name in ("backend", "threads", "runs") if name in earlier and name in now]
    return all(
        earlier.get(name) == now.get(name) for name in [*shown, *_RECORDED_OPTIONS, "device"]
    )


def code_of(maker: Any) -> str:
    """Changes when the function is edited; "" for a callable that shows no code."""
    while isinstance(maker, partial):
        maker = maker.func
    code = getattr(maker, "__code__", None)
    if code is None:
        return ""
    return hashlib.sha256(code.co_code + " ".join(code.co_names).encode()).hexdigest()[:16]
