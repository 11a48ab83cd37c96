"""Calibration text that a language model writes itself, so that corrections need no data set."""

from collections.abc import Iterator
from functools import cached_property

import torch

from etprof.errors import stage
from etprof.model.inputs import Batch
from etprof.scenarios.generation.float_model import GENERATE_ADVICE, FloatModel

_SEED = 0
_TEXTS, _TOKENS_PER_TEXT = 32, 128


class OwnText:
    """The decoder's steps for some texts, which are written when they are first read.

    The text does not depend on the user's prompts, so those stay a fair test of the program.
    """

    def __init__(
        self, float_model: FloatModel, max_length: int, takes_one_token: bool = False
    ) -> None:
        self._model = float_model
        self._length = min(_TOKENS_PER_TEXT, max_length - 1)
        self._step = 1 if takes_one_token else self._length

    def __iter__(self) -> Iterator[Batch]:
        for text in self.tokens:
            for start in range(0, self._length, self._step):
                tokens = text[None, start : start + self._step]
                yield Batch((tokens, torch.tensor([start])), continues=start > 0)

    @cached_property
    def tokens(self) -> torch.Tensor:
        return write_texts(self._model, _TEXTS, self._length, _SEED)


def write_texts(model: FloatModel, count: int, length: int, seed: int) -> torch.Tensor:
    """Token ids as (count, length), sampled from the model's own distribution."""
    generator = torch.Generator().manual_seed(seed)
    # Half of the texts start as a document or a chat does, and the rest with any token.
    written = [torch.randint(model.vocabulary, (count, 1), generator=generator)]
    start = getattr(model.config, "bos_token_id", None)
    if isinstance(start, int) and 0 <= start < model.vocabulary:
        written[0][::2] = start
    cache = None
    with torch.no_grad(), stage("Writing calibration text", GENERATE_ADVICE):
        while len(written) < length:
            keywords = {model.cache_keyword: cache, "use_cache": True, "return_dict": True}
            result = model.module(input_ids=written[-1], **keywords)
            cache = getattr(result, model.cache_keyword)
            written.append(sample(result.logits[:, -1], generator))
    return torch.cat(written, dim=1)


def sample(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """One token for each row. This is many times faster than `torch.multinomial`."""
    cumulative = logits.softmax(1).cumsum(1)
    drawn = torch.rand(len(logits), 1, generator=generator) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, drawn)
