"""The user's prompts as the encoder's inputs, which are called sources: text, or audio features."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from etprof.errors import EtprofError, stage
from etprof.scenarios.generation import prompts
from etprof.scenarios.generation.encoder_decoder import audio

_READING = "Reading the prompts"
_FEATURES_ADVICE = (
    "what the model's processor returns for a clip, the path of a WAV file, or a list of either"
)
# The names under which tokenizers and processors return the encoder's input.
_INPUT_NAMES = ("input_features", "input_values", "pixel_values", "input_ids")
_MASK = "attention_mask"
_UNUSED_NAMES = ("token_type_ids", "num_frames")


@dataclass(frozen=True)
class Source:
    values: torch.Tensor  # a batch of one, in int64 or float32
    label: str  # what the views show as the prompt

    @property
    def is_text(self) -> bool:
        return not self.values.is_floating_point()

    @property
    def fingerprint(self) -> str:
        """Saved results keep this in place of the audio, to tell if two had the same input.

        It is not a checksum, since the last bits of audio features differ between machines.
        """
        if self.is_text:
            return " ".join(map(str, self.values[0].tolist()))
        return (
            f"{_form(self.values)} with a mean magnitude of {self.values.double().abs().mean():.4g}"
        )


@dataclass(frozen=True)
class Task:
    """The sources, and how many tokens to generate for each."""

    sources: Sequence[Source]
    tokenizer: Any
    new_tokens: int

    @property
    def largest(self) -> Source:
        return max(self.sources, key=lambda source: source.values.numel())


def read_task(given: Any, tokenizer: Any, model: Any, takes_text: bool, new_tokens: int) -> Task:
    """`tokenizer` may be a processor too, which has a tokenizer and a feature extractor."""
    listed = prompts.list_prompts(given)
    processor = tokenizer
    tokenizer = getattr(processor, "tokenizer", processor)
    if takes_text:
        tokenizer = prompts.find_tokenizer(tokenizer, model, given)
    else:
        tokenizer = _find_speech_tokenizer(tokenizer, model)

    extractor = None
    sources: list[Source] = []
    for number, prompt in enumerate(listed):
        name = ""
        if isinstance(prompt, str) and takes_text:
            prompt = tokenizer.encode(prompt)
        elif isinstance(prompt, str | os.PathLike) and not takes_text:
            name = Path(prompt).name
            _check_is_wav(prompt, number)
            extractor = extractor or _find_extractor(processor, model)
            prompt = audio.read_features(prompt, extractor)
        for values in _rows(prompt, number, takes_text):
            label = name or _describe(values, len(sources), tokenizer)
            sources.append(Source(values, label))
    if not sources:
        raise EtprofError(_READING, "there is no prompt", _advice(takes_text))
    return Task(sources, tokenizer, new_tokens)


def _advice(takes_text: bool) -> str:
    return prompts.TEXT_ADVICE if takes_text else _FEATURES_ADVICE


def _find_speech_tokenizer(given: Any, model: Any) -> Any:
    """The default is the model's own. Without one, the answers are shown as token ids."""
    name: str = getattr(model, "name_or_path", "")
    if given is None and name:
        with suppress(EtprofError):
            found = prompts.find_tokenizer(name, None, [])
            # For a folder with no tokenizer files, transformers makes an empty tokenizer.
            return found if found.vocab_size > len(found.all_special_ids) else None
    return prompts.find_tokenizer(given, None, [])


def _check_is_wav(path: Any, number: int) -> None:
    if not str(path).lower().endswith(".wav"):
        cause = f"prompt {number} is {str(path)!r}, and the model's encoder does not read text"
        raise EtprofError(_READING, cause, _FEATURES_ADVICE)


def _find_extractor(processor: Any, model: Any) -> Any:
    extractor = getattr(processor, "feature_extractor", None)
    if extractor is None:
        is_name = isinstance(processor, str | os.PathLike)
        name = processor if is_name else getattr(model, "name_or_path", "")
        with stage("Loading the feature extractor", "pass the model's processor as tokenizer="):
            from transformers import AutoFeatureExtractor

            if not name:
                raise ValueError("a prompt is a WAV file, and there is no processor to read it")
            extractor = AutoFeatureExtractor.from_pretrained(name)
    return extractor


def _rows(prompt: Any, number: int, takes_text: bool) -> list[torch.Tensor]:
    """Split a prompt that holds a batch into batches of one, without their padding."""
    advice, mask = _advice(takes_text), None
    with stage(_READING, advice):
        if isinstance(prompt, Mapping):
            prompt, mask = _input_of(prompt, number), prompt.get(_MASK)
        values = _as_batch(prompt)
        mask = None if mask is None else _as_batch(mask).bool()
    if not values.numel():
        raise EtprofError(_READING, f"prompt {number} is empty", advice)
    if values.is_floating_point() == takes_text or (takes_text and values.ndim != 2):
        wanted = "token ids" if takes_text else "audio or its features"
        cause = f"prompt {number} is {_form(values)}, and the model's encoder reads {wanted}"
        raise EtprofError(_READING, cause, advice)
    if not values.isfinite().all():
        raise EtprofError(_READING, f"prompt {number} has values that are not finite", advice)

    rows = list(values.to("cpu", torch.int64 if takes_text else torch.float32))
    # Whisper's mask is along another axis. Its encoder ignores the mask, and needs the padding.
    if mask is not None and mask.shape == values.shape[:2]:
        rows = [row[is_real] for row, is_real in zip(rows, mask.cpu())]
    return [row[None].clone(memory_format=torch.contiguous_format) for row in rows]


def _input_of(encoded: Mapping[str, Any], number: int) -> Any:
    names = [name for name in encoded if name not in (_MASK, *_UNUSED_NAMES)]
    if len(names) != 1 or names[0] not in _INPUT_NAMES:
        raise EtprofError(
            _READING,
            f"prompt {number} has {names}, and only the encoder's input can be passed",
            f"exactly one of {', '.join(_INPUT_NAMES)}. Whisper's language and task are set in "
            "model.generation_config",
        )
    return encoded[names[0]]


def _as_batch(values: Any) -> torch.Tensor:
    return torch.atleast_2d(torch.as_tensor(values).detach())


def _form(values: torch.Tensor) -> str:
    return f"{str(values.dtype).removeprefix('torch.')}{list(values.shape)}"


def _describe(values: torch.Tensor, number: int, tokenizer: Any) -> str:
    if values.is_floating_point():
        return f"Input {number}: {_form(values)}"
    return prompts.text_of(values[0].tolist(), PlainText.of(tokenizer))


@dataclass(frozen=True)
class PlainText:
    """Decodes tokens without the special ones, which are no words of a transcript."""

    tokenizer: Any

    @classmethod
    def of(cls, tokenizer: Any) -> "PlainText | None":
        return None if tokenizer is None else cls(tokenizer)

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)
