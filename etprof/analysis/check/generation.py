"""How a language model's figures changed from a baseline."""

import math
from dataclasses import replace

from etprof.analysis.check.changes import Change, Changes, worst_first
from etprof.analysis.generation.evidence import GenerationEvidence
from etprof.errors import EtprofError

KL = "kl"
_OF_EACH_METHOD = ("sqnr_db", "arena_bytes")  # for these, the worse change is judged
_SAME = "the same prompts and new_tokens for both"


class GenerationChanges:
    """Checks time in every phase. Other figures are decode's, or the encoder's."""

    def __init__(self, new: GenerationEvidence, old: GenerationEvidence) -> None:
        self._new, self._old = new, old
        self._prefill = Changes(new.prefill, old.prefill)
        self._decode = Changes(new.decode, old.decode)
        self._encoder = None
        if new.encoder is not None and old.encoder is not None:
            self._encoder = Changes(new.encoder, old.encoder)
        elif new.encoder is not old.encoder:
            cause = "one of the two models has an encoder, and the other has none"
            raise EtprofError("Checking", cause, "results of the same model for both")

    def of(self, figure: str, limit: float) -> list[Change]:
        if figure == KL:
            return [self._kl()]
        if figure != "et_ms" and self._encoder and figure in _OF_EACH_METHOD:
            both = [each.of(figure, limit) for each in (self._decode, self._encoder)]
            return [max(both, key=lambda change: change.change)]
        if figure != "et_ms":
            return [self._decode.of(figure, limit)]
        for name in ("prompt_tokens", "new_tokens"):
            was, now = self._values(name)
            if was != now:
                cause = f"{name} is {was} in the baseline and {now} now, so the times differ anyway"
                raise EtprofError("Checking", cause, _SAME)
        was, now = self._values("decode_tokens_per_s")
        decode = self._decode.of(figure, limit)
        changes = [replace(decode, figure="decode_tokens_per_s", baseline=was, new=now)]
        prefill = replace(self._prefill.of(figure, limit), remark="")
        if not self._encoder:
            return [*changes, replace(prefill, figure="first_token_ms")]
        old, new = (each.transcript.answers[0].source_shape for each in (self._old, self._new))
        if old != new:
            cause = f"the timed prompt is {list(old)} in the baseline and {list(new)} now"
            raise EtprofError("Checking", cause, _SAME)
        encoder = replace(self._encoder.of(figure, limit), figure="encoder_ms", remark="")
        return [*changes, replace(prefill, figure="prefill_ms"), encoder]

    def non_finite(self) -> list[Change]:
        in_encoder = self._encoder.non_finite() if self._encoder else []
        return in_encoder or self._prefill.non_finite() or self._decode.non_finite()

    def _values(self, name: str) -> tuple[float, float]:
        return self._old.summary[name], self._new.summary[name]

    def _kl(self) -> Change:
        was, now = self._values(KL)
        for name, value in (("the baseline", was), ("the new result", now)):
            if math.isnan(value):
                advice = "pass reference= with a .pte; or leave that limit out"
                raise EtprofError("Checking", f"{name} has no kl", advice)
        olds, news = (
            sorted(answer.identity for answer in each.transcript.answers)
            for each in (self._old, self._new)
        )
        if olds != news or len(set(self._values("new_tokens"))) > 1:
            raise EtprofError(
                "Checking", "the two runs have different prompts or new_tokens", _SAME
            )
        rise = 0.0 if was == now else now - was
        drops = self._decode.local_drops()
        if self._encoder:
            drops = worst_first(self._encoder.local_drops() | drops)
        return Change(KL, was, now, rise, layers=drops)

    def notes(self) -> list[str]:
        return self._decode.notes()
