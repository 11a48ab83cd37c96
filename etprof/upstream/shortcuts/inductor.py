"""Keeps torch's compiler, Inductor, from being imported until a graph needs it.

Importing executorch imports all of Inductor, which takes a second, to get one function. That
function is only needed when a custom operator writes to its input. Its replacement stays in place
after etprof returns, and has the same effect on every graph.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from torch.fx import Graph, Node

from etprof.upstream import private

_OWNER = "torch._inductor.fx_passes.post_grad"
_IMPORTER = "torch.export._remove_auto_functionalized_pass"


@contextmanager
def postpone_import() -> Iterator[None]:
    if _OWNER not in sys.modules:
        stand_in: Any = ModuleType(_OWNER)
        stand_in.decompose_auto_functionalized = _decompose_if_needed
        sys.modules[_OWNER] = stand_in
        try:
            import_module(_IMPORTER)
        finally:
            del sys.modules[_OWNER]
    import_module(_IMPORTER)  # lets `doctor` see a moved module even if Inductor is imported
    yield


def _decompose_if_needed(graph: Graph) -> None:
    if any(map(_may_change, graph.nodes)):
        import_module(_OWNER).decompose_auto_functionalized(graph)


def _may_change(node: Node) -> bool:
    """Inductor's function unwraps some higher-order operators, and drops unused attributes."""
    if isinstance(node.target, private.HigherOrderOperator):
        return node.target.name() != "executorch_call_delegate"
    return node.op == "get_attr" and not node.users
