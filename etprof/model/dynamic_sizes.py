"""Checks an exported graph at other sizes than the example's.

Export records only the branch that the example takes. It assumes that no dynamic size is 1, and
with Dim.AUTO it narrows a size's range, or fixes the size, without a warning. The runtime checks
only a size's upper bound, so a program would take the example's branch at every size.
"""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from etprof.errors import EtprofError
from etprof.model import inputs, unkept_state
from etprof.model.inputs import Batch

_HINT = type(Dim.AUTO)


def traced_shapes(program: ExportedProgram) -> list[torch.Size]:
    """The shape of each input tensor. A dynamic size is a `SymInt`."""
    names = program.graph_signature.user_inputs
    traced = [node.meta.get("val") for node in program.graph.nodes if node.name in names]
    return [value.shape for value in traced if torch.is_tensor(value)]


def notes(program: ExportedProgram, dynamic_shapes: Any) -> list[str]:
    """Where the program takes fewer sizes than `dynamic_shapes` seems to ask for."""
    hints = _dynamic_hints(dynamic_shapes)
    shapes = traced_shapes(program)
    dynamic_axes = sum(map(_is_dynamic, itertools.chain(*shapes)))
    found = []
    if dynamic_axes < len(hints):
        taken = [
            ["dynamic" if _is_dynamic(size) else int(size) for size in each] for each in shapes
        ]
        listed = ", ".join(map(str, taken)).replace("'", "")
        found.append(
            f"Export fixed an axis that is marked Dim.AUTO, so the program takes only {listed}. "
            "Use Dim(name, max=...) on that axis to see why."
        )
    if any(map(_has_no_upper_bound, itertools.chain(*shapes))):
        found.append(
            "On an axis with no upper bound, as with Dim.AUTO, the example's size is the largest "
            "that the program accepts. Use Dim(name, max=...) to allow more."
        )
    return found


def _dynamic_hints(dynamic_shapes: Any) -> list[Any]:
    """The entries of `dynamic_shapes` that ask for a dynamic axis."""
    return [each for each in inputs.leaves(dynamic_shapes) if _asks_for_dynamic(each)]


def _asks_for_dynamic(hint: Any) -> bool:
    return isinstance(hint, Dim) or (isinstance(hint, _HINT) and hint.type.name != "STATIC")


def _is_dynamic(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols)


def _has_no_upper_bound(size: int | torch.SymInt) -> bool:
    """ExecuTorch then plans memory for the example's size."""
    if not isinstance(size, torch.SymInt) or not _is_dynamic(size):
        return False
    return not size.node.shape_env.bound_sympy(size.node.expr).upper.is_Integer


def check(
    model: torch.nn.Module,
    program: ExportedProgram,
    example: Batch,
    dynamic_shapes: Any,
    constant: Collection[int],
) -> None:
    """Refuse a graph that differs from the model at a size that `dynamic_shapes` allows.

    `constant` is as for `state.preserved`.
    """
    for sizes in _sizes_to_try(program, dynamic_shapes):
        batch = _resized(example, traced_shapes(program), sizes)
        if not unkept_state.differs(model, program, [batch], constant):
            continue
        if unkept_state.differs(model, program, [example], constant):
            return  # the size is not the cause, and the profile will show the error
        shapes = ", ".join(str(list(shape)) for shape in batch.shapes())
        cause = (
            "the model branches on a dynamic size, and export kept only the example's branch. "
            f"For inputs of shape {shapes} the program would give other outputs than the model"
        )
        advice = (
            "remove that branch, or export each case by itself. If such sizes never occur, leave "
            "them out of dynamic_shapes, with Dim(name, min=...) or a multiple, as 2 * Dim(name)"
        )
        raise EtprofError("Export", cause, advice)


def _sizes_to_try(program: ExportedProgram, dynamic_shapes: Any) -> Iterator[dict[Any, int]]:
    """The example's sizes, by symbol, with one at a time moved to where a branch is likely."""
    hints = _dynamic_hints(dynamic_shapes)
    stated_minimums = {getattr(hint, "root", hint).min for hint in hints}
    example = {}
    for size in filter(_is_dynamic, itertools.chain(*traced_shapes(program))):
        for symbol in size.node.expr.free_symbols:
            example[symbol] = size.node.shape_env.guarding_hint_or_throw(symbol)

    for symbol, size in example.items():
        bounds = program.range_constraints.get(symbol)
        lowest = int(bounds.lower) if bounds else 1
        if lowest in stated_minimums:
            candidates = {lowest, max(lowest, 1), max(lowest, size - 1)}
        else:  # export chose this bound, and the user may not know of it
            candidates = {1, lowest - 1, size - 1}
        if bounds and bounds.upper.is_Integer and size < bounds.upper:
            candidates.add(size + 1)
        for candidate in sorted(candidates - {size}):
            if candidate > 0:
                yield example | {symbol: candidate}


def _resized(example: Batch, shapes: list[torch.Size], sizes: dict[Any, int]) -> Batch:
    """The example, cut short or repeated along its dynamic axes."""
    remaining = iter(shapes)

    def resize(tensor: torch.Tensor) -> torch.Tensor:
        for axis, size in enumerate(next(remaining)):
            if _is_dynamic(size):
                length = max(int(size.node.expr.subs(sizes)), 0)
                tensor = tensor.index_select(axis, torch.arange(length) % tensor.shape[axis])
        return tensor

    return example.map(resize)
