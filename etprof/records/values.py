"""Converts arguments to plain Python values, which records and files can store."""

import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def plain(value: Any) -> Any:
    """Convert numpy scalars to Python numbers and paths to strings, also in lists and tuples."""
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if _is_array_scalar(value) else value


def _is_array_scalar(value: Any) -> bool:
    return getattr(value, "ndim", None) == 0 and hasattr(value, "item")


def takes_numpy_numbers(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Let a keyword such as `runs=` be a numpy number, such as a value taken from a table."""

    @functools.wraps(function)
    def call(*args: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        for name, value in keywords.items():
            if name != "args" and _is_array_scalar(value):  # a model's input stays as it is
                keywords[name] = plain(value)
        return function(*args, **keywords)

    return call
