"""The attention of an exported encoder-decoder, and its cache of the source's keys and values.

transformers builds no mask for an attention function that it does not know. So the masks are made
here, in the same way for every model.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from etprof.scenarios.generation import attention

NAME = "etprof_encoder_decoder"
# Arguments of transformers' attention functions that neither kind of attention here applies.
_UNSUPPORTED = ("softcap", "s_aux", "sliding_window", "head_mask")


def registered(attend: attention.Attend) -> AbstractContextManager[None]:
    """Inside the block, a model whose attention is `NAME` calls `attend`."""
    return attention.registered(NAME, attend, _UNSUPPORTED)


def plain(
    module: Any, query: Any, keys: Any, values: Any, visible: Any, **more: Any
) -> tuple[torch.Tensor, None]:
    """PyTorch's attention. `visible` is true for the keys that each query attends to, or None."""
    mask = None if visible is None else visible[None, None]
    return sdpa_attention_forward(module, query, keys, values, mask, **more | {"is_causal": False})


def fast(
    query: Any, keys: Any, values: Any, start: Any = None, mask: Any = None, **more: Any
) -> tuple[torch.Tensor, None]:
    """ExecuTorch's attention, for keys and values as (batch, positions, heads, size).

    With `start`, the position of the first query, it is causal. `mask` is added to the scores.
    """
    if more.get("position_bias") is not None:
        raise NotImplementedError("its attention takes a position_bias")
    is_causal, no_dropout = start is not None, 0.0
    attended = torch.ops.llama.custom_sdpa(
        by_position(query),
        keys,
        values,
        start if is_causal else 0,
        mask,
        no_dropout,
        is_causal,
        more.get("scaling"),
    )
    return attended, None


def by_position(states: torch.Tensor) -> torch.Tensor:
    """From transformers' (batch, heads, positions, size) to the order of ExecuTorch's operators."""
    return states.transpose(1, 2).contiguous()
