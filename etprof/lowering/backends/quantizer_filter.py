"""Makes a quantizer skip some nodes, by marking them as annotated already."""

import copy
from collections.abc import Callable
from typing import Any

from etprof.upstream import private


def skipping(quantizer: Any, kept: Callable[[Any], bool], *flags: str) -> Any:
    """A copy of `quantizer` that skips the calls for which `kept` is true.

    `flags` are further keys of `node.meta` that tell this quantizer that a node is annotated.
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
