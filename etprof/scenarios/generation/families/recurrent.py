"""The cache of blocks that keep a convolution's last inputs or a recurrent state, as in LFM2.

A KV cache is indexed by position, so an earlier prompt's entries are masked. This state has no
positions. So a step at position 0 reads it as zeros, and a runner needs no call to reset it.
"""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

# A block's buffers, by transformers' name for their kind and their number within that kind.
Buffers = Mapping[tuple[str, int], torch.Tensor]


class StateLayer(LinearAttentionLayer):
    """One block's state during one step. Call `store` after the step."""

    def __init__(self, buffers: Buffers, input_pos: torch.Tensor, start: Any) -> None:
        count = 1 + max((number for _, number in buffers), default=0)
        LinearAttentionLayer.__init__(self, count)
        self._buffers, self._start = buffers, start
        self.has_previous_state = dict.fromkeys(range(count), True)
        for (kind, number), buffer in buffers.items():
            # Multiplying by zero would not clear a NaN that an earlier prompt left.
            getattr(self, kind)[number] = buffer.masked_fill(input_pos == 0, 0)

    def update_conv_state(self, conv_states: Any, state_idx: int = 0, *_: Any, **__: Any) -> Any:
        earlier: Any = self.conv_states[state_idx]
        joined = torch.cat([earlier, conv_states], dim=-1)
        self.conv_states[state_idx] = joined[..., -earlier.shape[-1] :]
        return joined

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **_: Any) -> Any:
        self.recurrent_states[state_idx] = recurrent_states
        return recurrent_states

    def increase_count(self, state_idx: int) -> None:
        """Nothing to do, since the caller passes the position."""

    def get_seq_length(self) -> Any:
        return self._start

    def store(self) -> None:
        for (kind, number), buffer in self._buffers.items():
            buffer.copy_(getattr(self, kind)[number])


class AttentionAndStateLayer(StateLayer, CacheLayerMixin):  # type: ignore[misc, override]
    """For a block that has attention and state side by side, as in Falcon-H1."""

    is_sliding = False

    def __init__(self, attention: CacheLayerMixin, *state: Any) -> None:
        super().__init__(*state)
        self._attention = attention

    def update(self, *args: Any, **kwargs: Any) -> Any:
        return self._attention.update(*args, **kwargs)

    def get_mask_sizes(self, *args: Any) -> tuple[int, int]:
        return self._attention.get_mask_sizes(*args)

    def get_max_length(self) -> int:
        return self._attention.get_max_length()
