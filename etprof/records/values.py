"""Arguments as the plain values that records hold and files can store."""

import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def plain(value: Any) -> Any:
    """A number of numpy's as Python's own, and a path as text, also in a list or a tuple."""
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if _is_array_scalar(value) else value


def _is_array_scalar(value: Any) -> bool:
    return getattr(value, "ndim", None) == 0 and hasattr(value, "item")


def takes_numpy_numbers(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Let a keyword such as `runs=` be a numpy number, as one taken from a table is."""

    @functools.wraps(function)
    def call(*args: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        for name, value in keywords.items():
            if name != "args" and _is_array_scalar(value):  # a model's input stays as it is
                keywords[name] = plain(value)
        return function(*args, **keywords)

    return call
