"""Shortcuts that keep torch from compiling and tracing the same graph again.

They rely on how the passes of ExecuTorch and XNNPACK use a graph, so they are not taken when the
recipe has passes of the user's.
"""

import weakref
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import torch
from torch.export.graph_signature import OutputKind
from torch.fx import Graph, GraphModule, Node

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
        is_known = all(map(_has_fixed_shape, [*inputs, *outputs]))
        if not inputs or not is_known or kinds != {OutputKind.USER_OUTPUT}:
            return trace(delegate, *inputs)
        return [_make_like(output, inputs[0]) for output in outputs]

    return wrap(
        "torch._higher_order_ops.executorch_call_delegate:call_delegate_cpu", trace_if_unknown
    )


def _has_fixed_shape(value: Any) -> bool:
    return isinstance(value, private.FakeTensor) and all(type(size) is int for size in value.shape)


def _make_like(output: Any, sibling: torch.Tensor) -> torch.Tensor:
    """A fake tensor belongs to one trace, so make the new one from `sibling`, in this trace."""
    return sibling.new_empty_strided(output.shape, output.stride(), dtype=output.dtype)
