"""Skips toolchain work that cannot change the program. A test holds the .pte to the stock flow's, byte for byte."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch._export import utils as export_internals
from torch.export import ExportedProgram

from etprof.capture import graph


@contextmanager
def one_operator_scan() -> Iterator[None]:
    """Each decomposition rescans the dispatcher many times, for operators registered since the last scan."""
    once = functools.cache(export_internals._materialize_cpp_cia_ops)
    with mock.patch.object(export_internals, "_materialize_cpp_cia_ops", once):
        yield


@contextmanager
def lean_xnnpack_passes(program: ExportedProgram) -> Iterator[None]:
    """Two passes trace their example graphs on first use, which takes seconds, even if nothing could match them.

    And the graph is compiled and verified again before and after every pass.
    """
    from executorch.backends.xnnpack.partition.graphs import bilinear_2d, sdpa
    from executorch.exir.pass_manager import ExportedProgramPassManager

    modules = (each for each in program.graph_module.modules() if hasattr(each, "graph"))
    targets = " ".join({graph.target(node) for module in modules for node in module.graph.nodes})
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(ExportedProgramPassManager, "check", lambda *_: None))
        if not any(word in targets for word in ("upsample", "index")):
            stack.enter_context(mock.patch.object(bilinear_2d, "get_graphs_dict", dict))
        if not any(word in targets for word in ("softmax", "attention")):
            stack.enter_context(mock.patch.object(sdpa, "get_graphs", list))
        yield


def without_training_patterns(quantizer: Any) -> Any:
    """XNNPACK's quantizer traces patterns with a batch norm on every use. In eval mode those are already folded."""
    quantizer.SUPPORTED_PATTERNS = [pattern for pattern in quantizer.SUPPORTED_PATTERNS if not pattern.is_qat]
    return quantizer
