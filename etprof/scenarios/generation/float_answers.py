"""Writes the float model's answers on a spare core, while the program is being built."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from etprof import background
from etprof.records.generation import Tokens
from etprof.scenarios.generation.float_model import FloatModel
from etprof.scenarios.generation.greedy import Chooser
from etprof.scenarios.generation.prompts import Task

Result = TypeVar("Result")
Logits = dict[Tokens, list[np.ndarray]]  # by prompt, the logits of each token of its answer

_MOST_BYTES = 256 << 20  # the answers whose logits do not fit are written later, one at a time


def write_during(
    build: Callable[[], Result], model: FloatModel, task: Task
) -> tuple[Result, Logits]:
    """Return what `build` returns, and the answers that a helper has written meanwhile."""
    weight_bytes = sum(each.nbytes for each in model.module.parameters())
    if not background.count_helpers(weight_bytes):
        return build(), {}
    built, logits = background.run_all([build, partial(_write, model, task)], helpers=1)
    return built, logits


def _write(model: FloatModel, task: Task) -> Logits:
    answer_bytes = task.new_tokens * model.vocabulary * np.dtype(np.float32).itemsize
    prompts = task.prompts[: _MOST_BYTES // answer_bytes]
    return {prompt: _write_one(model, prompt, task.new_tokens) for prompt in prompts}


def _write_one(model: FloatModel, prompt: Tokens, new_tokens: int) -> list[np.ndarray]:
    kept = []

    def write_and_keep(prompt: Tokens, fed: Sequence[int]) -> Iterator[np.ndarray]:
        for logits in model.write(prompt, fed):
            kept.append(logits.copy())
            yield logits

    Chooser(model, prompt, new_tokens).answer(write_and_keep, model.end_tokens)
    return kept
