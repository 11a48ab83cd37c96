"""The inputs of one call of a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from etprof.errors import EtprofError, stage
from etprof.records.program import Method
from etprof.upstream import private

_STAGE = "Reading the inputs"

leaves = private.pytree.tree_leaves


def named_leaves(tree: Any) -> list[tuple[str, Any]]:
    """Name each leaf by its path, such as "logits", "0" or "boxes.1". A single leaf is "output"."""
    named = []
    for path, leaf in private.pytree.tree_leaves_with_path(tree):
        name = ".".join(str(key).strip("[].'") for key in path)
        named.append((name or "output", leaf))
    return named


def to_numpy(value: Any) -> Any:
    """Convert a tensor to numpy (bfloat16 to float32), and return other values unchanged."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.bfloat16:
        value = value.float()
    return value.detach().numpy()


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """Copy an array to a tensor. torch cannot share negative strides or a foreign byte order."""
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


@dataclass(frozen=True)
class Batch:
    """The arguments of one call, and its label if the user's data has one."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    label: Any = None
    # Whether a stateful model keeps its state from the previous batch, instead of being reset.
    continues: bool = False

    def flat(self) -> list[Any]:
        """Flatten the inputs in export's order, which can differ from `forward`'s signature."""
        return leaves((self.args, self.kwargs))

    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.flat() if isinstance(leaf, torch.Tensor)]

    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(tensor.shape) for tensor in self.tensors()]

    def map(self, change: Callable[[Any], torch.Tensor], kind: type = torch.Tensor) -> "Batch":
        """This batch with `change` applied to each input of type `kind`."""
        args, kwargs = private.pytree.tree_map_only(kind, change, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def copy(self, layout: torch.memory_format = torch.preserve_format) -> "Batch":
        """A copy, for a model that may write to its inputs."""
        return self.map(lambda tensor: tensor.detach().clone(memory_format=layout))


def example(args: Any, kwargs: Mapping[str, Any] | None) -> Batch | None:
    """A private copy of the user's example, or None if there is none."""
    if args is None and not kwargs:
        return None
    from_tokenizer = isinstance(args, Mapping) and not isinstance(args, dict)
    if from_tokenizer and not kwargs:
        args, kwargs = (), args
    if not isinstance(kwargs or {}, Mapping):
        cause = f"kwargs is a {type(kwargs).__name__}"
        raise EtprofError(_STAGE, cause, "pass a dict of keyword inputs")
    if args is None:
        args = ()
    with stage(_STAGE, "pass tensors, or numpy arrays of numbers"):
        batch = Batch(as_tuple(args), dict(kwargs or {})).map(to_tensor, np.ndarray)
    for tensor in batch.tensors():
        if not tensor.is_cpu:
            cause = f"an input is on {tensor.device}"
            raise EtprofError(_STAGE, cause, "move the model and inputs to the CPU")
    return batch.copy()


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Convert a tuple or list to a tuple, and wrap any other value in one."""
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def made_up(method: Method) -> Batch:
    """Make seeded random inputs for a method. Integers are zeros, which are valid as indices."""
    generator = torch.Generator().manual_seed(0)

    def make(stated: Any) -> Any:
        if stated.shape is None:
            return stated.frozen
        dtype = getattr(torch, stated.dtype)
        if dtype.is_floating_point:
            return torch.randn(stated.shape, generator=generator).to(dtype)
        return torch.zeros(stated.shape, dtype=dtype)

    with stage("Making up inputs", "pass args="):
        return Batch(tuple(map(make, method.inputs)))


def ordered(batch: Batch, method: Method) -> Batch:
    """Reorder the batch's keyword arguments to the order that they had at export."""
    if len(batch.kwargs) < 2:
        return batch
    if batch.kwargs.keys() != set(method.keywords):
        cause = (
            f"the program was exported with the keywords {list(method.keywords)}, "
            f"and got {list(batch.kwargs)}"
        )
        raise EtprofError(_STAGE, cause, "pass the inputs as they were passed to export")
    return replace(batch, kwargs={name: batch.kwargs[name] for name in method.keywords})
