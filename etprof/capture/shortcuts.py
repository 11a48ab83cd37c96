"""Skips toolchain work that cannot change the program. A test holds the .pte to the stock flow's, byte for byte."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

from torch._export import utils as export_internals
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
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
        mock.patch.object(
            ExportedProgram, "run_decompositions", _where_needed(ExportedProgram.run_decompositions)
        ),
        mock.patch.object(EdgeProgramManager, "__deepcopy__", sharing_weights, create=True),
    ):
        yield


def _where_needed(decompose: Callable[..., ExportedProgram]) -> Callable[..., ExportedProgram]:
    """Lowering decomposes a second time, for the operators that the partitioner gave back, even if it took them all.

    That also wipes the marks that the partitioner leaves on quantize nodes, which would corrupt the probe's outputs.
    """
    marks_after: WeakKeyDictionary[ExportedProgram, set[str]] = WeakKeyDictionary()

    def marks(program: ExportedProgram) -> set[str]:
        return {key for node in _operations(program.graph_module) for key in node.meta}

    def guarded(program: ExportedProgram, table: Any = None) -> ExportedProgram:
        targets = {
            node.target
            for node in _operations(program.graph_module)
            if isinstance(node.target, OpOverload)
        }
        if (
            table
            and marks_after.get(program) == marks(program)
            and not any(target in table for target in targets)
        ):
            return program
        result = decompose(program, table)
        if table:
            marks_after[result] = marks(result)
        return result

    return guarded


@contextmanager
def lean_xnnpack_passes() -> Iterator[None]:
    """Some passes trace the delegate, and example graphs too, even if it has no operator that they could match.

    And around every pass the graph is verified and turned into Python again, though only example graphs are run.
    """
    from executorch.backends.xnnpack import _passes as passes
    from executorch.exir.pass_manager import ExportedProgramPassManager

    matches = {
        passes.ConvertToUpsampleBilinear2d: ("upsample", "index"),
        passes.ConvertToSDPAPass: ("softmax", "attention"),
        passes.DecomposeConcatenate: ("cat",),
        passes.PReLUReshapePass: ("prelu",),
    }
    with_python = mock.patch.object(GraphModule, "recompile", GraphModule.recompile)
    without_python = mock.patch.object(GraphModule, "recompile", lambda _: None)
    manager = passes.XNNPACKPassManager
    with ExitStack() as stack:
        stack.enter_context(
            mock.patch.object(manager, "transform", without_python(manager.transform))
        )
        stack.enter_context(mock.patch.object(ExportedProgramPassManager, "check", lambda *_: None))
        for rewrite, words in matches.items():
            stack.enter_context(
                mock.patch.object(rewrite, "call", _only_for(words, with_python(rewrite.call)))
            )
        yield


def _only_for(words: Sequence[str], call: Callable[..., PassResult]) -> Callable[..., PassResult]:
    def guarded(rewrite: Any, module: GraphModule) -> PassResult:
        targets = " ".join(map(graph.target, _operations(module)))
        return (
            call(rewrite, module)
            if any(word in targets for word in words)
            else PassResult(module, False)
        )

    return guarded


def _operations(module: GraphModule) -> Iterator[Node]:
    """Those inside branches too."""
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    return (node for each in graphs for node in each.nodes if node.op == "call_function")


def without_training_patterns(quantizer: Any) -> Any:
    """XNNPACK's quantizer traces patterns with a batch norm on every use. In eval mode those are already folded."""
    quantizer.SUPPORTED_PATTERNS = [
        pattern for pattern in quantizer.SUPPORTED_PATTERNS if not pattern.is_qat
    ]
    return quantizer
