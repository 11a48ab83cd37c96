"""Refuses the models that `profile_generation` would profile wrongly, before any long work."""

import re
from typing import Any

import torch

from etprof.errors import EtprofError

_READING = "Reading the model"
_DECODER_ONLY = (
    "a decoder-only language model from transformers, such as LlamaForCausalLM or "
    "GPT2LMHeadModel; or the path of a .pte"
)
_EACH_HALF = (
    "etprof.profile on each half: the encoder with its input, and the decoder with token ids and "
    "the encoder's output"
)
# The names that transformers gives to a block's attention over an encoder's output.
_CROSS_ATTENTION = re.compile(r"encoder_attn|cross_?(attn|attention)")


def check_model(model: Any) -> None:
    name = type(model).__name__
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "get_output_embeddings"):
        raise EtprofError(_READING, f"it is a {name}, and no transformers model", _DECODER_ONLY)
    if model.config.is_encoder_decoder:
        raise EtprofError(_READING, f"{name} has an encoder, and is no causal model", _EACH_HALF)
    if cross_attention := _find_cross_attention(model):
        cause = (
            f"{name} is the decoder of an encoder-decoder model. Without the encoder's output it "
            f"skips {cross_attention}, and its text means nothing"
        )
        raise EtprofError(_READING, cause, _EACH_HALF)
    if model.get_output_embeddings() is None:
        cause = f"{name} has no head that gives a token's logits"
        raise EtprofError(_READING, cause, _DECODER_ONLY)
    if any(type(each).__module__.startswith("torchao.") for each in model.parameters()):
        raise EtprofError(_READING, "it is quantized already", "the float model, with recipe=")


def _find_cross_attention(model: torch.nn.Module) -> str:
    """The name of the first cross-attention module, or "".

    The configuration does not tell: classes such as WhisperForCausalLM clear `is_encoder_decoder`.
    """
    for name, _ in model.named_modules():
        if _CROSS_ATTENTION.fullmatch(name.rpartition(".")[2]):
            return name
    return ""
