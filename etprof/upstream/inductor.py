"""Keeps torch's compiler, Inductor, from being imported until a graph needs it.

Importing executorch imports all of Inductor, which takes a second, for one function. That function
has work only where a custom operator writes to its input. What stands in for it stays after
etprof's call, and does to every graph what the original does.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from torch._ops import HigherOrderOperator
from torch.fx import Graph, Node

_OWNER = "torch._inductor.fx_passes.post_grad"
_IMPORTER = "torch.export._remove_auto_functionalized_pass"


def postpone_import() -> None:
    if _OWNER in sys.modules or _IMPORTER in sys.modules:
        return
    stand_in: Any = ModuleType(_OWNER)
    stand_in.decompose_auto_functionalized = _decompose_if_needed
    sys.modules[_OWNER] = stand_in
    try:
        import_module(_IMPORTER)
    finally:
        del sys.modules[_OWNER]


def _decompose_if_needed(graph: Graph) -> None:
    if any(map(_may_change, graph.nodes)):
        import_module(_OWNER).decompose_auto_functionalized(graph)


def _may_change(node: Node) -> bool:
    """The function unwraps some higher-order operators, and drops attributes that nothing reads."""
    if isinstance(node.target, HigherOrderOperator):
        return node.target.name() != "executorch_call_delegate"
    return node.op == "get_attr" and not node.users
