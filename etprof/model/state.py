"""Snapshots and restores a model, so that etprof leaves it exactly as it was.

Running a model, or even calling `eval()`, can change anything in it: LoRA folds an adapter into a
weight through `.data`, an `Embedding(max_norm=)` rescales the rows that it reads, and a lazy module
changes its class. Version counters miss some of that, so the bytes themselves are saved.
"""

import tempfile
import weakref
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from etprof.errors import stage
from etprof.upstream import private

_CHUNK_BYTES = 1 << 20  # a snapshot larger than this goes to disk


class _Values:
    """A saved copy of some chunks of tensor memory."""

    def __init__(self, chunks: list[torch.Tensor]) -> None:
        self._chunks = chunks
        self._file = tempfile.SpooledTemporaryFile(_CHUNK_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        advice = "free some space in the temporary folder, or name another in TMPDIR"
        with stage("Keeping a copy of the weights", advice):
            for chunk in chunks:
                self._file.write(_bytes_of(chunk))
            self._file.flush()

    def changes(self) -> Iterator[tuple[torch.Tensor, bytearray]]:
        """Yield each chunk that has changed, with its saved bytes."""
        self._file.seek(0)
        for chunk in self._chunks:
            saved = bytearray(len(chunk))
            self._file.readinto(saved)
            if saved != _bytes_of(chunk):
                yield chunk, saved

    def matches(self, chunks: list[torch.Tensor]) -> bool:
        """Return whether this is a copy of the same memory, and that memory has not changed."""
        ours, theirs = (
            {(chunk.data_ptr(), len(chunk)) for chunk in each} for each in (self._chunks, chunks)
        )
        return ours == theirs and not any(self.changes())


class Snapshot:
    """A record of a model's attributes, hooks and tensors. Tensor data goes to a temporary file.

    The contents of its dicts and lists are recorded too. A transformers model adds hooks on its
    first call and sets a flag; if only the flag were restored, each call would add the hooks again.

    `constant` has the addresses of tensors that nothing will write to, whose data is not saved.
    Data that an `earlier` snapshot already holds is reused.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        constant: Collection[int] = (),
        earlier: "Snapshot | None" = None,
    ) -> None:
        parts = _parts(model)
        self._classes = [(part, type(part)) for part in parts if isinstance(part, torch.nn.Module)]
        self._dicts = [(part, dict(part)) for part in parts if _is_plain_dict(part)]
        self._lists = [(part, list(part)) for part in parts if type(part) in (list, set, deque)]
        self._tensors = [_TensorState(part) for part in parts if torch.is_tensor(part)]

        self.written: set[int] = set()  # the addresses of the tensors whose data had to be restored
        chunks: list[torch.Tensor] = []
        for place, tensor in {address(each.data): each.data for each in self._tensors}.items():
            if place and place not in constant:
                raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
                chunks += raw.set_(tensor.untyped_storage()).split(_CHUNK_BYTES)
        if earlier and earlier._values.matches(chunks):
            self._values: _Values = earlier._values
        else:
            self._values = _Values(chunks)

    def restore(self) -> bool:
        """Restore everything. Return True if a tensor had changed, so the model is stateful."""
        changes = [self.restore_values()]
        changes += [tensor.restore() for tensor in self._tensors]
        changes += [_restore_dict(table, saved) for table, saved in self._dicts]
        for items, saved_items in self._lists:
            _restore_items(items, saved_items)
        for module, kind in self._classes:
            if type(module) is not kind:
                module.__class__ = kind
        return any(changes)

    def restore_values(self) -> bool:
        """Restore only the tensors' data. Return True if any had changed.

        This bypasses autograd's version counters, so the user's pending backward pass still works.
        """
        changed = False
        for chunk, saved in self._values.changes():
            chunk.copy_(torch.frombuffer(saved, dtype=torch.uint8))
            self.written.add(address(chunk))
            changed = True
        return changed


class _TensorState:
    """Everything about a tensor except its data."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._kind = type(tensor)  # a lazy module's parameters change their class too
        self._requires_grad = tensor.requires_grad
        self._grad = _grad_of(tensor)
        self.data = _data_of(tensor)

    def restore(self) -> bool:
        """Restore the tensor. Return True if its storage, shape or dtype had been replaced."""
        tensor = self._tensor
        moved = _layout(_data_of(tensor)) != _layout(self.data)
        if moved:
            tensor.data = self.data
        if type(tensor) is not self._kind:
            tensor.__class__ = self._kind
        if tensor.requires_grad != self._requires_grad:
            tensor.requires_grad = self._requires_grad
        if _grad_of(tensor) is not self._grad:
            tensor.grad = self._grad
        return moved


def _parts(model: torch.nn.Module) -> list[Any]:
    """The model's modules, containers and tensors, each once."""
    parts: dict[int, Any] = {}
    pending: list[Any] = [model]
    while pending:
        part = pending.pop()
        if id(part) not in parts and (inside := _children(part)) is not None:
            parts[id(part)] = part
            pending += inside
    return list(parts.values())


def _children(part: Any) -> list[Any] | None:
    """Return the children of a part of a model, or None if the object should not be tracked.

    An arbitrary object, such as a cache, is tracked only if it holds tensors. Following a logger or
    a trainer would reach the whole process, which etprof must not restore.
    """
    if torch.is_tensor(part):
        return [vars(part), _grad_of(part)]
    if isinstance(part, dict):
        return list(part.values())
    if isinstance(part, list | tuple | set | deque):
        return list(part)
    if isinstance(part, type | ModuleType) or not hasattr(part, "__dict__"):
        return None
    if isinstance(part, torch.nn.Module) or any(map(torch.is_tensor, vars(part).values())):
        return [vars(part)]
    return None


def _is_plain_dict(part: Any) -> bool:
    """Accept only standard dicts, because other subclasses may be read-only."""
    return isinstance(part, dict) and type(part).__module__ in ("builtins", "collections")


def _restore_dict(table: dict[Any, Any], saved: dict[Any, Any]) -> bool:
    """Restore a dict. Return True if a tensor in it had been replaced by a different one."""
    replaced = [name for name, value in saved.items() if table.get(name, table) is not value]
    changed = any(
        torch.is_tensor(saved[name]) and not equal(saved[name], table.get(name))
        for name in replaced
    )
    if replaced or list(table) != list(saved):
        table.clear()
        for name, value in saved.items():
            table[name] = value
    return changed


def _restore_items(items: Any, saved: list[Any]) -> None:
    if list(map(id, items)) != list(map(id, saved)):
        items.clear()
        add = items.update if isinstance(items, set) else items.extend
        add(saved)


def _data_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a plain tensor on the same memory, since a lazy parameter hides its storage."""
    with private.ignore_subclasses():
        return tensor.data


def _grad_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if tensor.is_leaf else None


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return address(tensor), tensor.shape, tensor.dtype


def _bytes_of(chunk: torch.Tensor) -> memoryview:
    """Copy the bytes, because `numpy()` would make the user's tensor unresizable forever."""
    return chunk.to("cpu", copy=True).numpy().data


def address(tensor: torch.Tensor) -> int:
    """Return the address of the tensor's storage, or 0 if it has none of its own."""
    if tensor.layout != torch.strided or private.is_wrapper_subclass(tensor):
        return 0
    storage = tensor.untyped_storage()
    return 0 if storage.device.type == "meta" else storage.data_ptr()


def named_tensors(model: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """List the model's parameters and buffers. A tied tensor appears under each of its names."""
    parameters = model.named_parameters(remove_duplicate=False)
    return [*parameters, *model.named_buffers(remove_duplicate=False)]


def versions(model: torch.nn.Module) -> dict[str, tuple[int, int]]:
    """Map each parameter and buffer to a value that changes when it is replaced or written to."""
    return {
        name: (id(tensor), 0 if tensor.is_inference() else private.write_count(tensor))
        for name, tensor in named_tensors(model)
    }


def equal(tensor: torch.Tensor, other: Any) -> bool:
    """Whether they hold the same values. A NaN equals a NaN."""
    if not torch.is_tensor(other) or not (address(tensor) and address(other)):
        return False
    same_form = (tensor.shape, tensor.dtype) == (other.shape, other.dtype)
    return same_form and bool((tensor.isnan() & other.isnan() | (tensor == other)).all())


@contextmanager
def preserved(model: torch.nn.Module, constant: Collection[int] = ()) -> Iterator[Snapshot]:
    snapshot = Snapshot(model, constant)
    try:
        yield snapshot
    finally:
        snapshot.restore()
