"""The two ways in which an exported model keeps its cache and attends to it.

Both write at the position that the caller passes, so position 0 starts a new prompt.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

FAST = "etprof_custom_sdpa"  # for an unknown attention name, transformers builds no mask
# Arguments of transformers' attention functions that ExecuTorch's operator does not support.
_UNSUPPORTED = ("softcap", "s_aux", "position_bias", "head_mask")

Attend = Callable[..., tuple[torch.Tensor, None]]


class PlainLayer(CacheLayerMixin):
    """One block's cache, as (batch, heads, positions, size), for the model's own attention."""

    is_compileable = True  # otherwise transformers may skip the mask that hides the empty positions
    is_sliding = False

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, positions: Any) -> None:
        super().__init__()
        self.keys: torch.Tensor = keys
        self.values: torch.Tensor = values
        self.positions = positions
        self.is_initialized = True

    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> Any:
        return (
            self.keys.index_copy_(2, self.positions, key_states),
            self.values.index_copy_(2, self.positions, value_states),
        )

    def get_seq_length(self) -> Any:
        return self.positions[0]

    def get_max_length(self) -> int:
        return int(self.keys.shape[2])

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self.get_max_length(), 0

    def lazy_initialization(self, *_: Any) -> None:
        """Nothing to do, since the buffers are allocated in advance."""


class FastLayer(PlainLayer):
    """One block's cache, as (batch, positions, heads, size), for ExecuTorch's own operators.

    Here `positions` is a single number: the position of the step's first token.
    """

    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> Any:
        for states, cache in ((key_states, self.keys), (value_states, self.values)):
            torch.ops.llama.update_cache(states.transpose(1, 2).contiguous(), cache, self.positions)
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self.positions

    def get_max_length(self) -> int:
        return int(self.keys.shape[1])


@contextmanager
def registered(name: str, attend: Attend, unsupported: Collection[str]) -> Iterator[None]:
    """Inside the block, a model whose attention is `name` calls `attend`.

    A call that passes a mask, or one of the `unsupported` arguments, raises `NotImplementedError`.
    """

    def checked(
        module: Any, query: Any, keys: Any, values: Any, attention_mask: Any = None, **more: Any
    ) -> tuple[torch.Tensor, None]:
        for argument, value in (more | {"attention_mask": attention_mask}).items():
            if argument in (*unsupported, "attention_mask") and value is not None:
                raise NotImplementedError(f"its attention takes a {argument}")
        return attend(module, query, keys, values, **more)

    ALL_ATTENTION_FUNCTIONS[name] = checked
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS[name]


def fast_attention(start: int) -> AbstractContextManager[None]:
    """Register the attention `FAST` with transformers, for a step that begins at `start`."""

    def attend(
        module: Any, query: Any, keys: Any, values: Any, scaling: float | None = None, **_: Any
    ) -> tuple[torch.Tensor, None]:
        query = query.transpose(1, 2).contiguous()
        no_mask, no_dropout, is_causal = None, 0.0, True
        attended = torch.ops.llama.custom_sdpa(
            query, keys, values, start, no_mask, no_dropout, is_causal, scaling
        )
        return attended, None

    return registered(FAST, attend, _UNSUPPORTED)
