"""Converts inputs and outputs to and from `executor_runner`'s files: raw bytes in dim order."""

import math
from typing import Any

import numpy as np

from etprof.errors import EtprofError
from etprof.formats.etdump import tensor_from_bytes
from etprof.formats.flatbuffer import ELEMENT_BYTES
from etprof.records.program import Value

_SCALARS = {"Int": "<i8", "Double": "<f8", "Bool": "?"}
_DYNAMIC_ADVICE = "export with static shapes, or use a device with Python"


def write(given: Any, stated: Value) -> bytes:
    if stated.shape is None:
        dtype = _SCALARS.get(stated.dtype)
        return np.array(given, dtype).tobytes() if dtype else b""
    if given.shape != stated.shape:
        cause = f"the runner takes only the largest size of {stated}, and got {list(given.shape)}"
        raise EtprofError("Reading the inputs", cause, _DYNAMIC_ADVICE)
    if stated.dtype == "bfloat16":  # the upper half of a float32, rounded to even
        bits = given.view(np.uint32)
        given = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
    return given.transpose(stated.dim_order).tobytes()


def read(content: bytes | None, stated: Value) -> Any:
    """Decode one output. The runner writes only tensor data, so the rest comes from the .pte."""
    if stated.shape is None:
        return stated.frozen
    expected = math.prod(stated.shape) * ELEMENT_BYTES[stated.dtype]
    if content is None or len(content) != expected:
        cause = f"the runner wrote {len(content or b''):,} bytes for an output of {stated}"
        advice = _DYNAMIC_ADVICE if stated.dynamic else "check the device's free space"
        raise EtprofError("Reading the outputs", cause, advice)
    stored = tuple(stated.shape[axis] for axis in stated.dim_order)
    tensor = tensor_from_bytes(memoryview(content), stated.dtype, stored, [])
    return tensor.transpose(np.argsort(stated.dim_order).tolist())
