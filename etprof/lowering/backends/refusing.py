"""Makes a partitioner that asks an `OperatorSupportBase` about each node leave some nodes out."""

import copy
from collections.abc import Callable
from typing import Any
from unittest import mock

from etprof.model import graph


def refusing(partitioner: Any, support: type[Any], kept: Callable[[Any], bool]) -> Any:
    """A copy of `partitioner`, whose class `support` refuses the nodes for which `kept` is true."""
    is_supported = support.is_node_supported

    def unless_kept(asked: Any, submodules: Any, node: Any) -> bool:
        is_kept = node.op == "call_function" and not graph.converts(node) and kept(node)
        return not is_kept and is_supported(asked, submodules, node)

    def under_patch(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def call(program: Any) -> Any:
            with mock.patch.object(support, "is_node_supported", unless_kept):
                return method(program)

        return call

    changed = copy.copy(partitioner)
    changed.partition = under_patch(partitioner.partition)
    changed.ops_to_not_decompose = under_patch(partitioner.ops_to_not_decompose)
    return changed
