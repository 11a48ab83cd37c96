"""Leaves a model as it was found."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Snapshot:
    """A model's mode, attributes and buffers. Parameters are kept by identity: inference does not write to them.

    The contents of its dicts and lists count too, hooks among them. A transformers model adds hooks on its first call
    and sets a flag; were only the flag undone, each call would add them again and change the outputs.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        members = [
            each for module in model.modules() for each in (vars(module), *vars(module).values())
        ]
        self._tables = [(each, dict(each)) for each in members if type(each) in (dict, OrderedDict)]
        self._lists = [(each, list(each)) for each in members if type(each) is list]
        held = {
            id(v): v
            for _, saved in self._tables
            for v in saved.values()
            if isinstance(v, torch.Tensor)
        }
        state = (tensor for tensor in held.values() if not isinstance(tensor, torch.nn.Parameter))
        self._values = [
            (t, t.clone()) for t in state if not t.is_meta and not torch.nn.parameter.is_lazy(t)
        ]

    def restore(self) -> bool:
        """Put everything back. True if a tensor had changed, which means that the model keeps state."""
        changed = False
        for table, saved in self._tables:
            changed |= any(
                isinstance(v, torch.Tensor) and table.get(name) is not v
                for name, v in saved.items()
            )
            table.update(saved)
            for name in table.keys() - saved.keys():
                del table[name]
        for items, kept in self._lists:
            items[:] = kept
        return self.restore_values() or changed

    def restore_values(self) -> bool:
        changed = False
        for tensor, value in self._values:
            if (
                not torch.equal(tensor, value)
                and not (tensor.isnan() & value.isnan() | (tensor == value)).all()
            ):
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(value)
                changed = True
        return changed


@contextmanager
def preserved(model: torch.nn.Module) -> Iterator[Snapshot]:
    snapshot = Snapshot(model)
    try:
        yield snapshot
    finally:
        snapshot.restore()
