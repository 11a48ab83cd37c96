"""Arm's Ethos-U NPUs, with no board: Vela estimates the cycles, and the TOSA reference model computes the tensors."""

import math
from numbers import Real
from pathlib import Path
from typing import Any

from etprof.capture import toolchain
from etprof.capture.backends.backend import Backend
from etprof.errors import EtprofError
from etprof.records.recipe import Recipe

SIZES = {
    "u55": (32, 64, 128, 256),
    "u65": (256, 512),
    "u85": (128, 256, 512, 1024, 2048),
}  # MACs a cycle
INSTALL = 'pip install "executorch[ethos-u]"'
_RECIPES = ("int8", "int8-per-tensor")
_FLOAT_RECIPES = ("fp32", "fp16", "int8-dynamic", "8da4w")


def _positive(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def _words(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)


# Each option's test, and what passes it.
OPTIONS = {
    "clock_hz": (_positive, "a positive number, such as 500e6"),
    "sram_budget": (
        lambda value: _positive(value) and value >= 1,
        "a number of bytes, such as 2 * 2**20",
    ),
    "memory_mode": (
        lambda value: isinstance(value, str),
        "a name from Vela's configuration, such as 'Shared_Sram'",
    ),
    "system_config": (lambda value: isinstance(value, str), "a name from Vela's configuration"),
    "vela_config": (
        lambda value: isinstance(value, str) and Path(value).is_file(),
        "a Vela .ini file's path, as a str",
    ),
    "vela_flags": (_words, "a list of Vela's flags, such as ['--optimise=Size']"),
    "quantized_io": (lambda value: isinstance(value, bool), "True or False"),
}


def backend(recipe: Recipe) -> Backend:
    names = [f"ethos-{family}-{size}" for family, sizes in SIZES.items() for size in sizes]
    if recipe.backend not in names:
        raise EtprofError(
            "Choosing the backend",
            f"there is no NPU {recipe.backend!r}",
            f"one of {', '.join(names)}",
        )
    if missing := [name for name in ("ethos-u-vela", "tosa-tools") if not toolchain.version(name)]:
        raise EtprofError(
            "Choosing the backend", f"{recipe.backend} needs {' and '.join(missing)}", INSTALL
        )
    if recipe.base in _FLOAT_RECIPES:
        cause = f"an Ethos-U computes in integers with fixed scales, so it cannot run {recipe.base}"
        raise EtprofError(
            "Choosing the recipe",
            cause,
            f"{', '.join(_RECIPES)}, or an EthosUQuantizer of your own",
        )
    for name, value in recipe.options.items():
        if name in OPTIONS and not OPTIONS[name][0](value):
            raise EtprofError("Choosing the recipe", f"{name} is {value!r}", OPTIONS[name][1])

    from etprof.capture.backends.ethos_u.npu import EthosU

    return EthosU(recipe.backend, recipe.options, tuple(OPTIONS))
