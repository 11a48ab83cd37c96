"""Checks of the options that a recipe gives its backend."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from etprof.errors import EtprofError
from etprof.records.recipe import Recipe

Option = tuple[Callable[[Any], bool], str]  # a test of its value, and the valid values in words


def _is_positive(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def _is_size(value: Any) -> bool:
    return _is_positive(value) and value >= 1


FLAG: Option = (lambda value: isinstance(value, bool), "True or False")
MICROCONTROLLER: dict[str, Option] = {
    "clock_hz": (_is_positive, "a positive number, such as 500e6"),
    "sram_budget": (_is_size, "a number of bytes, such as 2 * 2**20"),
}


def one_of(*names: str) -> Option:
    return (lambda value: isinstance(value, str) and value in names, f"one of {', '.join(names)}")


def check(recipe: Recipe, options: Mapping[str, Option]) -> None:
    for name, (is_valid, advice) in options.items():
        if name in recipe.options and not is_valid(recipe.options[name]):
            raise EtprofError("Choosing the recipe", f"{name} is {recipe.options[name]!r}", advice)
