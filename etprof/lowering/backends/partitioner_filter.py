"""Makes a partitioner leave some nodes out, and collects its own reasons for doing so."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from etprof.model import graph
from etprof.upstream.patching import wrap


def computes(node: Any) -> bool:
    """Whether the node is a call, other than of a quantize or dequantize operator."""
    return node.op == "call_function" and not graph.converts(node)


def refusing(partitioner: Any, support: str, kept: Callable[[Any], bool]) -> Any:
    """A copy of `partitioner`, whose `support` check refuses the nodes for which `kept` is true."""

    def unless_kept(is_supported: Any, asked: Any, submodules: Any, node: Any) -> bool:
        is_kept = computes(node) and kept(node)
        return not is_kept and is_supported(asked, submodules, node)

    def under_patch(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def call(program: Any) -> Any:
            with wrap(support, unless_kept):
                return method(program)

        return call

    changed = copy.copy(partitioner)
    changed.partition = under_patch(partitioner.partition)
    changed.ops_to_not_decompose = under_patch(partitioner.ops_to_not_decompose)
    return changed


@contextmanager
def logged_refusals(log_function: str, name_operator: bool = False) -> Iterator[dict[str, str]]:
    """Collect, by provenance, the reasons that a partitioner passes to its logging function."""
    reasons: dict[str, str] = {}

    def record(_log: Any, _reporter: Any, node: Any, reason: str) -> None:
        if computes(node):
            suffix = f" ({graph.target(node)})" if name_operator else ""
            reasons.setdefault(graph.provenance(node).name, reason + suffix)

    with wrap(log_function, record, optional=True):
        yield reasons
