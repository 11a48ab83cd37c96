"""How a language model's figures changed from a baseline."""

import math
from dataclasses import replace

from etprof.analysis.check.changes import Change, Changes
from etprof.analysis.generation.evidence import GenerationEvidence
from etprof.errors import EtprofError

KL = "kl"
_SAME = "the same prompts and new_tokens for both"


class GenerationChanges:
    """Checks time in both prefill and decode. A profile's other figures are those of decode."""

    def __init__(self, new: GenerationEvidence, old: GenerationEvidence) -> None:
        self._new, self._old = new, old
        self._prefill = Changes(new.prefill, old.prefill)
        self._decode = Changes(new.decode, old.decode)

    def of(self, figure: str, limit: float) -> list[Change]:
        if figure == KL:
            return [self._kl()]
        if figure != "et_ms":
            return [self._decode.of(figure, limit)]
        for name in ("prompt_tokens", "new_tokens"):
            was, now = self._values(name)
            if was != now:
                cause = f"{name} is {was} in the baseline and {now} now, so the times differ anyway"
                raise EtprofError("Checking", cause, _SAME)
        was, now = self._values("decode_tokens_per_s")
        decode = self._decode.of(figure, limit)
        return [
            replace(decode, figure="decode_tokens_per_s", baseline=was, new=now),
            replace(self._prefill.of(figure, limit), figure="first_token_ms", remark=""),
        ]

    def non_finite(self) -> list[Change]:
        return self._prefill.non_finite() or self._decode.non_finite()

    def _values(self, name: str) -> tuple[float, float]:
        return self._old.summary[name], self._new.summary[name]

    def _kl(self) -> Change:
        was, now = self._values(KL)
        for name, value in (("the baseline", was), ("the new result", now)):
            if math.isnan(value):
                advice = "pass reference= with a .pte; or leave that limit out"
                raise EtprofError("Checking", f"{name} has no kl", advice)
        olds, news = (
            sorted(answer.prompt for answer in each.transcript.answers)
            for each in (self._old, self._new)
        )
        if olds != news or len(set(self._values("new_tokens"))) > 1:
            raise EtprofError(
                "Checking", "the two runs have different prompts or new_tokens", _SAME
            )
        rise = 0.0 if was == now else now - was
        return Change(KL, was, now, rise, layers=self._decode.local_drops())

    def notes(self) -> list[str]:
        return self._decode.notes()
