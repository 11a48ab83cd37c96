"""Flags that name a Python function, because a model or its data cannot be typed in a shell."""

import pkgutil
import runpy
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etprof.errors import stage
from etprof.formats import files

_FLAGS = {
    "reference": "the float model of a .pte, as (model, args)",
    "args": "the example input: a tensor, or a tuple",
    "inputs": "inputs of different sizes, as a dict by name",
    "calibration": "the batches that set the quantization ranges",
    "samples": "the batches that errors are measured on",
}


def add_flags(parser: ArgumentParser, *names: str) -> None:
    for name in names:
        parser.add_argument(f"--{name}", metavar="MODULE:FUNCTION", help=f"returns {_FLAGS[name]}")


def keywords(arguments: Namespace) -> dict[str, Any]:
    """Call the functions that the flags name, and return keywords for `profile` or `inspect`."""
    found: dict[str, Any] = {}
    for name in _FLAGS:
        function = getattr(arguments, name, None)
        if function and name == "reference":
            found |= load_model(function)
            found["reference"] = found.pop("model")
        elif function:
            found[name] = _call(function, _FLAGS[name])
    return found


def load_model(name: str) -> dict[str, Any]:
    """Turn MODEL into arguments for `profile`.

    MODEL is a file, or a function that returns a model, a tuple of the model and its inputs, or a
    dict of arguments.
    """
    if files.expanded(name).exists() or ":" not in name:
        return {"model": name}
    made = _call(name, "(model, args)")
    if isinstance(made, Mapping):
        with stage(f"Loading {name}", 'return a dict that has the key "model"'):
            return {"model": made["model"], **made}
    if isinstance(made, tuple | list):
        return dict(zip(("model", "args", "kwargs"), made))
    return {"model": made}


def _call(name: str, result: str) -> Any:
    with stage(f"Loading {name}", f"name a function that takes no arguments and returns {result}"):
        sys.path.insert(0, str(Path.cwd()))
        place, _, function = name.rpartition(":")
        if place.endswith(".py"):
            return runpy.run_path(str(files.expanded(place)))[function]()
        return pkgutil.resolve_name(name)()
