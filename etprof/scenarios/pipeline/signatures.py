"""Groups a part's calls by what one program can take.

A program has fixed ranks, dtypes and constants. Its sizes can be dynamic, and a Python number that
changes from call to call, such as a time step, can become a tensor. Calls that differ in any other
way need a program each.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim

from etprof.model.inputs import Batch
from etprof.scenarios.pipeline.recording import Call
from etprof.scenarios.pipeline.structure import Flat, same_constant


@dataclass(frozen=True)
class Freedom:
    """What may differ among the calls of one program."""

    sizes: bool
    numbers: bool


# The first needs the fewest programs, and the last is the most likely to export.
FREEDOMS = (Freedom(True, True), Freedom(True, False), Freedom(False, True), Freedom(False, False))


def _is_number(leaf: Any) -> bool:
    return type(leaf) in (int, float)


def _are_alike(one: Flat, other: Flat, freedom: Freedom) -> bool:
    if one.structure != other.structure:
        return False
    return all(_are_leaves_alike(*pair, freedom) for pair in zip(one.leaves, other.leaves))


def _are_leaves_alike(one: Any, other: Any, freedom: Freedom) -> bool:
    if torch.is_tensor(one) and torch.is_tensor(other):
        is_same_kind = (one.dtype, one.ndim) == (other.dtype, other.ndim)
        return is_same_kind and (freedom.sizes or one.shape == other.shape)
    if freedom.numbers and _is_number(one):
        return type(one) is type(other)
    return same_constant(one, other)


class Signature:
    """The calls that one program takes, and how their arguments become its inputs."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = list(calls)
        self.first = calls[0]
        self.written = sorted({position for call in calls for position in call.written})
        # By the position of each argument leaf that is an input: each axis's least and most size.
        self.bounds: dict[int, list[tuple[int, int]]] = {}
        for position, values in enumerate(zip(*(call.arguments.leaves for call in calls))):
            if torch.is_tensor(values[0]):
                axes = zip(*(value.shape for value in values))
                self.bounds[position] = [(min(sizes), max(sizes)) for sizes in axes]
            elif not all(same_constant(values[0], value) for value in values):
                self.bounds[position] = []
        self._is_widened = any(call.batch is None for call in calls)

    @property
    def is_dynamic(self) -> bool:
        return any(least < most for axes in self.bounds.values() for least, most in axes)

    def _limits(self, least: int, most: int) -> tuple[int, int]:
        """If the runtime's results changed a size once, they may again. So leave room for that."""
        return (1, 2 * most) if self._is_widened and least < most else (least, most)

    def takes(self, arguments: Flat) -> bool:
        known = self.first.arguments
        if arguments.structure != known.structure:
            return False
        for position, (was, now) in enumerate(zip(known.leaves, arguments.leaves)):
            is_input = position in self.bounds
            if not _are_leaves_alike(was, now, Freedom(sizes=True, numbers=is_input)):
                return False
            for size, bounds in zip(getattr(now, "shape", ()), self.bounds.get(position, ())):
                least, most = self._limits(*bounds)
                if not least <= size <= most:
                    return False
        return True

    def batch(self, arguments: Flat, continues: bool = False) -> Batch:
        """The program's inputs for a call.

        A scalar gets the shape [1], because XNNPACK fails to lower a quantized input with no axes.
        """
        values = [torch.as_tensor(arguments.leaves[position]) for position in self.bounds]
        return Batch(tuple(map(torch.atleast_1d, values)), continues=continues)

    def leaves(self, inputs: Sequence[torch.Tensor]) -> list[Any]:
        """The opposite of `batch`: the leaves of the part's arguments, given the program's."""
        leaves = list(self.first.arguments.leaves)
        for (position, axes), tensor in zip(self.bounds.items(), inputs):
            leaf = tensor if axes else tensor.reshape(())
            leaves[position] = leaf.clone() if position in self.written else leaf
        return leaves

    def example(self) -> Call:
        """PyTorch's largest call. Avoid a dynamic axis of size 1, since export would freeze it."""

        def preference(call: Call) -> tuple[bool, bool, int]:
            tensors = self.batch(call.arguments).tensors()
            has_fixed_axis = any(
                size == 1 and least < most
                for tensor, axes in zip(tensors, self.bounds.values())
                for size, (least, most) in zip(tensor.shape, axes)
            )
            values = sum(tensor.numel() for tensor in tensors)
            return not has_fixed_axis, call.batch is not None, values

        return max(self.calls, key=preference)

    def dynamic_shapes(self) -> Any:
        if not self.is_dynamic:
            return None
        shapes = []
        for axes in self.bounds.values():
            limits = [self._limits(*bounds) for bounds in axes]
            dims = {
                axis: Dim.DYNAMIC(min=least, max=most)
                for axis, (least, most) in enumerate(limits)
                if least < most
            }
            shapes.append(dims or None)
        return (tuple(shapes),)  # the exported `forward` takes `*inputs`


def group(calls: Sequence[Call], freedom: Freedom) -> list[list[Call]]:
    groups: list[list[Call]] = []
    for call in calls:
        for members in groups:
            if _are_alike(members[0].arguments, call.arguments, freedom):
                members.append(call)
                break
        else:
            groups.append([call])
    return groups
