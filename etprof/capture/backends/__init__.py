"""How a program is built. A new backend is a module with `backend`, and an entry in `BACKENDS`."""

import re
from importlib import import_module

from etprof.capture.backends.backend import Backend
from etprof.errors import EtprofError
from etprof.records.recipe import CUSTOM, Recipe

# A pattern of names, and the module whose `backend(recipe)` makes the `Backend`.
BACKENDS = {
    f"xnnpack|portable|{CUSTOM}": "etprof.capture.backends.xnnpack",
    "ethos-u.*": "etprof.capture.backends.ethos_u",
}
_EXAMPLES = "'xnnpack', 'portable', an NPU such as 'ethos-u55-128', or a list of partitioners"


def resolve(recipe: Recipe) -> Backend:
    name = recipe.backend if isinstance(recipe.backend, str) else CUSTOM
    for pattern, module in BACKENDS.items():
        if re.fullmatch(pattern, name):
            return import_module(module).backend(recipe)
    raise EtprofError("Choosing the backend", f"there is no backend {name!r}", _EXAMPLES)
