"""Refuses the models that `profile_generation` would profile wrongly, before any long work."""

import re
from typing import Any

import torch

from etprof.errors import EtprofError

_READING = "Reading the model"
_A_MODEL = (
    "a language model from transformers, such as LlamaForCausalLM, T5ForConditionalGeneration or "
    "WhisperForConditionalGeneration; or the path of a .pte"
)
_WHOLE_MODEL = (
    "the whole model, as AutoModelForSeq2SeqLM or AutoModelForSpeechSeq2Seq of transformers "
    "loads it"
)
# The names that transformers gives to a block's attention over an encoder's output.
_CROSS_ATTENTION = re.compile(r"encoder_attn|cross_?(attn|attention)|EncDecAttention")


def check_model(model: Any) -> None:
    """Refuse anything but a decoder-only language model."""
    name = type(model).__name__
    _check_from_transformers(model)
    if model.config.is_encoder_decoder:
        cause = f"{name} has an encoder, and this call or program is for a decoder-only model"
        raise EtprofError(_READING, cause, "etprof.profile_generation with the model itself")
    if cross_attention := _find_cross_attention(model):
        cause = (
            f"{name} is the decoder of an encoder-decoder model. Without the encoder's output it "
            f"skips {cross_attention}, and its text means nothing"
        )
        raise EtprofError(_READING, cause, _WHOLE_MODEL)
    _check_head_and_weights(model)


def check_encoder_decoder(model: Any) -> None:
    _check_from_transformers(model)
    if not model.config.is_encoder_decoder:
        cause = f"the program has an encoder, and {type(model).__name__} has none"
        raise EtprofError(_READING, cause, _WHOLE_MODEL)
    _check_head_and_weights(model)


def _check_from_transformers(model: Any) -> None:
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "get_output_embeddings"):
        cause = f"it is a {type(model).__name__}, and no transformers model"
        raise EtprofError(_READING, cause, _A_MODEL)


def _check_head_and_weights(model: Any) -> None:
    name = type(model).__name__
    if model.get_output_embeddings() is None:
        cause = f"{name} has no head that gives a token's logits"
        raise EtprofError(_READING, cause, _A_MODEL)
    if any(type(each).__module__.startswith("torchao.") for each in model.parameters()):
        raise EtprofError(_READING, "it is quantized already", "the float model, with recipe=")


def _find_cross_attention(model: torch.nn.Module) -> str:
    """The name of the first cross-attention module, or "".

    The configuration does not tell: classes such as WhisperForCausalLM clear `is_encoder_decoder`.
    """
    for name, _ in model.named_modules():
        if is_cross_attention(name):
            return name
    return ""


def is_cross_attention(module: str) -> bool:
    return bool(_CROSS_ATTENTION.fullmatch(module.rpartition(".")[2]))
