"""The stage that compares what the runtime and the float model make of each prompt."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from etprof.analysis.generation.divergence import score
from etprof.capture.devices.session import Session
from etprof.capture.generation.convention import Convention
from etprof.capture.generation.floating import FloatModel
from etprof.capture.outputs import Outputs
from etprof.records.generation import Answer, Tokens


class Writer:
    """Runs prompts one by one, and holds only one position's logits at a time."""

    def __init__(
        self, session: Session, convention: Convention, floating: FloatModel | None, new_tokens: int
    ) -> None:
        self._session, self._convention = session, convention
        self._floating, self._new_tokens = floating, new_tokens
        self._ends: Collection[int] = floating.end_tokens if floating else convention.end_tokens
        self.prefill_errors, self.decode_errors = Outputs({}), Outputs({})

    def answer(self, prompt: Tokens) -> Answer:
        answer = Answer(prompt, self._greedy(self._write(prompt)))
        if not self._floating:
            return answer

        fed: list[int] = []  # the float model's tokens, which both sides go on from
        tops, scores = [], []
        sides = zip(self._floating.write(prompt), self._write(prompt, fed))
        for expected, actual in itertools.islice(sides, self._new_tokens):
            errors = self.decode_errors if fed else self.prefill_errors
            errors.add([("logits", expected[None])], [actual[None]])
            fed.append(int(expected.argmax()))
            tops.append(int(actual.argmax()))
            scores.append(score(expected, actual, fed[-1]))
            if fed[-1] in self._ends:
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

    def _write(self, prompt: Tokens, fed: Sequence[int] | None = None) -> Iterator[np.ndarray]:
        """The runtime's logits for each new token. It goes on from its own, or the last `fed`."""
        for step in self._convention.steps(prompt, 0):
            outputs = self._session.advance(step)
        for position in itertools.count(len(prompt)):
            logits = self._convention.last_logits(outputs)
            yield logits
            token = int(logits.argmax()) if fed is None else fed[-1]
            outputs = self._session.advance(self._convention.step([token], position))

    def _greedy(self, written: Iterable[np.ndarray]) -> Tokens:
        tokens = []
        for logits in itertools.islice(written, self._new_tokens):
            tokens.append(int(logits.argmax()))
            if tokens[-1] in self._ends:
                break
        return tuple(tokens)


def tokens_to_time(answer: Answer, new_tokens: int) -> Tokens:
    """The tokens that the decode steps are fed. An answer that ended early is repeated."""
    written = itertools.cycle(answer.float_tokens or answer.et_tokens)
    return tuple(itertools.islice(written, new_tokens - 1))
