"""Runs the encoder on each source, and then writes and compares the answers as for any decoder."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from etprof.devices.session import Runner, Step
from etprof.measure.error.output_errors import Outputs
from etprof.records.generation import Answer, Tokens
from etprof.scenarios.generation import answers, prompts
from etprof.scenarios.generation.encoder_decoder.convention import Calling
from etprof.scenarios.generation.encoder_decoder.float_model import FloatEncoderDecoder, Opening
from etprof.scenarios.generation.encoder_decoder.sources import PlainText, Source, Task
from etprof.scenarios.generation.greedy import Chooser


class _Decoding(Runner):
    """Runs the decoder's steps on the output of the encoder's last run."""

    def __init__(self, runner: Runner, calling: Calling) -> None:
        self._runner, self._calling = runner, calling
        self.encoded = np.empty(0)

    def encode(self, source: Source) -> None:
        (self.encoded,) = self._runner.advance(self._calling.encode(source))

    def restart(self) -> None:
        """A program whose methods share state is left as it is, or it would forget the source."""
        if self._calling.encoded_input is not None:
            self._runner.restart()

    def advance(self, step: Step, spooled: bool = False) -> Sequence[Any]:
        method, inputs = step
        return self._runner.advance((method, self._calling.with_encoded(inputs, self.encoded)))


class Writer(answers.Writer):
    def __init__(
        self,
        runner: Runner,
        calling: Calling,
        model: FloatEncoderDecoder | None,
        task: Task,
        is_given: bool,
    ) -> None:
        self._decoding = _Decoding(runner, calling)
        decoder_task = prompts.Task((), task.tokenizer, task.new_tokens)
        super().__init__(self._decoding, calling.decoder, model, decoder_task, is_given)
        self._model, self._text = model, PlainText.of(task.tokenizer)
        self._opening = Opening(())
        self._other_languages = 0
        self.encoder_errors = Outputs({})

    @property
    def encoded(self) -> np.ndarray:
        """The runtime's encoding of the last source."""
        return self._decoding.encoded

    def notes(self) -> list[str]:
        notes = super().notes()
        if self._opening.languages:
            notes.append(
                "Each side detects the language, as `generate` does, and they differ on "
                f"{self._other_languages} of the prompts. To choose the language yourself, set "
                "model.generation_config.language."
            )
        if not self._model:
            notes.append(
                "Decoding begins with the program's start token, and takes the top token each "
                "time. Pass reference= to force and suppress tokens as `generate` does."
            )
        return notes

    def answer_to(self, source: Source, opening: Opening) -> Answer:
        self._begin(source, opening)
        reader = self._model.reading(source) if self._model else None
        self._float_model = reader
        answer = self._with_texts(self.answer(opening.tokens), source)
        if not reader:
            return answer
        hidden = reader.encoded.last_hidden_state
        self.encoder_errors.add([("last_hidden_state", hidden)], [self.encoded])
        if answer.et_text == answer.float_text:
            return replace(answer, encoder_only_text=answer.float_text)
        # The float decoder reads the runtime's encoding, which shows what the encoder alone costs.
        encoded = type(reader.encoded)(last_hidden_state=torch.tensor(self.encoded).float())
        tokens = reader.with_encoded(encoded).answer(opening, self._new_tokens)
        return replace(answer, encoder_only_text=prompts.text_of(tokens, self._text))

    def text_for(self, source: Source, opening: Opening) -> str:
        """Only the runtime's own answer."""
        self._begin(source, opening)
        return prompts.text_of(self._write_alone(opening.tokens), self._text)

    def _begin(self, source: Source, opening: Opening) -> None:
        self._opening = opening
        self._decoding.encode(source)

    def _with_texts(self, answer: Answer, source: Source) -> Answer:
        answer = prompts.with_texts(answer, self._text)
        return replace(
            answer,
            prompt_text=source.label,
            source_shape=tuple(source.values.shape),
            source_fingerprint=source.fingerprint,
        )

    def _chooser(self, prompt: Tokens) -> Chooser:
        self._penalties.update(type(each).__name__ for each in self._opening.processors)
        return self._opening.chooser(prompt, self._new_tokens)

    def _write_alone(self, prompt: Tokens) -> Tokens:
        if languages := list(self._opening.languages):
            start, float_language, *rest = prompt
            logits = next(self._write((start,), []))
            language = languages[int(logits[languages].argmax())]
            self._other_languages += language != float_language
            prompt = (start, language, *rest)
        return super()._write_alone(prompt)
