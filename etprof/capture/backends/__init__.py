"""One module per backend. `BACKENDS` maps a pattern of names to the module whose `backend(recipe)` makes it."""

import re
from importlib import import_module

from etprof.capture.backends.backend import Backend
from etprof.errors import EtprofError
from etprof.records.program import XNNPACK
from etprof.records.recipe import Recipe

BACKENDS = {"xnnpack": "xnnpack", "portable": "xnnpack", "ethos-u.*": "ethos_u"}
_EXAMPLES = "'xnnpack', 'portable', an NPU such as 'ethos-u55-128', or a list of partitioners"


def resolve(recipe: Recipe) -> Backend:
    name = recipe.backend if isinstance(recipe.backend, str) else XNNPACK
    for pattern, module in BACKENDS.items():
        if re.fullmatch(pattern, name):
            made: Backend = import_module(f"{__name__}.{module}").backend(recipe)
            return made
    raise EtprofError("Choosing the backend", f"there is no backend {name!r}", _EXAMPLES)
