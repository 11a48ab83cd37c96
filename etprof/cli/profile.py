"""Profile a .pt2, .pte or .bpte, or the model that package.module:function returns."""

import argparse
import pkgutil
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import etprof
from etprof.cli import output
from etprof.errors import stage

_FLAGS: dict[str, tuple[type, str]] = {
    "recipe": (str, "fp32, fp16, int8, int8-per-tensor, int8-dynamic or 8da4w"),
    "backend": (str, "xnnpack, portable, or an NPU such as ethos-u55-128"),
    "threads": (int, "for both PyTorch and the runtime (default: 1)"),
    "runs": (int, "timed runs (default: 50, or fewer of a slow model)"),
    "etrecord": (str, "names the layers of a .pte"),
    "ptd": (str, "the weights of a .pte that keeps them apart"),
    "method": (str, "of a program with several"),
    "clock_hz": (float, "of an NPU"),
    "sram_budget": (int, "of an NPU, in bytes"),
    "out": (str, "a folder that keeps the .pte, ETRecord and ETDump"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    text = (
        "a file; or package.module:function or file.py:function, "
        "which returns (model, args) or (model, args, kwargs)"
    )
    parser.add_argument("model", metavar="MODEL", help=text)
    parser.add_argument(
        "--reference", metavar="MODULE:FUNCTION", help="the float model of a .pte, in the same form"
    )
    for name, (kind, text) in _FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help=text)
    output.add_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    outputs = output.writers(arguments.output)
    call = _load(arguments.model)
    if arguments.reference:
        reference = _load(arguments.reference)
        call |= reference | {"model": call["model"], "reference": reference["model"]}
    for name in _FLAGS:
        if (value := getattr(arguments, name)) is not None:
            call[name] = value
    return output.show(etprof.profile(**call), outputs)


def _load(name: str) -> dict[str, Any]:
    """Arguments for `profile`. The function may also return them itself, as a dict."""
    if Path(name).exists() or ":" not in name:
        return {"model": name}
    advice = "name a function that takes no arguments and returns (model, args)"
    with stage(f"Loading {name}", advice):
        sys.path.insert(0, str(Path.cwd()))
        place, _, function = name.rpartition(":")
        if place.endswith(".py"):
            made = runpy.run_path(place)[function]()
        else:
            made = pkgutil.resolve_name(name)()
        if isinstance(made, Mapping):
            return {"model": made["model"], **made}
        if isinstance(made, tuple | list):
            return dict(zip(("model", "args", "kwargs"), made))
        return {"model": made}
