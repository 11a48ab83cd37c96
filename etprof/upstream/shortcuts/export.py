"""Shortcuts in `torch.export`, which are safe for every backend."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest import mock

from torch.export.graph_signature import ExportGraphSignature, InputSpec, TensorArgument

# Properties that a signature computes from all of its `input_specs`. Their values are read-only.
_LOOKUPS = (
    "inputs_to_parameters",
    "inputs_to_buffers",
    "inputs_to_lifted_tensor_constants",
)


def list_operators_once() -> AbstractContextManager[Any]:
    """List the dispatcher's operators once. torch lists them many times in each decomposition."""
    from torch._export import utils

    once = cache(utils._materialize_cpp_cia_ops)
    return mock.patch.object(utils, "_materialize_cpp_cia_ops", once)


@contextmanager
def remember_lookups() -> Iterator[None]:
    """Cache a signature's lists of weights, which torch rebuilds to look up each node.

    Passes change a signature in place, so a cached list is dropped as soon as the signature's
    inputs differ, or any input is modified.
    """
    answers: dict[tuple[int, str], tuple[list[InputSpec], Any]] = {}

    def write_and_forget(owner: Any, name: str, value: Any) -> None:
        answers.clear()
        object.__setattr__(owner, name, value)

    def remembering(name: str) -> property:
        compute = getattr(ExportGraphSignature, name).fget

        def look_up(signature: ExportGraphSignature) -> Any:
            key = id(signature), name
            inputs, answer = answers.get(key, (None, None))
            if inputs != signature.input_specs:
                answer = compute(signature)
                answers[key] = list(signature.input_specs), answer
            return answer

        return property(look_up)

    with ExitStack() as stack:
        for kind in (InputSpec, TensorArgument):
            stack.enter_context(mock.patch.object(kind, "__setattr__", write_and_forget))
        for name in _LOOKUPS:
            stack.enter_context(mock.patch.object(ExportGraphSignature, name, remembering(name)))
        yield
