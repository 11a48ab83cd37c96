"""Validates inputs against a method, as the runtime aborts on some mistakes and misreads others."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from etprof.devices.worker import Input
from etprof.errors import EtprofError
from etprof.records.program import Method, Value

_SCALARS = {"Int": int, "Double": float, "Bool": bool, "String": str, "Null": type(None)}


def check_inputs(inputs: Sequence[Any], method: Method) -> list[Input]:
    """Validate the inputs, and return each with the dtype and dim order that the method expects."""
    advice = f"pass ({', '.join(map(str, method.inputs))})"
    inputs = _add_frozen_scalars(inputs, method)
    if len(inputs) != len(method.inputs):
        cause = f"{method.name} takes {len(method.inputs)} inputs, and got {len(inputs)}"
        raise EtprofError("Reading the inputs", cause, advice)
    checked = []
    for number, (given, stated) in enumerate(zip(inputs, method.inputs)):
        if not _fits(given, stated):
            got = repr(given)
            if isinstance(given, np.ndarray):
                got = f"{given.dtype}{list(given.shape)}"
            cause = f"input {number} is {got}, and the program takes {stated}"
            raise EtprofError("Reading the inputs", cause, advice)
        if stated.dtype == "float16":
            given = given.astype("float16")
        checked.append((given, stated.dtype, list(stated.dim_order)))
    return checked


def keeps_state(method: Method) -> bool:
    return any(tensor.role == "state" for tensor in method.tensors)


def _add_frozen_scalars(inputs: Sequence[Any], method: Method) -> Sequence[Any]:
    """Fill in omitted scalar inputs: export fixes their values, but the runtime needs them."""
    tensors = [value for value in method.inputs if value.shape is not None]
    if len(inputs) != len(tensors) or not all(isinstance(each, np.ndarray) for each in inputs):
        return inputs
    given = iter(inputs)
    return [value.frozen if value.shape is None else next(given) for value in method.inputs]


def _fits(given: Any, stated: Value) -> bool:
    if stated.shape is None:
        return isinstance(given, _SCALARS.get(stated.dtype, object)) and given == stated.frozen
    if not isinstance(given, np.ndarray) or given.ndim != len(stated.shape):
        return False
    narrowed = stated.dtype in ("float16", "bfloat16") and given.dtype == np.float32
    if not narrowed and str(given.dtype) != stated.dtype:
        return False
    if stated.dynamic:
        return all(size <= bound for size, bound in zip(given.shape, stated.shape))
    return given.shape == stated.shape
