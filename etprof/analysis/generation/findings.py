"""Finds what is wrong with a language model's program, and the recipe that fixes it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import pandas as pd

from etprof.analysis import operators
from etprof.analysis.findings.finding import (
    SEVERITIES,
    Cure,
    Finding,
    share_of_run,
    time_severity,
)
from etprof.analysis.generation import changed_text
from etprof.analysis.generation.changed_text import all_float
from etprof.analysis.generation.evidence import GenerationEvidence
from etprof.analysis.generation.phase import HURT_KL, severity
from etprof.analysis.layers import frame
from etprof.analysis.words import byte_size, listed, milliseconds, number
from etprof.records.generation import FAST_ATTENTION, LAST_LOGITS
from etprof.records.number_format import format_named
from etprof.records.recipe import DYNAMIC_INT8, FLOAT32, Recipe

_LARGE_EMBEDDING_PCT = 20  # a float embedding is reported if it is this share of the .pte
_DISTURBED_FACTOR = 1.3  # reported if the average decode step is this many times the usual one
_CACHE_WRITES = ("index_copy", "index_put")
_BLANK = {
    **dict.fromkeys(["code", "severity", "phase", "layer", "module", "message", "fix"], ""),
    "cost": 0.0,
    "recipe": None,
    "layers": (),
}
_FROM_THE_MODEL = "Pass the model itself to etprof.profile_generation, whose default recipe"


def hurt_answers(run: GenerationEvidence) -> Iterator[Finding]:
    summary = run.summary
    if not summary["kl"] >= HURT_KL or any(changed_text.changed_text(run)):
        return
    goal = run.decode.measurement.goal
    if goal and summary["kl"] <= goal.at_most.get("kl", 0):
        return  # the user's own limit for the search replaces etprof's
    changed = int((~run.tokens["agrees"].astype(bool)).sum())
    message = (
        f"The KL divergence from the float model is {summary['kl']:.3g} nats a token, and the top "
        f"token differs at {changed} of {summary['compared_tokens']} positions."
    )
    layer = ""
    if not run.kinds.empty:
        worst = run.kinds.iloc[0]
        layer = worst["worst_layer"]
        message += (
            f" Of all kinds of layer, {worst['module'] or layer} has the lowest median local SQNR "
            f"in decode ({worst['local_sqnr_db']:z.1f} dB)."
        )
    fix, recipe = _more_precise_recipe(run)
    kl = summary["kl"]
    yield Finding("hurt-answers", severity(kl), message, fix, kl, layer, recipe)


def _more_precise_recipe(run: GenerationEvidence) -> Cure:
    """Suggest the next more precise recipe."""
    recipe = run.recipe
    if run.transcript.is_given:
        return Cure(
            "Check that the program was made from exactly this model. If it was, pass the model "
            "itself to etprof.profile_generation with recipe='int8-dynamic', for 8-bit weights."
        )
    if recipe.options.get("embedding_bits") == 4:
        recipe = recipe.adding(options={"embedding_bits": 8})
    only_int8 = set(recipe.formats.values()) <= {FLOAT32, DYNAMIC_INT8}
    if recipe.format.is_float or (recipe.format.is_dynamic_int8 and only_int8):
        if recipe == run.recipe:
            return _keep_worst_in_float(run)
        return _suggest("an 8-bit embedding", recipe)
    formats = [recipe.format, *map(format_named, recipe.formats.values())]
    what = "8-bit weights" if any(each.has_narrow_weights for each in formats) else "dynamic scales"
    if recipe != run.recipe:
        what += " and an 8-bit embedding"
    wider = recipe.with_base("int8-dynamic")
    # Only a model that can write its own calibration text has this fact.
    if "can_rotate" in run.decode.measurement.facts and recipe.format.has_narrow_weights:
        return _corrections_first(run, recipe, f"try {what}: recipe={wider.code}")
    return _suggest(what, replace(wider, corrections=()))


def _corrections_first(run: GenerationEvidence, recipe: Recipe, otherwise: str) -> Cure:
    """Suggest GPTQ, after a rotation if the model allows one. Rotating alone would lose more."""
    can_rotate = run.decode.measurement.facts.get("can_rotate")
    corrected = recipe.adding(corrections=["rotate", "gptq"] if can_rotate else ["gptq"])
    what = "corrections, which change neither size nor speed"
    if recipe != run.recipe:
        what = "an 8-bit embedding, and " + what
    return Cure(
        f"Try {what}: recipe={corrected.code}. This recipe was not tried, because that takes "
        f"about as long as a profile. If it is not enough, {otherwise}.",
        corrected,
    )


def _keep_worst_in_float(run: GenerationEvidence) -> Cure:
    if run.kinds.empty or run.recipe.format.is_float32:
        exact = all_float(run.recipe)
        if exact == run.recipe:
            return Cure("Nothing is quantized, so lowering is at fault: report it to ExecuTorch.")
        return _suggest("float weights", exact)
    kind, layers = run.kinds.iloc[0]["module"], run.decode.layers
    own = layers[layers["module"].map(run.decode.blocks.fold) == kind]
    modules = list(dict.fromkeys(own["module"]))
    recipe = run.recipe.adding(keep_float=modules)
    if len(modules) > 1:
        return Cure(f"Keep {kind} in float: this finding's `recipe` lists them all.", recipe)
    return _suggest(f"{kind} in float", recipe)


def _suggest(what: str, recipe: Recipe) -> Cure:
    return Cure(f"Try {what}: recipe={recipe.code}.", recipe)


def _suggest_option(run: GenerationEvidence, what: str, **options: object) -> Cure:
    if run.transcript.is_given:
        return Cure(f"{_FROM_THE_MODEL} has {what}.")
    return _suggest(what, run.recipe.adding(options=options))


def float_embedding(run: GenerationEvidence) -> Iterator[Finding]:
    size = run.traits.embedding_bytes
    share = 100 * size / run.summary["pte_bytes"]
    if share >= _LARGE_EMBEDDING_PCT and not run.recipe.format.is_float:
        message = (
            f"The token embedding is in float: {byte_size(size)}, which is {share:.0f}% of the "
            ".pte."
        )
        layers = run.decode.layers
        lookups = layers["op"].eq("embedding") & layers["kind"].eq("layer")
        layer = next(iter(layers.loc[lookups, "layer"]), "")
        fix, recipe = _suggest_option(run, "an 8-bit embedding", embedding_bits=8)
        yield Finding("float-embedding", "warning", message, fix, share, layer, recipe)


def all_logits(run: GenerationEvidence) -> Iterator[Finding]:
    if run.traits.last_logits:
        return
    arena = byte_size(run.summary["arena_bytes"])
    message = (
        "The program returns the logits of every position, but only the last position's are "
        f"needed. They take {byte_size(run.traits.logits_bytes)} of an arena of {arena}."
    )
    layers, layer, share = run.prefill.layers, "", 0.0
    heads = layers[layers["category"].eq("matrix") & layers["kind"].eq("layer")].tail(1)
    if not heads.empty:
        layer, share = heads["layer"].iloc[0], share_of_run(run.prefill, heads["et_ms"])
        message += f" {layer} is {share:.0f}% of prefill."
    fix, recipe = _suggest_option(run, "the last position's logits alone", **{LAST_LOGITS: True})
    yield Finding("all-logits", time_severity(share), message, fix, share, layer, recipe)


def slow_attention(run: GenerationEvidence) -> Iterator[Finding]:
    """Report slow attention, unless the build asked for fast attention and a note says why not."""
    was_refused = not run.transcript.is_given and run.recipe.options.get(FAST_ATTENTION, True)
    # The advice for a given program would not hold for T5, which the fast attention cannot run.
    is_given_with_encoder = run.transcript.is_given and run.encoder is not None
    if run.traits.fast_attention or was_refused or is_given_with_encoder:
        return
    layers = run.decode.layers
    slow = layers[layers["op"].map(_is_attention).astype(bool) & layers["et_ms"].notna()]
    message = "The program lacks ExecuTorch's own operators for attention and for cache writes."
    layer, share = "", 0.0
    if slow["kind"].eq("layer").any():
        layer = slow.loc[slow["et_ms"].idxmax(), "layer"]
        share = share_of_run(run.decode, slow["et_ms"])
        message += (
            f" Its {listed(sorted(set(slow['op'])))} layers are {share:.0f}% of a decode step."
        )
    fix, recipe = _suggest_option(run, "the fast attention", **{FAST_ATTENTION: True})
    if run.transcript.is_given:
        fix += " In ExecuTorch's export_llm, set model.use_sdpa_with_kv_cache=True."
    yield Finding("slow-attention", time_severity(share), message, fix, share, layer, recipe)


def _is_attention(op: str) -> bool:
    return op in _CACHE_WRITES or operators.category(op) == "attention"


def disturbed_steps(run: GenerationEvidence) -> Iterator[Finding]:
    """Report interruptions: they count in the time of whole answers, but in no step's median."""
    headline, usual = run.decode.summary["et_ms"], run.steps["et_ms"].mean()
    if headline > _DISTURBED_FACTOR * usual and not run.summary["emulated"]:
        message = (
            f"A decode step usually takes {milliseconds(usual)}, but interruptions raised the "
            f"average to {milliseconds(headline)}. So the rate of "
            f"{number(run.summary['decode_tokens_per_s'])} tokens per second is too low."
        )
        yield Finding("noisy-timing", "warning", message, "Close other programs, and run again.")


# Each rule, with the phase whose layers it reports on.
RULES: dict[Callable[[GenerationEvidence], Iterable[Finding]], str] = {
    hurt_answers: "",
    float_embedding: "",
    all_logits: "prefill",
    slow_attention: "decode",
    disturbed_steps: "decode",
}


def finding_table(run: GenerationEvidence) -> pd.DataFrame:
    """Build the findings table from the rules above and the findings of each phase."""
    modules = {
        call.id: call.module for each in run.phases.values() for call in each.measurement.calls
    }
    found = [(each, changed_text.phase_at_fault(run)) for each in changed_text.changed_text(run)]
    found += [(each, phase) for rule, phase in RULES.items() for each in rule(run)]
    rows = [
        finding.as_row() | {"phase": phase, "module": modules.get(finding.layer, "")}
        for finding, phase in found
    ]
    for phase in ("decode", "prefill"):
        reported = {row["code"] for row in rows}
        for row in run.phases[phase].findings.to_dict("records"):
            if row["code"] not in reported and not _is_replaced(run, row, reported):
                rows.append(row | {"phase": phase})
    if run.encoder is not None:
        # The encoder has layers of its own, so the decoder's findings do not stand for them.
        rows += [row | {"phase": "encoder"} for row in run.encoder.findings.to_dict("records")]
    rows.sort(key=lambda row: SEVERITIES.index(row["severity"]))
    return frame(rows, _BLANK)


def _is_replaced(run: GenerationEvidence, row: dict, reported: set[str]) -> bool:
    """Whether a rule above already reports the same problem as this phase's finding."""
    call = run.decode.calls.get(row["layer"])
    if row["code"] == "float-weights":
        return "float-embedding" in reported and bool(call and call.op == "embedding")
    if row["code"] == "fallback":
        return "slow-attention" in reported and bool(call and _is_attention(call.op))
    return False
