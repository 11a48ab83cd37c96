"""Leaves a model as it was found."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Snapshot:
    """A model's mode, attributes and buffers. Parameters are kept by identity alone.

    The contents of its dicts and lists count too, hooks among them. A transformers model adds hooks
    on its first call and sets a flag; were only the flag undone, each call would add them again and
    change the outputs.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        members = []
        for module in model.modules():
            members += [vars(module), *vars(module).values()]
        self._tables = [(each, dict(each)) for each in members if type(each) in (dict, OrderedDict)]
        self._lists = [(each, list(each)) for each in members if type(each) is list]
        buffers: set[torch.Tensor] = set()
        for table, _ in self._tables:
            buffers.update(filter(_is_buffer, table.values()))
        self._values = [(buffer, buffer.clone()) for buffer in buffers]

    def restore(self) -> bool:
        """Put everything back. True if a tensor had changed: the model keeps state."""
        replaced = False
        for table, saved in self._tables:
            for name, value in saved.items():
                if torch.is_tensor(value) and table.get(name) is not value:
                    replaced = True
            table.update(saved)
            for name in table.keys() - saved.keys():
                del table[name]
        for items, kept in self._lists:
            items[:] = kept
        return self.restore_values() or replaced

    def restore_values(self) -> bool:
        """Put back only what the tensors held. True if one had changed."""
        changed = False
        for tensor, value in self._values:
            if not equal(tensor, value):
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(value)
                changed = True
        return changed


def _is_buffer(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or isinstance(value, torch.nn.Parameter):
        return False
    return not value.is_meta and not torch.nn.parameter.is_lazy(value)


def equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether they hold the same values. A NaN equals a NaN."""
    return torch.equal(a, b) or bool((a.isnan() & b.isnan() | (a == b)).all())


@contextmanager
def preserved(model: torch.nn.Module) -> Iterator[None]:
    snapshot = Snapshot(model)
    try:
        yield
    finally:
        snapshot.restore()
