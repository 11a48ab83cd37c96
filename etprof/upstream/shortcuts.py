"""Skips work of torch's that cannot change any backend's program.

These patch private names, so each must save 5% of a profile: see benchmarks/shortcuts.py.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from importlib import import_module
from typing import Any
from unittest import mock

from torch.export.graph_signature import ExportGraphSignature, InputSpec, TensorArgument

# Each is computed from all of a signature's `input_specs`, and cannot be changed by its reader.
_LOOKUPS = (
    "inputs_to_parameters",
    "inputs_to_buffers",
    "inputs_to_lifted_tensor_constants",
)


@contextmanager
def take() -> Iterator[None]:
    with list_operators_once(), remember_lookups(), compare_names_quickly():
        yield


def list_operators_once() -> AbstractContextManager[Any]:
    """Each decomposition walks all of the dispatcher's operators, again for every namespace."""
    from torch._export import utils

    once = cache(utils._materialize_cpp_cia_ops)
    return mock.patch.object(utils, "_materialize_cpp_cia_ops", once)


@contextmanager
def remember_lookups() -> Iterator[None]:
    """To tell whether one node is a weight, a signature lists all of its weights anew.

    Passes change a signature in place. So an answer lasts only until its list of inputs differs,
    or until anything is written to any input.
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


def compare_names_quickly() -> AbstractContextManager[Any]:
    """To place one weight in a module, torch runs a regular expression on every sibling's name."""
    unflatten: Any = import_module("torch.export.unflatten")  # `torch.export` has such a function
    is_call_name = unflatten._is_call_name

    def check_start_first(name: str, base: str) -> bool:
        return name.startswith(base) and is_call_name(name, base)

    return mock.patch.object(unflatten, "_is_call_name", check_start_first)
