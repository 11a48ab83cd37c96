"""Makes a quantizer pass over some nodes, as it does over any that is annotated already."""

import copy
from collections.abc import Callable
from typing import Any

from etprof.upstream import private


def passing_over(quantizer: Any, kept: Callable[[Any], bool], *flags: str) -> Any:
    """A copy that leaves alone the calls for which `kept` is true.

    `flags` are the keys of `meta` by which this quantizer, too, knows that a node is done.
    """

    def annotate(module: Any) -> Any:
        for node in module.graph.nodes:
            if node.op == "call_function" and kept(node):
                done = private.finished_annotation()
                node.meta.setdefault("quantization_annotation", done)
                node.meta.update(dict.fromkeys(flags, True))
        return quantizer.annotate(module)

    changed = copy.copy(quantizer)
    changed.annotate = annotate
    return changed
