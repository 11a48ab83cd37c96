"""Makes any method of a module exportable, since `torch.export` only traces `forward`."""

import copy
from collections import OrderedDict
from typing import Any

from torch.nn import Module

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")


def with_forward(model: Module, method: str) -> Module:
    """Return a second view of `model`, whose `forward` is the model's method of that name.

    The two share one `__dict__`, so they have the same submodules, names and state. The method
    still runs on `model` itself, so it can call the real `forward`.
    """
    # A property takes precedence over the shared `__dict__`. The view has hooks of its own, because
    # calling a method does not run the hooks of `forward`.
    members: dict[str, Any] = {name: _constant(OrderedDict()) for name in _HOOK_TABLES}
    members["forward"] = _constant(getattr(model, method))
    members["__deepcopy__"] = lambda _, memo: with_forward(copy.deepcopy(model, memo), method)
    view: Module = object.__new__(type(type(model).__name__, (Module,), members))
    object.__setattr__(view, "__dict__", vars(model))
    return view


def _constant(value: Any) -> property:
    return property(lambda _: value)
