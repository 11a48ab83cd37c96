"""Skips toolchain work that cannot change the program. Tests hold the .pte to the stock flow's.

These patch private names, so each must save 5% of a profile: see benchmarks/shortcuts.py.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

from torch import SymBool, SymFloat, SymInt, Tensor, TensorType
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from etprof.upstream import graphs


@contextmanager
def take() -> Iterator[None]:
    with skip_second_decomposition(), skip_idle_retraces(), skip_idle_passes(), skip_pass_checks():
        yield


@contextmanager
def skip_second_decomposition() -> Iterator[None]:
    """Lowering decomposes again for the operators that the partitioner gave back, even for none.

    That also wipes the marks that the partitioner leaves on quantize nodes, which would corrupt the
    probe's outputs. So it is skipped only where there are no new marks.
    """
    decompose = ExportedProgram.run_decompositions
    marks_after: WeakKeyDictionary[ExportedProgram, set[str]] = WeakKeyDictionary()

    def decompose_if_needed(program: ExportedProgram, table: Any = None) -> ExportedProgram:
        if not table:
            return decompose(program, table)
        targets = {node.target for node in _operations(program.graph_module)}
        has_work = any(isinstance(each, OpOverload) and each in table for each in targets)
        if not has_work and marks_after.get(program) == _marks(program):
            return program
        result = decompose(program, table)
        marks_after[result] = _marks(result)
        return result

    with mock.patch.object(ExportedProgram, "run_decompositions", decompose_if_needed):
        yield


def _marks(program: ExportedProgram) -> set[str]:
    return {key for node in _operations(program.graph_module) for key in node.meta}


@contextmanager
def skip_idle_passes() -> Iterator[None]:
    """Some passes trace a whole graph, and example graphs too, even with no node to match."""
    from executorch.backends.xnnpack import _passes as passes
    from executorch.exir import passes as edge
    from executorch.exir.passes.legalize_portable_dim_order_pass import LegalizePortableDimOrderPass
    from executorch.exir.passes.remove_mixed_type_operators import RemoveMixedTypeOperators

    looks_for = {
        edge.NormalizeTransposePass: _named("aten.t."),
        edge.ReplaceBrokenOpsWithFunctionalOpsPass: _is_view,
        edge.ScalarToTensorPass: _takes_number_as_tensor,
        edge.SymToTensorPass: _reads_symbol,
        RemoveMixedTypeOperators: _mixes_types,
        edge.MemoryFormatOpsPass: _named("_to_copy", "clone", "empty"),
        passes.ConstPropPass: _reads_only_constants,
        passes.ConvertToUpsampleBilinear2d: _named("upsample", "index"),
        passes.ConvertToSDPAPass: _named("softmax", "attention"),
        passes.DecomposeConcatenate: _named("cat"),
        passes.PReLUReshapePass: _named("prelu"),
        LegalizePortableDimOrderPass: _named("copy", "avg_pool", "mean", "sum"),
    }
    with ExitStack() as stack:
        for rewrite, matches in looks_for.items():
            stack.enter_context(mock.patch.object(rewrite, "call", _only_for(matches, rewrite)))
        yield


def _named(*words: str) -> Callable[[Node], bool]:
    return lambda node: any(word in graphs.target(node) for word in words)


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False)


def _reads_symbol(node: Node) -> bool:
    values = [source.meta.get("val") for source in node.all_input_nodes]
    return any(isinstance(value, SymInt | SymFloat | SymBool) for value in values)


def _takes_number_as_tensor(node: Node) -> bool:
    if not isinstance(node.target, OpOverload):
        return False
    arguments = node.target._schema.arguments
    given = {each.name: value for each, value in zip(arguments, node.args)} | dict(node.kwargs)
    tensors = [given.get(each.name) for each in arguments if isinstance(each.type, TensorType)]
    return not all(
        isinstance(each, Node) and isinstance(each.meta.get("val"), Tensor) for each in tensors
    )


def _mixes_types(node: Node) -> bool:
    if not _named("add", "sub", "mul", "div", "minimum", "cat", "stack")(node):
        return False
    values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    return len({getattr(value, "dtype", None) for value in values}) > 1


def _reads_only_constants(node: Node) -> bool:
    """A weight does not count, since it is an input of the graph."""
    return all(source.op == "get_attr" for source in node.all_input_nodes)


def _only_for(matches: Callable[[Node], bool], kind: Any) -> Callable[..., PassResult]:
    """A `call` for passes of `kind`. A user's subclass may look for other nodes, so it runs."""
    call = kind.call

    def call_if_needed(rewrite: Any, module: GraphModule) -> PassResult:
        if type(rewrite) is not kind or any(map(matches, _operations(module))):
            return call(rewrite, module)
        return PassResult(module, False)

    return call_if_needed


@contextmanager
def skip_idle_retraces() -> Iterator[None]:
    """These passes end by tracing a delegate's graph again, even if nothing changed it since."""
    from executorch.backends.xnnpack import _passes as passes
    from executorch.exir.pass_base import ExportPass

    only_retrace = (
        passes.ChannelsLastTaggedReshapePass,
        passes.Conv1dUnsqueezePass,
        passes.ConvertToLinearPass,
        passes.DecomposeBatchNorm,
        passes.FuseActivationPass,
        passes.FuseBatchNormPass,
        passes.PropagateCustomMetaPass,
        passes.RemoveGetItemPass,
        passes.RemoveRedundantCopyPass,
    )
    trace = ExportPass.call
    last_traced: list[Any] = []

    def trace_if_changed(rewrite: Any, module: GraphModule) -> PassResult:
        if type(rewrite) in only_retrace and _outline(module) == last_traced:
            return PassResult(module, True)
        result = trace(rewrite, module)
        last_traced[:] = _outline(result.graph_module)
        return result

    with mock.patch.object(ExportPass, "call", trace_if_changed):
        yield


@contextmanager
def skip_pass_checks() -> Iterator[None]:
    """Around each of XNNPACK's passes, the graph is verified and compiled into Python again.

    The passes read it only node by node, so once at the end is enough.
    """
    from executorch.backends.xnnpack._passes import XNNPACKPassManager
    from executorch.exir.pass_manager import ExportedProgramPassManager

    transform = XNNPACKPassManager.transform

    def transform_then_check(manager: Any) -> ExportedProgram:
        with mock.patch.object(ExportedProgramPassManager, "check", lambda *_: None):
            program = transform(manager)
        ExportedProgramPassManager().check(program)
        return program

    with mock.patch.object(XNNPACKPassManager, "transform", transform_then_check):
        yield


def _outline(module: GraphModule) -> list[Any]:
    """Equal only for the very same nodes, with the same arguments and the same traced values."""
    return [
        (node, node.target, repr((node.args, node.kwargs)), id(node.meta.get("val")))
        for node in module.graph.nodes
    ]


def _operations(module: GraphModule) -> Iterator[Node]:
    """Those inside branches too."""
    for each in module.modules():
        if isinstance(each, GraphModule):
            yield from (node for node in each.graph.nodes if node.op == "call_function")


def drop_training_patterns(quantizer: Any) -> None:
    """The quantizer traces patterns with a batch norm on every use. In eval mode none is left."""
    quantizer.SUPPORTED_PATTERNS = [
        each for each in quantizer.SUPPORTED_PATTERNS if not each.is_qat
    ]
