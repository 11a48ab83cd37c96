"""Generates an answer to each prompt on the runtime and in PyTorch, and compares the two."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from etprof.analysis.generation.divergence import score
from etprof.analysis.words import listed
from etprof.devices.session import Runner
from etprof.measure.error.output_errors import Outputs
from etprof.records.generation import Answer, Tokens
from etprof.scenarios.generation.convention import Convention
from etprof.scenarios.generation.float_answers import Logits
from etprof.scenarios.generation.float_model import FloatModel
from etprof.scenarios.generation.greedy import Chooser
from etprof.scenarios.generation.prompts import Task


class Writer:
    """Runs prompts one by one, and holds only one position's logits at a time."""

    def __init__(
        self,
        runner: Runner,
        convention: Convention,
        float_model: FloatModel | None,
        task: Task,
        is_given: bool,
    ) -> None:
        self._runner, self._convention, self._is_given = runner, convention, is_given
        self._float_model, self._new_tokens = float_model, task.new_tokens
        self._et_ends = set(convention.end_tokens)
        self._float_ends = set(float_model.end_tokens if float_model else ())
        if is_given and not self._et_ends:
            # If the program states no end tokens, ExecuTorch's runner uses the tokenizer's and
            # transformers uses the model's. Stop at either.
            self._float_ends |= task.end_tokens
            self._et_ends = self._float_ends
        self._penalties: set[str] = set()
        self.float_logits: Logits = {}  # of the answers that the float model has written already
        self.prefill_errors, self.decode_errors = Outputs({}), Outputs({})

    def notes(self) -> list[str]:
        notes = []
        if self._penalties:
            notes.append(
                f"Both sides choose tokens with {listed(sorted(self._penalties))}, as the model's "
                "generation_config asks. That is not in the .pte, so your runner must do the same."
            )
        if self._float_model and self._et_ends != self._float_ends:
            notes.append(
                f"The program's end tokens are {sorted(self._et_ends)}, and the reference's are "
                f"{sorted(self._float_ends)}. Each side stops at its own."
            )
        return notes

    def answer(self, prompt: Tokens) -> Answer:
        answer = Answer(prompt, self._write_alone(prompt))
        if not self._float_model:
            return answer

        fed: list[int] = []  # the float model's tokens, which are fed to both sides
        tops, scores = [], []
        float_chooser, et_chooser = self._chooser(prompt), self._chooser(prompt)
        float_side = self.float_logits.pop(prompt, None) or self._float_model.write(prompt, fed)
        sides = zip(float_side, self._write(prompt, fed))
        for expected, actual in itertools.islice(sides, self._new_tokens):
            errors = self.decode_errors if fed else self.prefill_errors
            errors.add([("logits", expected[None])], [actual[None]])
            tops.append(et_chooser.choose(actual, fed))
            fed.append(float_chooser.choose(expected, fed))
            scores.append(score(expected, actual, fed[-1]))
            if fed[-1] in self._float_ends:
                break
        kl, nll, float_nll = zip(*scores)
        return replace(
            answer,
            float_tokens=tuple(fed),
            et_top_tokens=tuple(tops),
            kl=kl,
            nll=nll,
            float_nll=float_nll,
        )

    def _chooser(self, prompt: Tokens) -> Chooser:
        """Each answer needs a new chooser, since a logits processor may keep state."""
        chooser = Chooser(self._float_model, prompt, self._new_tokens)
        self._penalties.update(type(each).__name__ for each in chooser.processors)
        return chooser

    def _write(self, prompt: Tokens, fed: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield the runtime's logits of each new token, as `FloatModel.write` does."""
        if self._is_given:
            self._runner.restart()  # it may have a state that position 0 does not clear
        for step in self._convention.steps(prompt, 0):
            outputs = self._runner.advance(step)
        yield self._convention.last_logits(outputs)
        decode = self._convention.decode
        for position in itertools.count(len(prompt)):
            yield decode.last_logits(self._runner.advance(decode.step(fed[-1:], position)))

    def _write_alone(self, prompt: Tokens) -> Tokens:
        """The runtime's answer when each step is fed the token that the runtime itself chose."""
        return self._chooser(prompt).answer(self._write, self._et_ends)


def tokens_to_time(answer: Answer, new_tokens: int) -> Tokens:
    """The tokens that the decode steps are fed. An answer that ended early is repeated."""
    written = itertools.cycle(answer.float_tokens or answer.et_tokens)
    return tuple(itertools.islice(written, new_tokens - 1))
