"""Says why `torch.export` failed and where, with advice that fits that kind of failure.

torch raises most of these as a plain RuntimeError or UserError, so only the message text tells them
apart.
"""

import re
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from etprof.errors import EtprofError, cause_of
from etprof.model import lost_writes, user_code
from etprof.model.user_code import Place
from etprof.upstream import hooks
from etprof.upstream.patching import wrap

_SPEC_ADVICE = (
    "give dynamic_shapes one entry for each input, which is None or maps an axis of that input to "
    "a Dim, as in dynamic_shapes=({1: torch.export.Dim('length', max=512)},)"
)
_FIXED_SIZE_ADVICE = (
    "compute that size from the input's `.shape` with tensor operators, and not with a constant, "
    "int(), len() or a Python loop. Or leave that axis out of dynamic_shapes"
)
_RECURRENT_ADVICE = (
    "leave the time axis out of dynamic_shapes, and pad shorter inputs at their end. Or export a "
    "fixed number of steps that takes the hidden state as an input and returns the new one, and "
    "call the program once for each chunk. The batch axis can stay dynamic"
)
_UNKNOWN_ADVICE = (
    "rewrite what the error names until torch.export.export(model, args, kwargs) succeeds. "
    "torch.export.draft_export(model, args, kwargs) reports more"
)
# Each kind of failure: a pattern in torch's message, what it means, and what to do about it.
_KINDS = (
    (
        r"Could not guard on data-dependent|Could not extract specialized integer",
        "Python code depends on the values in a tensor",
        "replace a branch on those values with torch.where or torch.cond. Keep any other such "
        "value a tensor, without int(), float(), .item() or .tolist(), and select with a mask",
    ),
    (
        r"\.numpy\(\) is not supported",
        "the model hands a tensor to NumPy",
        "write that step with torch operators, or do it outside the model",
    ),
    (
        r"Cannot access data pointer",
        "the model hands a tensor's memory to code that torch cannot trace",
        "write that step with torch operators, or register it with torch.library.custom_op",
    ),
    (
        r"Found <class 'transformers\.cache_utils\.\w+'> in output",
        "the model returns its KV cache",
        "kwargs={'use_cache': False} for one pass without a cache, or etprof.profile_generation "
        "for a language model with one",
    ),
    (
        r"in output, which is not a known type",
        "the model returns an object that export cannot flatten into tensors",
        "return tensors, or tuples, lists and dicts of them",
    ),
    (
        r"is mutated in the forward method",
        "the model writes to a tensor that is not a buffer",
        lost_writes.BUFFER_ADVICE,
    ),
    (
        r"Exporting a ScriptModule is not supported",
        "the model is TorchScript",
        "pass the nn.Module that it was scripted or traced from",
    ),
    (
        r"specialized it to be a constant \([01]\)",
        "a dynamic axis has the size 0 or 1 in the example, and export treats those as static",
        "an example input whose size on that axis is 2 or more",
    ),
    (
        r"\d+ not in range \[",
        "the example's size is outside the range of its Dim",
        "an example within that range, or a Dim whose min and max include the example's size",
    ),
    (
        r"Constraints violated",
        "the model does not work for every size that dynamic_shapes allows",
        "change the Dims as the suggested fixes say, or leave that axis out of dynamic_shapes",
    ),
    (
        r"`dynamic_shapes|expected dynamic_shapes",
        "dynamic_shapes does not fit the inputs",
        _SPEC_ADVICE,
    ),
)
_FIXED_SIZE = r"specialized it to be a constant \((?![01]\))(\d+)\)"
_USES_DATA = r"found a fake tensor in the exported program constant"
_SUGGESTED_FIXES = re.compile(r"Suggested fixes:\n(?:  .*\n?)+")
_BOILERPLATE = re.compile(
    r"\s*(The error above occurred when|consider using data-dependent|If you're using mark_dynamic"
    r"|For more information about this error|See https://github).*",
    re.DOTALL,
)


def explain(error: BaseException, model: torch.nn.Module, trace: Callable[[], Any]) -> EtprofError:
    """Explain an export error. `trace` reruns the export, if needed to find the line at fault."""
    message = str(error)
    uses_data = isinstance(error, lost_writes.UsesDataError) or re.search(_USES_DATA, message)
    if uses_data and (use := _find_use_of_data(model, trace)):
        return lost_writes.data_error(use)
    if isinstance(error, EtprofError):
        return error

    frames = list(traceback.walk_tb(error.__traceback__))
    place = user_code.of_frames(frames, model)
    if fixed := re.search(_FIXED_SIZE, message):
        place = _find_where_fixed(model, trace, int(fixed[1]))
        if isinstance(place.module, torch.nn.RNNBase):
            kind = type(place.module).__name__
            meaning = f"the {kind} is unrolled to the example's length, so that cannot be dynamic"
            return _error(error, meaning, place, _RECURRENT_ADVICE)
        meaning = "the model fixes a size that dynamic_shapes makes dynamic"
        return _error(error, meaning, place, _FIXED_SIZE_ADVICE)
    if _has_packed_sequence(frames):
        advice = "pass the padded tensor to the recurrent layer, and pick each row's last real step"
        return _error(error, "a PackedSequence has sizes that depend on the data", place, advice)
    for pattern, meaning, advice in _KINDS:
        if re.search(pattern, message):
            return _error(error, meaning, place, advice)
    return _error(error, "torch.export cannot trace the model", place, _UNKNOWN_ADVICE)


def refuse_missing_axis(error: BaseException, model: torch.nn.Module) -> None:
    """Raise if dynamic_shapes names a missing axis, which a strict export would silently ignore."""
    place = user_code.of_frames(traceback.walk_tb(error.__traceback__), model)
    if isinstance(error, IndexError) and place.module is None:
        cause = "dynamic_shapes names an axis that its input does not have"
        raise EtprofError("Export", cause, _SPEC_ADVICE) from error


def _error(error: BaseException, meaning: str, place: Place, advice: str) -> EtprofError:
    lines = [f"{meaning}{place}.", _BOILERPLATE.sub("", cause_of(error))]
    fixes = _SUGGESTED_FIXES.search(str(error))
    if fixes and "suggested fixes" in advice:
        lines = [lines[0], lines[1].partition("\nSuggested fixes:")[0], fixes[0].rstrip()]
    return EtprofError("Export", "\n".join(lines), advice)


def _has_packed_sequence(frames: list[Any]) -> bool:
    values = (value for frame, _ in frames for value in frame.f_locals.values())
    return any(type(value) is torch.nn.utils.rnn.PackedSequence for value in values)


def _current_place(model: torch.nn.Module) -> Place:
    innermost_first = list(traceback.walk_stack(sys._getframe()))
    return user_code.of_frames(reversed(innermost_first), model)


def _find_where_fixed(model: torch.nn.Module, trace: Callable[[], Any], size: int) -> Place:
    """Export again, and note where a symbolic size is first replaced by this number."""
    places: list[Place] = []

    def note_place(
        set_replacement: Any, environment: Any, symbol: Any, value: Any, reason: str
    ) -> None:
        if value == size:
            places.append(_current_place(model))
        set_replacement(environment, symbol, value, reason)

    with wrap(hooks.FIX_SIZE, note_place, optional=True), suppress(Exception):
        trace()
    return places[0] if places else Place()


def _find_use_of_data(model: torch.nn.Module, trace: Callable[[], Any]) -> Place | None:
    """Export again to find the first line that assigns `.data`, or else the first that reads it."""
    places: dict[str, list[Place]] = {"__set__": [], "__get__": []}

    class Watch(TorchFunctionMode):
        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if getattr(function, "__self__", None) is torch.Tensor.data:
                places[function.__name__].append(_current_place(model))
            return function(*args, **(kwargs or {}))

    with Watch(), suppress(Exception):
        trace()
    return next((place for place in places["__set__"] + places["__get__"] if place.line), None)
