"""Shortcuts that keep torch from compiling and tracing the same graph again.

They rely on how the passes of ExecuTorch and XNNPACK use a graph, so they are not taken when the
recipe has passes of the user's.
"""

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from etprof.upstream import private
from etprof.upstream.patching import wrap

_RECOMPILE = GraphModule.recompile


def compile_on_use() -> AbstractContextManager[Any]:
    """Compile a graph into Python only when it is used. torch compiles it after every pass."""
    from torch.fx.graph import CodeGen

    # Fail now, and not in the middle of a lowering, if one of these names has moved.
    attrgetter("graph._codegen", "_code", "_recompile_submodules")(GraphModule({}, Graph()))

    def postpone(recompile: Any, module: GraphModule) -> None:
        if type(module.graph._codegen) is not CodeGen:
            recompile(module)  # this also tells the module how its inputs are nested
            return
        for name in ("forward", "_code"):
            vars(module).pop(name, None)
            # Every graph module has a class of its own, so no other module is affected.
            setattr(type(module), name, _Uncompiled(module, name))
        module._recompile_submodules()

    return wrap("torch.fx:GraphModule.recompile", postpone)


class _Uncompiled:
    """A placeholder for an attribute of a graph module. Reading it compiles the module."""

    def __init__(self, module: GraphModule, name: str) -> None:
        self._module, self._name = weakref.ref(module), name

    def __get__(self, instance: Any, kind: type) -> Any:
        module = self._module()
        if module is None:
            raise AttributeError(self._name)
        _RECOMPILE(module)
        return getattr(kind if instance is None else instance, self._name)


def reuse_delegate_shapes() -> AbstractContextManager[Any]:
    """Read a delegate's output shapes from its nodes. torch traces its whole graph to get them.

    The passes before partitioning have just traced that graph, so the nodes are up to date.
    """

    def trace_if_unknown(trace: Any, delegate: Any, *inputs: Any) -> Any:
        program = delegate.original_module
        results = program.graph.output_node().args[0]
        outputs = [each.meta.get("val") if isinstance(each, Node) else each for each in results]
        kinds = {spec.kind for spec in program.graph_signature.output_specs}
        if (
            not inputs
            or kinds != {OutputKind.USER_OUTPUT}
            or not _are_known(program, inputs, outputs)
        ):
            return trace(delegate, *inputs)
        return [_make_like(output, inputs[0]) for output in outputs]

    return wrap(
        "torch._higher_order_ops.executorch_call_delegate:call_delegate_cpu", trace_if_unknown
    )


def _are_known(program: ExportedProgram, inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
    """Whether the recorded `outputs` hold for these inputs.

    With dynamic sizes, the inputs must have the very symbols that the graph was traced with.
    """
    names = program.graph_signature.user_inputs
    placeholders = program.graph.find_nodes(op="placeholder")
    traced = [node.meta.get("val") for node in placeholders if node.name in names]
    if not all(isinstance(each, private.FakeTensor) for each in (*inputs, *traced, *outputs)):
        return False
    if not free_symbols([*inputs, *outputs]):
        return True
    is_same = list(map(_layout, inputs)) == list(map(_layout, traced))
    return is_same and free_symbols(outputs) <= free_symbols(inputs)


def _layout(tensor: torch.Tensor) -> list[Any]:
    """Its sizes and strides. Comparing two `SymInt`s directly would add a guard on their values."""
    sizes = (*tensor.shape, *tensor.stride())
    return [size if type(size) is int else (size.node.expr, size.node.shape_env) for size in sizes]


def _make_like(output: Any, sibling: torch.Tensor) -> torch.Tensor:
    """A fake tensor belongs to one trace, so make the new one from `sibling`, in this trace."""
    return sibling.new_empty_strided(output.shape, output.stride(), dtype=output.dtype)
