"""Shortcuts for a lowering with XNNPACK's own partitioner and quantizer."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

from torch import SymBool, SymFloat, SymInt, Tensor, TensorType
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from etprof.upstream import graphs, private
from etprof.upstream.patching import wrap


def skip_second_decomposition() -> AbstractContextManager[Any]:
    """Skip the decomposition of the operators that the partitioner refused, if there are none.

    Decomposing also clears the marks that the partitioner leaves in the `meta` of quantize nodes.
    Those marks would corrupt the probe's outputs, so it still runs if there are new ones.
    """
    marks_after: WeakKeyDictionary[ExportedProgram, set[str]] = WeakKeyDictionary()

    def decompose_if_needed(
        decompose: Any, program: ExportedProgram, table: Any = None
    ) -> ExportedProgram:
        if not table:
            return decompose(program, table)
        targets = {node.target for node in _operations(program.graph_module)}
        has_work = any(isinstance(each, private.OpOverload) and each in table for each in targets)
        if not has_work and marks_after.get(program) == _marks(program):
            return program
        result = decompose(program, table)
        marks_after[result] = _marks(result)
        return result

    return wrap("torch.export:ExportedProgram.run_decompositions", decompose_if_needed)


def _marks(program: ExportedProgram) -> set[str]:
    return {key for node in _operations(program.graph_module) for key in node.meta}


@contextmanager
def skip_idle_passes() -> Iterator[None]:
    """Skip a pass if the graph has no node that it looks for. It would still trace the graph."""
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
    if not isinstance(node.target, private.OpOverload):
        return False
    arguments = graphs.schema(node).arguments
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
    """Wrap the `call` of a pass class. A subclass may look for other nodes, so it always runs."""
    call = kind.call

    def call_if_needed(rewrite: Any, module: GraphModule) -> PassResult:
        if type(rewrite) is not kind or any(map(matches, _operations(module))):
            return call(rewrite, module)
        return PassResult(module, False)

    return call_if_needed


def skip_idle_retraces() -> AbstractContextManager[Any]:
    """Skip the trace that ends each of these passes, if the graph is the same as last time."""
    from executorch.backends.xnnpack import _passes as passes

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
    last_traced: list[Any] = []

    def trace_if_changed(trace: Any, rewrite: Any, module: GraphModule) -> PassResult:
        if type(rewrite) in only_retrace and _outline(module) == last_traced:
            return PassResult(module, True)
        result = trace(rewrite, module)
        last_traced[:] = _outline(result.graph_module)
        return result

    return wrap("executorch.exir.pass_base:ExportPass.call", trace_if_changed)


def _outline(module: GraphModule) -> list[Any]:
    """A value that changes whenever a node, its arguments or its traced value does."""
    return [
        (node, node.target, repr((node.args, node.kwargs)), id(node.meta.get("val")))
        for node in module.graph.nodes
    ]


def _operations(module: GraphModule) -> Iterator[Node]:
    """Every operator call, including those inside control flow."""
    for each in module.modules():
        if isinstance(each, GraphModule):
            yield from (node for node in each.graph.nodes if node.op == "call_function")


def drop_training_patterns() -> AbstractContextManager[Any]:
    """A quantizer made in this block does not trace the patterns that only training has."""
    from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer

    patterns = [each for each in XNNPACKQuantizer.SUPPORTED_PATTERNS if not each.is_qat]
    initialize = XNNPACKQuantizer.__init__

    def initialize_for_inference(quantizer: Any) -> None:
        initialize(quantizer)
        quantizer.SUPPORTED_PATTERNS = patterns

    return mock.patch.object(XNNPACKQuantizer, "__init__", initialize_for_inference)


def share_weights_with_delegate() -> AbstractContextManager[Any]:
    """Let a delegate's deep copy of its program share the weights, since no pass changes them."""
    from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend

    def copy_without_weights(program: ExportedProgram, _options: Any) -> ExportedProgram:
        weights = filter(_is_dense, graphs.weights(program).values())
        return copy.deepcopy(program, {id(weight): copy.copy(weight) for weight in weights})

    hook = "copy_exported_program_for_preprocess"
    return mock.patch.object(XnnpackBackend, hook, copy_without_weights)


def _is_dense(weight: Any) -> bool:
    """XNNPACK saves a weight's whole storage, so a view of a larger tensor must be copied."""
    if not graphs.is_plain_tensor(weight) or not weight.is_contiguous():
        return False
    return weight.nbytes == weight.untyped_storage().nbytes()
