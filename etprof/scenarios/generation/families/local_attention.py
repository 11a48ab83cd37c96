"""GPT-Neo's causal and local masks, for a cache of fixed size.

GPT-Neo slices a stored mask as if the step's tokens were the last ones in the cache. In a cache of
fixed size they are not, so the window would be in the wrong place.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def find(model: torch.nn.Module) -> list[Any]:
    return [each for each in model.modules() if type(each).__name__ == "GPTNeoSelfAttention"]


def remove_stored_masks(model: torch.nn.Module) -> None:
    """Change the model in place. It must be a copy of the user's."""
    for attention in find(model):
        del attention.bias


class _StepMask:
    """Stands in for the stored mask. Any slice of it gives the mask of the current step."""

    def __init__(self, positions: torch.Tensor, max_length: int, window: int | None) -> None:
        self._positions, self._max_length, self._window = positions, max_length, window

    def __getitem__(self, _: Any) -> torch.Tensor:
        distances = self._positions[:, None] - torch.arange(self._max_length)
        if self._window is None:
            return distances >= 0
        return (distances >= 0) & (distances < self._window)


@contextmanager
def masks_at(model: torch.nn.Module, positions: torch.Tensor, max_length: int) -> Iterator[None]:
    """Inside the block, the model's masks are those of tokens at `positions`."""
    attentions = find(model)
    for attention in attentions:
        window = attention.config.window_size if attention.attention_type == "local" else None
        attention.bias = _StepMask(positions, max_length, window)
    try:
        yield
    finally:
        for attention in attentions:
            del attention.bias
