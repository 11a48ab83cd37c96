"""Splits a part's arguments or result into its tensors, and the structure that holds them.

A program takes and returns only tensors. `torch.export` can flatten lists and dicts, but a part may
also use dataclasses or other small classes, such as torchvision's `ImageList`.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
import torch

from etprof.upstream import private

_MOST_LEVELS = 12  # of nesting, so that an object that refers to itself cannot recurse forever
_COMPARED_BY_VALUE = (int, float, str, bytes, torch.dtype, torch.device, slice, range, np.generic)


class TooDeepError(ValueError):
    """A value refers to itself, or is nested more than `_MOST_LEVELS` deep."""


class Structure:
    """A nested value with its leaves taken out. Two are equal if they nest in the same way."""

    def fill(self, leaves: Iterator[Any]) -> Any:
        raise NotImplementedError

    def leaves_of(self, value: Any) -> list[Any]:
        """Quicker than `flatten`, which matters because PyTorch is timed with this around it."""
        return list(flatten(value).leaves)


@dataclass(frozen=True)
class _Leaf(Structure):
    def fill(self, leaves: Iterator[Any]) -> Any:
        return next(leaves)

    def leaves_of(self, value: Any) -> list[Any]:
        return [value]


@dataclass(frozen=True)
class _Builtin(Structure):
    """A plain list, tuple or dict."""

    kind: type
    keys: tuple[Any, ...]
    children: tuple[Structure, ...]

    def fill(self, leaves: Iterator[Any]) -> Any:
        items = [child.fill(leaves) for child in self.children]
        return dict(zip(self.keys, items)) if self.kind is dict else self.kind(items)

    def leaves_of(self, value: Any) -> list[Any]:
        pairs = zip(self.keys, self.children)
        return [leaf for key, child in pairs for leaf in child.leaves_of(value[key])]


@dataclass(frozen=True)
class _Container(Structure):
    """Any other type that is registered with torch's pytree, such as a named tuple."""

    spec: Any
    children: tuple[Structure, ...]

    def fill(self, leaves: Iterator[Any]) -> Any:
        return self.spec.unflatten([child.fill(leaves) for child in self.children])


@dataclass(frozen=True)
class _Object(Structure):
    kind: type
    names: tuple[str, ...]
    children: tuple[Structure, ...]

    def fill(self, leaves: Iterator[Any]) -> Any:
        made: Any = object.__new__(self.kind)
        for name, child in zip(self.names, self.children):
            object.__setattr__(made, name, child.fill(leaves))  # works on a frozen dataclass too
        return made


@dataclass(frozen=True)
class Flat:
    """A value's structure, and its leaves with their paths, such as "0.boxes"."""

    structure: Structure
    names: tuple[str, ...]
    leaves: tuple[Any, ...]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if torch.is_tensor(leaf)]

    def rebuild(self, leaves: Iterable[Any]) -> Any:
        """A value with the same structure, and these leaves."""
        return self.structure.fill(iter(leaves))

    def copy(self) -> "Flat":
        """The same, with dense copies of the tensors, which later writes do not change."""
        with torch.inference_mode(False):
            leaves = tuple(map(_copy_leaf, self.leaves))
        return dataclasses.replace(self, leaves=leaves)


def _copy_leaf(leaf: Any) -> Any:
    if torch.is_tensor(leaf) and leaf.layout == torch.strided:
        return leaf.detach().clone(memory_format=torch.contiguous_format)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def flatten(value: Any) -> Flat:
    names: list[str] = []
    leaves: list[Any] = []

    def visit(item: Any, path: tuple[str, ...]) -> Structure:
        if len(path) > _MOST_LEVELS:
            raise TooDeepError(f"a {type(item).__name__} that is nested too deeply")
        if type(item) in (list, tuple, dict):
            places = tuple(item if type(item) is dict else range(len(item)))
            children = [visit(item[place], (*path, str(place))) for place in places]
            return _Builtin(type(item), places, tuple(children))
        pairs, spec = private.pytree.tree_flatten_with_path(item, lambda each: each is not item)
        if not spec.is_leaf():
            keys = [str(key[0]).strip("[].'") for key, _ in pairs]
            children = [visit(child, (*path, key)) for key, (_, child) in zip(keys, pairs)]
            return _Container(spec, tuple(children))
        if attributes := _attributes(item):
            children = [visit(child, (*path, name)) for name, child in attributes.items()]
            return _Object(type(item), tuple(attributes), tuple(children))
        names.append(".".join(path) or "output")
        leaves.append(item)
        return _Leaf()

    return Flat(visit(value, ()), tuple(names), tuple(leaves))


def _attributes(item: Any) -> dict[str, Any]:
    """The fields of an object that only holds data. Anything else has none, and so is a leaf."""
    if isinstance(item, torch.Tensor | torch.nn.Module | Enum | type | ModuleType):
        return {}
    if dataclasses.is_dataclass(item) and not hasattr(item, "__dict__"):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    can_be_rebuilt = type(item).__new__ is object.__new__
    if not can_be_rebuilt or callable(item):
        return {}
    return dict(getattr(item, "__dict__", {}))


def same_constant(one: Any, other: Any) -> bool:
    """Whether a graph that was exported with one of these leaves is right for the other."""
    if type(one) is not type(other):
        return False
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other)
    if isinstance(one, float) and math.isnan(one):
        return math.isnan(other)
    return bool(one == other) if isinstance(one, _COMPARED_BY_VALUE) else one is other
