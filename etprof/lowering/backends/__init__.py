"""The backends that etprof builds for.

To add one, write a module with a function `backend(recipe)`, and add an entry to `BACKENDS`.
"""

import re
from dataclasses import replace
from importlib import import_module
from typing import Any

from etprof.delegates import READERS, reader_for
from etprof.delegates.reader import DelegateReader
from etprof.errors import EtprofError
from etprof.lowering.backends.backend import Backend
from etprof.lowering.backends.chain import Chain, Foreign, Link
from etprof.records.program import PORTABLE
from etprof.records.recipe import CUSTOM, THEN, Recipe

# Each key is a regular expression for backends' names, and each value is their module.
BACKENDS = {
    "xnnpack|portable": "etprof.lowering.backends.xnnpack",
    "vulkan": "etprof.lowering.backends.vulkan",
    "coreml": "etprof.lowering.backends.coreml",
    "cortex-m.*": "etprof.lowering.backends.cortex_m",
    "ethos-u.*": "etprof.lowering.backends.ethos_u",
}
_STAGE = "Choosing the backend"
_EXAMPLES = (
    "'xnnpack', 'portable', 'vulkan', 'coreml', 'cortex-m', an NPU such as 'ethos-u55-128', or a "
    "list of names and partitioners"
)


def resolve(recipe: Recipe) -> Backend:
    given = recipe.backend
    if isinstance(given, str):
        given = given.split(THEN)
    parts = list(given or [PORTABLE]) if isinstance(given, list | tuple) else [given]
    if len(parts) == 1 and isinstance(parts[0], str):
        return _named(parts[0], recipe)
    return Chain([_link(part, recipe) for part in parts])


def _module_of(name: str) -> str | None:
    return next((module for names, module in BACKENDS.items() if re.fullmatch(names, name)), None)


def reader_of(name: str) -> DelegateReader:
    """The delegate reader for a backend's name, which may end in a size: "ethos-u55-128"."""
    families = (reader for reader in READERS.values() if name.startswith(reader.backend))
    return next(families, reader_for(name))


def _named(name: str, recipe: Recipe) -> Backend:
    if name == CUSTOM:
        cause = "the recipe had partitioners of your own, which a profile does not store"
        raise EtprofError(_STAGE, cause, "pass them again, as backend=")
    module = _module_of(name)
    if module is None:
        raise EtprofError(_STAGE, f"there is no backend {name!r}", _EXAMPLES)
    return import_module(module).backend(replace(recipe, backend=name))


def _link(part: Any, recipe: Recipe) -> Link:
    if isinstance(part, str):
        if reader_of(part).needs_simulator:
            cause = f"{part} is simulated here, so it cannot share a program with another backend"
            raise EtprofError(_STAGE, cause, f"backend={part!r} alone")
        return Link(part, _named(part, recipe))
    if isinstance(part, type) or not hasattr(part, "partition"):
        cause = f"{recipe.backend!r} is not a list of partitioners"
        raise EtprofError(_STAGE, cause, "a backend's name, or a list of Partitioner objects")

    spec = getattr(part, "delegation_spec", None)
    reader = reader_for(spec.backend_id if spec else type(part).__name__)
    if _module_of(reader.backend) and not reader.needs_simulator:
        return Link(reader.backend, _named(reader.backend, Recipe()), part)
    return Link(reader.backend, Foreign(part), part)
