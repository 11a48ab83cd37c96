"""Skips work of torch's on the graphs of one lowering. See shortcuts.py for the rules.

These rely on what XNNPACK's and ExecuTorch's own passes do with a graph, so a lowering with a
user's passes does not take them.
"""

import copy
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule, Node
from torch.fx.graph import CodeGen

from etprof.upstream import graphs

_RECOMPILE = GraphModule.recompile


@contextmanager
def take() -> Iterator[None]:
    with compile_on_use(), reuse_delegate_shapes(), share_weights():
        yield


def compile_on_use() -> AbstractContextManager[Any]:
    """Each graph that a pass makes or changes is compiled into Python, and few are ever called."""

    def postpone(module: GraphModule) -> None:
        if type(module.graph._codegen) is not CodeGen:
            _RECOMPILE(module)  # this also tells the module how its inputs are nested
            return
        for name in ("forward", "_code"):
            vars(module).pop(name, None)
            setattr(type(module), name, _Uncompiled(module, name))  # each has a class to itself
        module._recompile_submodules()

    return mock.patch.object(GraphModule, "recompile", postpone)


class _Uncompiled:
    """Holds the place of a graph module's attribute. Reading it compiles the module."""

    def __init__(self, module: GraphModule, name: str) -> None:
        self._module, self._name = weakref.ref(module), name

    def __get__(self, instance: Any, kind: type) -> Any:
        module = self._module()
        if module is None:
            raise AttributeError(self._name)
        _RECOMPILE(module)
        return getattr(kind if instance is None else instance, self._name)


def reuse_delegate_shapes() -> AbstractContextManager[Any]:
    """To learn the shapes of a delegate's outputs, its whole graph is rebuilt and traced again.

    The passes before partitioning have just traced it, so its output nodes have those shapes.
    """
    operator: Any = import_module("torch._higher_order_ops.executorch_call_delegate")
    trace = operator.call_delegate_cpu

    def trace_if_unknown(delegate: Any, *inputs: Any) -> Any:
        program = delegate.original_module
        results = program.graph.output_node().args[0]
        outputs = [each.meta.get("val") if isinstance(each, Node) else each for each in results]
        kinds = {spec.kind for spec in program.graph_signature.output_specs}
        is_known = all(map(_has_fixed_shape, [*inputs, *outputs]))
        if not inputs or not is_known or kinds != {OutputKind.USER_OUTPUT}:
            return trace(delegate, *inputs)
        return [_make_like(output, inputs[0]) for output in outputs]

    return mock.patch.object(operator, "call_delegate_cpu", trace_if_unknown)


def _has_fixed_shape(value: Any) -> bool:
    return isinstance(value, FakeTensor) and all(type(size) is int for size in value.shape)


def _make_like(output: Any, sibling: torch.Tensor) -> torch.Tensor:
    """Each trace has fake tensors of its own, so the new one is made from a `sibling` in it."""
    return sibling.new_empty_strided(output.shape, output.stride(), dtype=output.dtype)


def share_weights() -> AbstractContextManager[Any]:
    """Each delegate is made from a deep copy of its program, though no pass writes to a weight."""
    from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend

    def copy_but_for_memory(program: ExportedProgram, _options: Any) -> ExportedProgram:
        weights = filter(_is_dense, graphs.weights(program).values())
        return copy.deepcopy(program, {id(weight): copy.copy(weight) for weight in weights})

    hook = "copy_exported_program_for_preprocess"
    return mock.patch.object(XnnpackBackend, hook, copy_but_for_memory)


def _is_dense(weight: Any) -> bool:
    """XNNPACK writes out a weight's whole memory, so a view into a larger one needs its copy."""
    if not graphs.is_plain_tensor(weight) or not weight.is_contiguous():
        return False
    return weight.nbytes == weight.untyped_storage().nbytes()
