"""Skips toolchain work that cannot change the program. A test holds the .pte to the stock flow's, byte for byte."""

import copy
import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch._export import utils as export_internals
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_base import PassResult

from etprof.capture import graph


@contextmanager
def lean_lowering() -> Iterator[None]:
    """Each decomposition rescans the dispatcher many times, for operators registered since the last scan.

    And the ETRecord's copy of the edge graph would have weights of its own, which nothing writes to.
    """
    from executorch.exir import EdgeProgramManager

    def sharing_weights(manager: Any, memo: dict[int, Any]) -> Any:
        memo |= {id(weight): weight for weight in manager.exported_program().state_dict.values()}
        twin = copy.copy(manager)
        vars(twin).update(copy.deepcopy(vars(manager), memo))
        return twin

    once = functools.cache(export_internals._materialize_cpp_cia_ops)
    with (
        mock.patch.object(export_internals, "_materialize_cpp_cia_ops", once),
        mock.patch.object(EdgeProgramManager, "__deepcopy__", sharing_weights, create=True),
    ):
        yield


@contextmanager
def lean_xnnpack_passes(program: ExportedProgram) -> Iterator[None]:
    """Two passes trace their example graphs, and then the program, even if nothing could match.

    And the graph is compiled and verified again before and after every pass.
    """
    from executorch.backends.xnnpack._passes import ConvertToSDPAPass, ConvertToUpsampleBilinear2d
    from executorch.exir.pass_manager import ExportedProgramPassManager

    modules = (each for each in program.graph_module.modules() if hasattr(each, "graph"))
    targets = " ".join({graph.target(node) for module in modules for node in module.graph.nodes})
    matches = {ConvertToUpsampleBilinear2d: ("upsample", "index"), ConvertToSDPAPass: ("softmax", "attention")}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(ExportedProgramPassManager, "check", lambda *_: None))
        for rewrite, words in matches.items():
            if not any(word in targets for word in words):
                stack.enter_context(mock.patch.object(rewrite, "call", lambda _, module: PassResult(module, False)))
        yield


def without_training_patterns(quantizer: Any) -> Any:
    """XNNPACK's quantizer traces patterns with a batch norm on every use. In eval mode those are already folded."""
    quantizer.SUPPORTED_PATTERNS = [pattern for pattern in quantizer.SUPPORTED_PATTERNS if not pattern.is_qat]
    return quantizer
