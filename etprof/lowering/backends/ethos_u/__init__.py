"""Arm's Ethos-U, without a board: Vela estimates cycles, and TOSA's reference model runs it."""

import re
from pathlib import Path
from typing import Any

from etprof.errors import EtprofError
from etprof.formats import files
from etprof.lowering.backends import cortex_m, options
from etprof.lowering.backends.backend import Backend
from etprof.records.recipe import Recipe
from etprof.upstream import toolchain

# The sizes of each family of NPUs, in MACs per cycle.
SIZES = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}
INSTALL = cortex_m.INSTALL  # the same pip extra has Arm's tools for both


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_file(value: Any) -> bool:
    return _is_text(value) and files.expanded(value).is_file()


def _is_text_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(_is_text, value))


OPTIONS: dict[str, options.Option] = {
    **options.MICROCONTROLLER,
    "memory_mode": (_is_text, "a name from Vela's configuration, such as 'Shared_Sram'"),
    "system_config": (_is_text, "a name from Vela's configuration"),
    "vela_config": (_is_file, "the path of a Vela .ini file that exists"),
    "vela_flags": (_is_text_list, "a list of Vela's flags, such as ['--optimise=Size']"),
    "quantized_io": options.FLAG,
    "cpu": options.one_of(*cortex_m.CORES),
}


def check_install() -> str:
    if vela := toolchain.version("ethos-u-vela"):
        return f"Vela {vela} is installed, for estimates"
    cause = f"Vela is not installed; an estimate {toolchain.describe_need('it')}"
    raise EtprofError("Checking the install", cause, INSTALL)


def _check_sections(recipe: Recipe) -> None:
    """Check names against Vela's configuration now. Vela would do so only after the lowering."""
    from ethosu.vela.architecture_features import CONFIG_FILES_PATH, ArchitectureFeatures

    config = recipe.options.get("vela_config", Path(CONFIG_FILES_PATH, "Arm/vela.ini"))
    with files.reading(config, "check the path"):
        text = files.expanded(config).read_text("utf-8-sig", errors="replace")
    for option, section in {"memory_mode": "Memory_Mode", "system_config": "System_Config"}.items():
        names = re.findall(rf"^\s*\[{section}\.(.+?)\]", text, re.MULTILINE)
        if names:  # a file without such sections is damaged, and Vela explains that better
            options.check(
                recipe, {option: options.one_of(*names, ArchitectureFeatures.DEFAULT_CONFIG)}
            )


def backend(recipe: Recipe) -> Backend:
    names = [f"ethos-{family}-{size}" for family, sizes in SIZES.items() for size in sizes]
    if recipe.backend not in names:
        cause = f"there is no NPU {recipe.backend!r}"
        raise EtprofError("Choosing the backend", cause, f"one of {', '.join(names)}")
    if missing := [name for name in ("ethos-u-vela", "tosa-tools") if not toolchain.version(name)]:
        cause = f"{recipe.backend} {toolchain.describe_need(' and '.join(missing))}"
        raise EtprofError("Choosing the backend", cause, INSTALL)
    if recipe.format.is_known and not recipe.format.calibrates:
        cause = f"an Ethos-U computes in integers with fixed scales, so it cannot run {recipe.base}"
        advice = "int8, int8-per-tensor, 16a8w, or an EthosUQuantizer of your own"
        raise EtprofError("Choosing the recipe", cause, advice)
    options.check(recipe, OPTIONS)
    _check_sections(recipe)

    from etprof.lowering.backends.ethos_u.npu import EthosU

    return EthosU(recipe.backend, recipe.options, tuple(OPTIONS))
