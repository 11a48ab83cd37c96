"""The user's prompts as token ids, and token ids as text again."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from etprof.errors import EtprofError, stage
from etprof.records.generation import Answer, Tokens

_READING = "Reading the prompts"
TEXT_ADVICE = "a string, a tensor of token ids, or a list of either"


@dataclass(frozen=True)
class Task:
    """The prompts, and how many tokens to generate for each."""

    prompts: Sequence[Tokens]
    tokenizer: Any
    new_tokens: int

    @property
    def longest_text(self) -> int:
        """The number of tokens in the longest prompt plus its answer."""
        return max(map(len, self.prompts)) + self.new_tokens

    @property
    def end_tokens(self) -> set[int]:
        """The tokenizer's end token, if there is one."""
        end = getattr(self.tokenizer, "eos_token_id", None)
        return set() if end is None else {end}

    def check_fit(self, max_length: int | None, vocabulary: int) -> None:
        """Refuse a token id or a length that is out of range, since the runtime would abort."""
        for number, prompt in enumerate(self.prompts):
            check_tokens(prompt, number, vocabulary)
            if max_length is not None and len(prompt) + self.new_tokens > max_length:
                raise EtprofError(
                    _READING,
                    f"prompt {number} has {len(prompt)} tokens, which with {self.new_tokens} new "
                    f"ones is more than the max_length of {max_length}",
                    "a shorter prompt, fewer new_tokens, or a build with a larger max_length",
                )


def check_tokens(tokens: Sequence[int], number: int, vocabulary: int) -> None:
    """Refuse a token id that the model does not have. `number` is the prompt's index."""
    if unknown := [token for token in tokens if not 0 <= token < vocabulary]:
        cause = f"prompt {number} has the token {unknown[0]}, and the model has {vocabulary:,}"
        raise EtprofError(_READING, cause, "the model's own tokenizer")


def read_task(prompts: Any, tokenizer: Any, model: Any, new_tokens: int) -> Task:
    tokenizer = find_tokenizer(tokenizer, model, prompts)
    return Task(_read(prompts, tokenizer), tokenizer, new_tokens)


def find_tokenizer(given: Any, model: Any, prompts: Any) -> Any:
    """The tokenizer that was given. If a prompt is text, the default is the model's own."""
    if given is None and any(isinstance(each, str) for each in list_prompts(prompts)):
        given = getattr(model, "name_or_path", "")
        if not given:
            cause = "a prompt is text, and there is no tokenizer"
            raise EtprofError(_READING, cause, "pass tokenizer=, or token ids")
    if isinstance(given, str | os.PathLike):
        with stage(f"Loading the tokenizer of {given}", "pass the tokenizer itself as tokenizer="):
            from transformers import AutoTokenizer

            return AutoTokenizer.from_pretrained(given)
    if given is not None and not (hasattr(given, "encode") and hasattr(given, "decode")):
        cause = f"the tokenizer is a {type(given).__name__}"
        raise EtprofError(_READING, cause, "one from transformers.AutoTokenizer, or its name")
    return given


def _read(prompts: Any, tokenizer: Any) -> list[Tokens]:
    found: list[Tokens] = []
    for number, prompt in enumerate(list_prompts(prompts)):
        with stage(_READING, TEXT_ADVICE):
            if isinstance(prompt, str):
                prompt = tokenizer.encode(prompt)
            if isinstance(prompt, Mapping):  # what a tokenizer returns
                prompt = _unpadded(prompt)
            ids = np.asarray(prompt.tolist() if hasattr(prompt, "tolist") else prompt)
        if not ids.size:
            raise EtprofError(_READING, f"prompt {number} has no tokens", TEXT_ADVICE)
        if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2):
            cause = f"prompt {number} is {ids.dtype}{list(ids.shape)}, and no row of token ids"
            raise EtprofError(_READING, cause, TEXT_ADVICE)
        found += map(tuple, np.atleast_2d(ids).tolist())
    if not found:
        raise EtprofError(_READING, "there is no prompt", TEXT_ADVICE)
    return found


def list_prompts(prompts: Any) -> list[Any]:
    """A list of whole numbers is one prompt."""
    is_list = isinstance(prompts, list | tuple)
    if is_list and not (prompts and isinstance(prompts[0], int | np.integer)):
        return list(prompts)
    return [prompts]


def _unpadded(encoded: Mapping[str, Any]) -> Any:
    if not np.all(np.asarray(encoded.get("attention_mask", 1))):
        raise EtprofError(_READING, "the prompts are padded", "a list of prompts, each unpadded")
    return encoded["input_ids"]


def with_texts(answer: Answer, tokenizer: Any) -> Answer:
    float_text = text_of(answer.float_tokens, tokenizer)
    et_text = text_of(answer.et_tokens, tokenizer)
    shared = text_of(answer.et_tokens[: answer.shared_tokens], tokenizer)
    while not (float_text.startswith(shared) and et_text.startswith(shared)):
        shared = shared[:-1]  # a token may be only a part of a character
    return replace(
        answer,
        prompt_text=text_of(answer.prompt, tokenizer),
        float_text=float_text,
        et_text=et_text,
        shared_text=shared,
    )


def pieces(answers: Iterable[Answer], tokenizer: Any) -> dict[int, str]:
    """The text of every token that occurs in the answers."""
    tokens = {
        token
        for each in answers
        for token in (*each.float_tokens, *each.et_tokens, *each.et_top_tokens)
    }
    return {token: text_of([token], tokenizer) for token in sorted(tokens)}


def text_of(tokens: Sequence[int], tokenizer: Any) -> str:
    """Without a tokenizer, the text is the token ids."""
    if tokenizer is None:
        return " ".join(map(str, tokens))
    with stage("Turning tokens into text", "the model's own tokenizer"):
        return str(tokenizer.decode(list(tokens)))
