"""Rotary position embeddings (RoPE) whose frequencies change as the text grows.

Long RoPE, as in Phi-3, switches to other frequencies at a stated length, and `generate` then
computes the whole cache again. Dynamic RoPE changes only past `max_position_embeddings`.
"""

from typing import Any

import torch

from etprof.errors import EtprofError

_CHANGING_TYPES = ("longrope", "dynamic")


def find_switch(config: Any) -> int | None:
    """The number of tokens after which long RoPE switches, or None if the model has no switch."""
    parameters = getattr(config, "rope_parameters", None) or {}
    # A model may have one set of parameters for each type of layer.
    by_layer_type = [each for each in parameters.values() if isinstance(each, dict)]
    switches = []
    for each in by_layer_type or [parameters]:
        if each.get("rope_type") == "longrope":
            switches.append(each["original_max_position_embeddings"])
    return min(switches, default=None)


def check_length(config: Any, length: int, what: str) -> None:
    """Refuse a length past the switch. `what` says where the length is from."""
    switch = find_switch(config)
    if switch is not None and length > switch:
        raise EtprofError(
            "Reading the model",
            f"{what} is {length} tokens, and the model's long RoPE switches to other frequencies "
            f"after {switch}. `generate` then computes the whole KV cache again, which a program "
            "that takes one token at a time cannot do",
            f"prompts, new_tokens and a max_length that stay within {switch} tokens",
        )


def freeze(model: torch.nn.Module) -> None:
    """Make the frequencies constant. They never change within the length of a program's cache.

    Otherwise each step checks the length, which for dynamic RoPE is a branch that cannot be
    exported.
    """
    for module in model.modules():
        rope_type = getattr(module, "rope_type", None)
        if isinstance(rope_type, dict):
            vars(module)["rope_type"] = {layer: _frozen(each) for layer, each in rope_type.items()}
        elif isinstance(rope_type, str):
            vars(module)["rope_type"] = _frozen(rope_type)


def _frozen(rope_type: str) -> str:
    return "default" if rope_type in _CHANGING_TYPES else rope_type
