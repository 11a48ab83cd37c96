"""Rejects a model that keeps state in a way that an exported program would lose.

A program keeps only buffers from call to call. Export freezes a plain attribute at its first value,
and ExecuTorch drops writes to parameters, so every later call would be wrong. Export also turns an
assignment to a buffer into a write, which overwrites the old tensor, or drops the assignment.
"""

import copy
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from etprof.analysis import words
from etprof.errors import EtprofError
from etprof.model import graph, inputs, state
from etprof.upstream import private

_CONTAINERS = (list, deque, dict)
_TORCH_ATTRIBUTES = set(vars(torch.nn.Module()))  # such as `_buffers`
_MOST_NAMES = 4
# Shares of an output's norm. They are generous, since PyTorch's fast paths round differently.
_ROUNDING = 0.01
_ROUNDING_OF_STATE = 1e-4  # a lost update can be small on each call
_MANY_CALLS = 720_719  # the next count is a multiple of every period up to 16
# By name, each attribute or parameter with a number that changes when it is written to.
Values = Mapping[str, tuple[Any, int]]


def read(model: torch.nn.Module) -> Values:
    """Everything in the model's modules that could be state, and is not a buffer."""
    found = {}
    for path, module in model.named_modules():
        for name, value in (vars(module) | private.own_parameters(module)).items():
            is_plain = value is None or isinstance(value, torch.Tensor | int | float | tuple)
            if is_plain or (type(value) in _CONTAINERS and name not in _TORCH_ATTRIBUTES):
                found[f"{path}.{name}".lstrip(".")] = value, _version(value)
    return found


def _version(value: Any) -> int:
    if type(value) in _CONTAINERS:
        items = value.values() if isinstance(value, dict) else value
        return hash(tuple(map(id, items)))
    is_counted = torch.is_tensor(value) and not value.is_inference()
    return private.write_count(value) if is_counted else 0


def _copy_of(value: Any) -> Any:
    if torch.is_tensor(value):
        return value.detach().clone()
    return copy.copy(value) if type(value) in _CONTAINERS else value


def changes(before: Values, model: torch.nn.Module) -> dict[str, Any]:
    """Return the new value of each attribute that was replaced or written to since `before`."""
    changed = {}
    for name, (value, version) in read(model).items():
        old_value, old_version = before.get(name, (None, 0))
        if value is not old_value or version != old_version:
            changed[name] = _copy_of(value)
    return changed


def check(
    model: torch.nn.Module,
    example: inputs.Batch,
    changed: Collection[str],
    constant: Collection[int],
) -> None:
    """Reject the model if what its first call `changed` affects the next call.

    Many changes are harmless, such as a table that is computed once or a saved activation.
    `constant` is passed to `state.preserved`.
    """
    if not changed:
        return
    with state.preserved(model, constant):
        first = outputs(model, example)
    # Repeating the example hides state that is set once, or that an example of zeros leaves alone.
    other = _another(example)
    for earlier, skips_ahead in ((example, False), (other, False), (example, True)):
        with state.preserved(model, constant):
            before = read(model)
            outputs(model, earlier)
            if skips_ahead:
                _advance_counters(model, earlier)
            values = changes(before, model)
            if _are_same(first, outputs(model, example)):
                continue
        # The difference may come from buffers, so try these changes alone.
        with state.preserved(model, constant):
            _assign(model, values)
            if not _are_same(first, outputs(model, example)):
                raise _refusal(values)


def check_assigned(
    model: torch.nn.Module,
    program: ExportedProgram,
    example: inputs.Batch,
    assigned: Sequence[str],
    constant: Collection[int],
) -> None:
    """Reject the model if it assigns to the buffers `assigned`, and its graph does not follow."""
    if not assigned:
        return
    calls = [example]
    for _ in range(1 + min(len(assigned), _MOST_NAMES)):  # a value may pass from one to the next
        calls.append(_another(calls[-1]))
    if differs(model, program, calls, constant, _ROUNDING_OF_STATE):
        names = words.listed([repr(name) for name in assigned[:_MOST_NAMES]])
        cause = (
            f"the model assigns a new tensor to {names}, and the exported graph gives other "
            "outputs than the model"
        )
        advice = (
            "write to a buffer in place, as in `self.state.copy_(value)`. If you need its old "
            "value afterwards, first take `old = self.state.clone()`"
        )
        raise EtprofError("Export", cause, advice)


def _another(batch: inputs.Batch) -> inputs.Batch:
    """A batch with other values. Integers become 0 or 1, which are valid ids nearly anywhere."""

    def change(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point():
            return tensor / 2 + 0.25
        return (tensor == 0).to(tensor.dtype)

    return batch.map(change)


def _advance_counters(model: torch.nn.Module, example: inputs.Batch) -> None:
    """Call the model again, and set each integer that this changes as if many calls had passed."""
    before = read(model)
    outputs(model, example)
    for name, value in changes(before, model).items():
        if type(value) is int and name in before and value != before[name][0]:
            _assign(model, {name: _MANY_CALLS})


def _refusal(changed: Collection[str]) -> EtprofError:
    names = words.listed([repr(name) for name in changed][:_MOST_NAMES])
    cause = (
        f"each call of the model changes {names}, and the next call's outputs depend on that. A "
        "program keeps only buffers between calls, not parameters or plain attributes"
    )
    advice = (
        "make that state a buffer, with register_buffer, and write to it in place, as in "
        "`self.state.copy_(value)`. Or take it as an input, and return its new value"
    )
    return EtprofError("Export", cause, advice)


def _assign(model: torch.nn.Module, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        parameters = private.own_parameters(module)
        table = parameters if attribute in parameters else vars(module)
        table[attribute] = _copy_of(value)


def outputs(model: Callable[..., Any], example: inputs.Batch) -> list[torch.Tensor]:
    """Run the model with a fixed random state. If it fails, return no outputs to compare."""
    batch = example.copy()
    try:
        with torch.random.fork_rng(devices=[]):
            result = model(*batch.args, **batch.kwargs)
    except Exception:
        return []
    return [leaf.clone() for _, leaf in inputs.named_leaves(result) if torch.is_tensor(leaf)]


def _are_same(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    for one, other in zip(first, second):
        if one.shape != other.shape:
            return False
        if not torch.allclose(one, other.to(one.dtype), rtol=1e-4, atol=1e-6, equal_nan=True):
            return False
    return True


def differs(
    model: torch.nn.Module,
    program: ExportedProgram,
    calls: Sequence[inputs.Batch],
    constant: Collection[int],
    rounding: float = _ROUNDING,
) -> bool:
    """Whether the graph's outputs differ from the model's, over successive calls.

    A call that fails on either side gives no wrong answer, and so does not count.
    """
    buffers: dict[str, torch.Tensor] = {}

    def run_graph(*args: Any, **kwargs: Any) -> Any:
        flat = inputs.Batch(args, kwargs).flat()
        results = graph.run(program, flat, lambda node, value: value, buffers)
        return results[-len(program.graph_signature.user_outputs) :]

    with state.preserved(model, constant):
        expected = [outputs(model, batch) for batch in calls]
    with state.preserved(model, constant):
        actual = [outputs(run_graph, batch) for batch in calls]
    pairs = [pair for call in zip(expected, actual) for pair in zip(*call)]
    return not all(_is_close(one, other, rounding) for one, other in pairs)


def _is_close(expected: torch.Tensor, actual: torch.Tensor, rounding: float) -> bool:
    if expected.shape != actual.shape:
        return False
    if expected.element_size() == 2:  # float16 or bfloat16
        rounding = _ROUNDING
    expected, actual = (each.nan_to_num(0, 0, 0).double() for each in (expected, actual))
    return bool((expected - actual).norm() <= rounding * expected.norm())
