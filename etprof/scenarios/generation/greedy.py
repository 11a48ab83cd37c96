"""Chooses tokens as transformers' greedy `generate` does, and checks the reference against it."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from etprof.analysis.accuracy.metrics import Noise
from etprof.errors import EtprofError, stage
from etprof.model.plain_model import RUNNING
from etprof.scenarios.generation.float_model import (
    GENERATE_ADVICE,
    ONE_PASS_ADVICE,
    SAME_DB,
    FloatModel,
)

MOST_CHECKED_TOKENS = 128  # `generate` keeps the logits of each
# These override the model's generation_config, which may ask for another kind of search.
GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": None,
    "prompt_lookup_num_tokens": None,
    "cache_implementation": None,
    "use_cache": True,
    "stop_strings": None,
    "max_time": None,
    "max_length": None,
}


class Chooser:
    """Chooses the tokens of one answer, with the penalties of the model's `generation_config`."""

    def __init__(self, model: FloatModel | None, prompt: Sequence[int], new_tokens: int) -> None:
        self._prompt, self._new_tokens = prompt, new_tokens
        self.processors: Sequence[Any] = ()
        if model and model.module.can_generate():
            # `generate` prepares its logits processors, and passes them to `custom_generate`.
            self.processors = _generate(model, prompt, new_tokens, custom_generate=_processors)

    def choose(self, logits: np.ndarray, written: Sequence[int]) -> int:
        """The token that follows the prompt and `written`."""
        if not self.processors:
            return int(logits.argmax())
        tokens = torch.tensor([[*self._prompt, *written]])
        scores = torch.tensor(logits[None], dtype=torch.float32)
        for processor in self.processors:
            scores = processor(tokens, scores)
        return int(scores.argmax())

    def answer(
        self, write: Callable[..., Iterator[np.ndarray]], end_tokens: Collection[int]
    ) -> tuple[int, ...]:
        """A whole answer. `write` yields each new token's logits, as `FloatModel.write` does."""
        tokens: list[int] = []
        for logits in itertools.islice(write(self._prompt, tokens), self._new_tokens):
            tokens.append(self.choose(logits, tokens))
            if tokens[-1] in end_tokens:
                break
        return tuple(tokens)


def _processors(model: Any, input_ids: Any, logits_processor: Any, **_: Any) -> Any:
    return logits_processor


def _generate(model: FloatModel, prompt: Sequence[int], new_tokens: int, **more: Any) -> Any:
    tokens = torch.tensor([list(prompt)])
    with stage(RUNNING, GENERATE_ADVICE):
        return model.module.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=new_tokens,
            **GREEDY,
            **more,
        )


def check_against_generate(model: FloatModel, prompt: Sequence[int], new_tokens: int) -> None:
    """Refuse a model for which `generate` does more than feed each token to the cache."""
    if not model.module.can_generate():
        return
    count = min(new_tokens, MOST_CHECKED_TOKENS)
    result = _generate(model, prompt, count, return_dict_in_generate=True, output_logits=True)
    compare_logits(model, prompt, result)


def compare_logits(model: FloatModel, prompt: Sequence[int], result: Any) -> None:
    """Raise unless the model, fed one token at a time, gives the logits in `generate`'s result."""
    written = result.sequences[0, len(prompt) :].tolist()
    fed: list[int] = []
    for token, expected, actual in zip(written, result.logits, model.write(prompt, fed)):
        noise = Noise()
        noise.add(expected[0].numpy(), actual)
        if noise.sqnr_db < SAME_DB:
            cause = (
                f"at position {len(prompt) + len(fed)}, `generate` gives other logits than "
                f"{type(model.module).__name__} does when it is fed one token at a time "
                f"({noise.sqnr_db:.0f} dB). So it prepares inputs that a program would not get"
            )
            raise EtprofError("Reading the model", cause, ONE_PASS_ADVICE)
        fed.append(token)
