"""Reads from a language model's .pte how it was built, whether by etprof or not."""

import math
from dataclasses import dataclass

from etprof.formats.flatbuffer import ELEMENT_BYTES
from etprof.records.program import Method, Value

_FAST_ATTENTION = ("llama::custom_sdpa", "llama::custom_quantized_sdpa", "llama::sdpa_with_kv")
_QUANTIZED_EMBEDDINGS = {
    "quantized_decomposed::embedding_byte": 8,
    "quantized_decomposed::embedding_4bit": 4,
    "quantized_decomposed::embedding_2bit": 2,
}


@dataclass(frozen=True)
class Traits:
    fast_attention: bool
    last_logits: bool  # whether it returns only the last position's logits
    embedding_bits: float  # of the token embedding; NaN if the lookup is inside a delegate
    embedding_bytes: float  # NaN unless the table is in float
    logits_bytes: int  # the planned size, which is for the longest step
    kv_cache_bytes: int  # including any convolution or recurrent state


def read(method: Method) -> Traits:
    logits = next(each for each in method.outputs if "float" in each.dtype)
    caches = [each.value for each in method.tensors if each.role == "state"]
    bits, size = _embedding(method, vocabulary=_shape(logits)[-1])
    return Traits(
        fast_attention=any(each.name.startswith(_FAST_ATTENTION) for each in method.instructions),
        last_logits=math.prod(_shape(logits)[:-1]) == 1,
        embedding_bits=bits,
        embedding_bytes=size,
        logits_bytes=_bytes(logits),
        kv_cache_bytes=sum(_bytes(each) for each in caches if len(_shape(each)) >= 3),
    )


def _embedding(method: Method, vocabulary: int) -> tuple[float, float]:
    """Return the token embedding's bits and bytes, from the result of the first lookup."""
    for index, instruction in enumerate(method.instructions):
        name = instruction.name.partition(".")[0]
        if name in _QUANTIZED_EMBEDDINGS:
            return _QUANTIZED_EMBEDDINGS[name], math.nan
        if name == "aten::embedding":
            written = (each for each in method.tensors if each.argument is not None)
            if rows := next((each.value for each in written if each.first == index), None):
                element = ELEMENT_BYTES[rows.dtype]
                return 8 * element, vocabulary * _shape(rows)[-1] * element
    return math.nan, math.nan


def _shape(value: Value) -> tuple[int, ...]:
    return value.shape or ()


def _bytes(value: Value) -> int:
    return math.prod(_shape(value)) * ELEMENT_BYTES[value.dtype]
