"""The finding for an encoder-decoder whose text differs from the float model's."""

import math
from collections.abc import Iterator
from dataclasses import replace

from etprof.analysis.accuracy import quality
from etprof.analysis.findings.finding import Cure, Finding
from etprof.analysis.generation.evidence import GenerationEvidence
from etprof.analysis.generation.word_errors import word_error_rate
from etprof.records.generation import Trial
from etprof.records.recipe import EMBEDDING_BITS, FLOAT32, Recipe

CODE = "changed-text"
_RUINED_RATE = 0.5
_PART = {"encoder": "the encoder", "decode": "the decoder"}  # what runs in each phase


def changed_text(run: GenerationEvidence) -> Iterator[Finding]:
    rate = run.summary["word_error_rate"]
    if run.encoder is None or not rate > 0:
        return
    answers = run.transcript.answers
    changed = sum(each.float_text.split() != each.et_text.split() for each in answers)
    texts = f"{changed} of the {len(answers)} texts" if len(answers) > 1 else "The text"
    message = (
        f"{texts} {'differs' if changed == 1 else 'differ'} from the float model's, with a word "
        f"error rate of {rate:.1%}. {_blame(run)}"
    )
    layer = _worst_layer(run, phase_at_fault(run))
    if layer:
        message += f" The layer with the lowest local SQNR in that phase is {layer}."
    fix, recipe = _cure(run)
    severity = "error" if rate >= _RUINED_RATE else "warning"
    yield Finding(CODE, severity, message, fix, 100 * rate, layer, recipe)


def phase_at_fault(run: GenerationEvidence) -> str:
    """Return "encoder" or "decode", or "" if keeping either in float was tried and did not help."""
    if best := _best_trial(run):
        return best.phase
    if _tried(run):
        return ""
    is_encoder = _encoder_only_rate(run) >= run.summary["word_error_rate"] / 2
    return "encoder" if is_encoder else "decode"


def _tried(run: GenerationEvidence) -> list[Trial]:
    return [each for each in run.transcript.trials if not math.isnan(each.word_error_rate)]


def _best_trial(run: GenerationEvidence) -> Trial | None:
    better = [each for each in _tried(run) if each.word_error_rate < run.summary["word_error_rate"]]
    return min(better, key=lambda trial: trial.word_error_rate, default=None)


def _encoder_only_rate(run: GenerationEvidence) -> float:
    """The rate of the float decoder on the runtime's encodings, in the answers that differ."""
    answers = run.transcript.answers
    expected = [answer.float_text for answer in answers]
    return word_error_rate(expected, [answer.encoder_only_text for answer in answers])


def _blame(run: GenerationEvidence) -> str:
    phase = phase_at_fault(run)
    results = [
        f"{each.word_error_rate:.1%} with {_PART[each.phase]} in float" for each in _tried(run)
    ]
    if not results:
        return (
            f"{_PART[phase].capitalize()} is the likely cause: if the float decoder reads the "
            f"program's encoder output for them, the rate is {_encoder_only_rate(run):.1%}."
        )
    measured = f"built again, the program has a rate of {', and '.join(results)}."
    if not phase:
        return f"Neither half alone is at fault: {measured}"
    best = _best_trial(run)
    if best and best.word_error_rate > run.summary["word_error_rate"] / 2:
        return f"{_PART[phase].capitalize()} is partly at fault: {measured}"
    return f"{_PART[phase].capitalize()} is at fault: {measured}"


def _worst_layer(run: GenerationEvidence, phase: str) -> str:
    if not phase:
        return ""
    row = quality.noisiest(run.phases[phase].layers)
    return row.layer if row else ""


def all_float(recipe: Recipe) -> Recipe:
    """The same recipe with every layer and embedding in float32."""
    options = {name: value for name, value in recipe.options.items() if name != EMBEDDING_BITS}
    return replace(recipe.with_base(FLOAT32), keep_float=(), formats={}, options=options)


def _cure(run: GenerationEvidence) -> Cure:
    if run.transcript.is_given:
        return Cure(
            "Check that the program was made from exactly this model. If it was, pass the model "
            "itself to etprof.profile_generation, which tries recipes for it."
        )
    phase = phase_at_fault(run)
    if trial := next((each for each in run.transcript.trials if each.phase == phase), None):
        recipe = run.recipe.adding(keep_float=trial.modules)
        status = "This was not tried." if math.isnan(trial.word_error_rate) else "This was tried."
        return Cure(f"Keep {_PART[phase]} in float: recipe={recipe.code}. {status}", recipe)

    exact = all_float(run.recipe)
    if exact == run.recipe:
        return Cure(
            "Nothing is quantized. If `max_kl` is tiny, two tokens were tied and rounding chose "
            "between them. Otherwise lowering is at fault: report it to ExecuTorch."
        )
    return Cure(f"Keep both in float: recipe={exact.code}. This was not tried.", exact)
