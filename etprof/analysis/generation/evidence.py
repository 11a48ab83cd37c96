"""The tables of a language model that state what was measured, each computed when first read."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from etprof.analysis.accuracy.quality import ROUNDING_DB
from etprof.analysis.generation import traits
from etprof.analysis.generation.word_errors import word_error_rate
from etprof.analysis.layers import NAN, Cells, frame, median
from etprof.analysis.profile_group import merged_notes
from etprof.analysis.summary import ratio
from etprof.analysis.tables import Tables
from etprof.analysis.words import count
from etprof.records.generation import Answer, Transcript
from etprof.records.measurement import Fact
from etprof.records.recipe import Recipe

_TOKEN = {
    "prompt": 0,
    "position": 0,
    "phase": "",
    **dict.fromkeys(["et_ms", "torch_ms"], NAN),
    **dict.fromkeys(["float_token", "et_token"], ""),
    **dict.fromkeys(["float_id", "et_id", "agrees"], None),
    **dict.fromkeys(["kl", "nll", "float_nll"], NAN),
}
_TEXT = {
    **dict.fromkeys(["prompt", "float_text", "et_text"], ""),
    **dict.fromkeys(["first_difference", "word_error_rate", "kl", "top1_agreement"], NAN),
    **dict.fromkeys(["prompt_ids", "float_ids", "et_ids"], ()),
}
_KIND = {"module": "", "layers": 0, "local_sqnr_db": NAN, "worst_sqnr_db": NAN, "worst_layer": ""}
_SIZE_FIGURES = ("pte_bytes", "weight_bytes", "arena_bytes", "peak_rss_bytes")
_RUN_FIGURES = ("emulated", "device", "threads", "runs")
_PHASES = ("encoder", "prefill", "decode")
_SEARCH_FACTS = ("target_met", "stopped")  # only a result of `optimize_generation` has them
_ENDS = 4  # compare the first and the last quarter of the steps, to show how a step's time grows


class GenerationEvidence:
    def __init__(
        self, prefill: Tables, decode: Tables, transcript: Transcript, encoder: Tables | None = None
    ) -> None:
        self.encoder, self.prefill, self.decode = encoder, prefill, decode
        self.transcript = transcript

    @property
    def title(self) -> str:
        """The name of the model or the file."""
        return self.decode.title

    @property
    def recipe(self) -> Recipe:
        """How the program was built, as far as that is known."""
        return self.decode.recipe

    @property
    def trials(self) -> pd.DataFrame:
        """The recipes that `etprof.optimize_generation` tried. `et_ms` is a decode step's time."""
        return self.decode.trials

    @property
    def environment(self) -> dict[str, Fact]:
        """The machine, the versions, the date and the commit of the measurement."""
        return self.decode.environment

    @property
    def timing_source(self) -> str:
        """A sentence that says where the runtime's times come from."""
        return self.decode.timing_source

    @property
    def phases(self) -> dict[str, Tables]:
        """The phases in the order that they run: `encoder` if there is one, then the others."""
        first = {} if self.encoder is None else {"encoder": self.encoder}
        return first | {"prefill": self.prefill, "decode": self.decode}

    @cached_property
    def traits(self) -> traits.Traits:
        """Facts from the .pte about its attention, embedding, logits and KV cache."""
        assert self.prefill.measurement.method
        return traits.read(self.prefill.measurement.method)

    @cached_property
    def steps(self) -> pd.DataFrame:
        """One row for each timed decode step: the position that it reads, and its median time."""
        start = len(self.transcript.answers[0].prompt)
        token_times = self.transcript.token_times
        times = {side: list(map(median, each[1:])) for side, each in token_times.items()}
        table = pd.DataFrame({"et_ms": times["et"], "torch_ms": times.get("torch", NAN)})
        table.insert(0, "position", range(start, start + len(table)))
        return table

    @cached_property
    def tokens(self) -> pd.DataFrame:
        """One row per new token, with both models fed the float model's earlier tokens."""
        answers = enumerate(self.transcript.answers)
        rows = [row for number, answer in answers for row in self._token_rows(number, answer)]
        return frame(rows, _TOKEN)

    def _token_rows(self, number: int, answer: Answer) -> list[Cells]:
        pieces, rows = self.transcript.pieces, []
        for place, token in enumerate(answer.et_top_tokens or answer.et_tokens):
            row: Cells = {
                "prompt": number,
                "position": len(answer.prompt) + place,
                "phase": "decode" if place else "prefill",
                "et_token": pieces[token],
                "et_id": token,
            }
            if number == 0:
                for side, times in self.transcript.token_times.items():
                    row[f"{side}_ms"] = median(times[place])
            if answer.float_tokens:
                expected = answer.float_tokens[place]
                row |= {"float_token": pieces[expected], "float_id": expected}
                row |= {name: getattr(answer, name)[place] for name in ("kl", "nll", "float_nll")}
                row["agrees"] = token == expected
            rows.append(row)
        return rows

    @cached_property
    def text(self) -> pd.DataFrame:
        """One row per prompt: the text that each model generates, and where they first differ."""
        rows = []
        for answer in self.transcript.answers:
            differs = answer.float_tokens and answer.float_tokens != answer.et_tokens
            quality = answer_quality([answer])
            row = {
                "prompt": answer.prompt_text,
                "float_text": answer.float_text,
                "et_text": answer.et_text,
                "first_difference": answer.shared_tokens if differs else NAN,
                "word_error_rate": quality["word_error_rate"],
                "kl": quality["kl"],
                "top1_agreement": quality["top1_agreement"],
                "prompt_ids": answer.prompt,
                "float_ids": answer.float_tokens,
                "et_ids": answer.et_tokens,
            }
            rows.append(row)
        return frame(rows, _TEXT)

    @cached_property
    def kinds(self) -> pd.DataFrame:
        """The kinds of layer that add error in decode, the worst first, with blocks folded.

        `local_sqnr_db` is the median over a kind's layers.
        """
        layers = self.decode.layers
        lossy = layers[layers["local_sqnr_db"] < ROUNDING_DB]
        rows = []
        for module, members in lossy.groupby(lossy["module"].map(self.decode.blocks.fold)):
            sqnrs = members.set_index("layer")["local_sqnr_db"]
            row = {"module": module, "layers": len(members), "local_sqnr_db": sqnrs.median()}
            rows.append(row | {"worst_sqnr_db": sqnrs.min(), "worst_layer": sqnrs.idxmin()})
        return frame(rows, _KIND).sort_values("local_sqnr_db", kind="stable", ignore_index=True)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The headline figures, such as "decode_tokens_per_s" and "kl". NaN where not measured."""
        answers, step_ms = self.transcript.answers, self.steps["et_ms"]
        facts = self.decode.measurement.facts
        some = math.ceil(len(step_ms) / _ENDS)
        return {
            **self._speed("et_ms", ""),
            **self._speed("torch_ms", "torch_"),
            **self._margins(),
            **self._shares(),
            "early_step_ms": float(step_ms.head(some).median()),
            "late_step_ms": float(step_ms.tail(some).median()),
            **answer_quality(answers),
            **{name: self.decode.summary[name] for name in _SIZE_FIGURES},
            # A program's methods share an arena, which must fit the largest.
            "arena_bytes": max(each.summary["arena_bytes"] for each in self.phases.values()),
            "kv_cache_bytes": self.traits.kv_cache_bytes,
            "logits_bytes": self.traits.logits_bytes,
            "embedding_bits": self.traits.embedding_bits,
            "fast_attention": self.traits.fast_attention,
            "last_logits": self.traits.last_logits,
            "max_length": self.transcript.max_length or NAN,
            "prompts": len(answers),
            "prompt_tokens": len(answers[0].prompt),
            "new_tokens": len(step_ms) + 1,
            "answer_tokens": self._answer_tokens,
            "compared_tokens": sum(len(answer.kl) for answer in answers),
            **{name: self.decode.summary[name] for name in _RUN_FIGURES},
            **{name: facts[name] for name in _SEARCH_FACTS if name in facts},
        }

    @property
    def _answer_tokens(self) -> int:
        """The length of the timed answer. It is the float model's, so that recipes compare."""
        first = self.transcript.answers[0]
        return len(first.float_tokens or first.et_tokens)

    def _phase_times(self, time: str) -> dict[str, float]:
        """Each phase's milliseconds in the whole answer to the first prompt."""
        times = {name: tables.summary[time] for name, tables in self.phases.items()}
        steps = self.steps[time].head(self._answer_tokens - 1)
        return times | {"decode": float(steps.sum(skipna=False))}

    def _shares(self) -> dict[str, float]:
        times = self._phase_times("et_ms")
        whole = sum(times.values())
        return {f"{name}_pct": 100 * ratio(times.get(name, NAN), whole) for name in _PHASES}

    def _margins(self) -> dict[str, float]:
        """The margins of the phases are added, since their runs are disturbed together."""
        own = {name: tables.summary["et_margin_ms"] for name, tables in self.phases.items()}
        first_token = own.get("encoder", 0.0) + own["prefill"]
        return {
            "first_token_margin_ms": first_token,
            "answer_margin_ms": first_token + (self._answer_tokens - 1) * own["decode"],
        }

    def _speed(self, time: str, prefix: str) -> dict[str, float]:
        times, prompt = self._phase_times(time), self.transcript.answers[0].prompt
        return {
            f"{prefix}answer_ms": sum(times.values()),
            f"{prefix}encoder_ms": times.get("encoder", NAN),
            f"{prefix}first_token_ms": times.get("encoder", 0.0) + times["prefill"],
            f"{prefix}prefill_tokens_per_s": ratio(1000 * len(prompt), times["prefill"]),
            f"{prefix}decode_tokens_per_s": ratio(1000, self.decode.summary[time]),
        }

    @cached_property
    def notes(self) -> list[str]:
        """What was skipped or assumed. A note that applies to only one phase names it."""
        notes = merged_notes({name.capitalize(): each for name, each in self.phases.items()})
        wanted = self.summary["new_tokens"]
        if len(self.transcript.answers) > 1:
            notes.append("Only the first prompt was timed. Quality is measured on all of them.")
        if (written := self._answer_tokens) < wanted:
            notes.append(
                f"The timed answer ends after {count(written, 'token')}. It was repeated, so that "
                f"all {wanted} could be timed."
            )
        # With a ready-made .pte, `reference=` needs no example inputs.
        return [note.replace("the float model, and args=", "the float model,") for note in notes]


def answer_quality(answers: Sequence[Answer]) -> dict[str, float]:
    """Return the quality metrics over all tokens, each weighted equally whatever its prompt."""

    def joined(name: str) -> np.ndarray:
        return np.array([value for answer in answers for value in getattr(answer, name)])

    if not joined("kl").size:
        names = ["kl", "max_kl", "top1_agreement", "perplexity", "float_perplexity"]
        return dict.fromkeys(["word_error_rate", *names], NAN)
    expected, actual = ([each.float_text for each in answers], [each.et_text for each in answers])
    with np.errstate(over="ignore"):
        return {
            "word_error_rate": word_error_rate(expected, actual),
            "kl": float(joined("kl").mean()),
            "max_kl": float(joined("kl").max()),
            "top1_agreement": float(np.mean(joined("float_tokens") == joined("et_top_tokens"))),
            "perplexity": float(np.exp(joined("nll").mean())),
            "float_perplexity": float(np.exp(joined("float_nll").mean())),
        }
