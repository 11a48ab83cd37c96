"""The sentences and headline figures that open a language model's report."""

import math
from dataclasses import replace

from etprof.analysis import interface
from etprof.analysis.generation import phase
from etprof.analysis.generation.tables import GenerationTables
from etprof.analysis.tables import Tables
from etprof.analysis.words import count, listed
from etprof.records.generation import Answer
from etprof.records.measurement import HOST
from etprof.records.recipe import EMBEDDING_BITS
from etprof.views import gains, rows
from etprof.views.verdict import Figure, margin, unaccounted_remark
from etprof.views.wording import known, label, number, show

_SPEEDS = ("first_token_ms", "prefill_tokens_per_s", "decode_tokens_per_s")
_SPEEDS_WITH_ENCODER = ("answer_ms", "encoder_ms", "decode_tokens_per_s")
_COSTLIEST = 3
_MIN_PROMPTS_FOR_SPREAD = 3
_MIN_STEPS_FOR_GROWTH = 8  # with fewer decode steps, a trend in their time is just noise


def sentences(run: GenerationTables) -> dict[str, str]:
    found = {
        "Speed": _speed(run) if run.encoder is None else _speed_with_encoder(run),
        "Cost": f"{_cost(run.encoder, 'encoder run')} {_cost(run.decode, 'decode step')}".strip(),
        "Answers": answers(run),
        "Memory": _memory(run),
        "Program": applied(run),
    }
    found |= interface.describe_phases(each.measurement for each in run.phases.values())
    return {topic: text for topic, text in found.items() if text}


def search_outcome(run: GenerationTables) -> gains.Gains | None:
    """The headline of `optimize_generation`, and how sure it is. None for any other result."""
    gained = gains.of(run.decode)
    if gained is None:
        return None
    parts = [
        gained.sentence,
        "The starting point is fp32. The times are of a decode step, and from separate runs.",
    ]
    if run.recipe.format.is_quantized or run.recipe.options.get(EMBEDDING_BITS):
        parts.append(_certainty(run))
    return replace(gained, sentence=" ".join(parts))


def _certainty(run: GenerationTables) -> str:
    """The tokens of one answer are not independent, so the spread is taken over the prompts."""
    summary = run.summary
    text = (
        f"The accuracy is of {count(summary['compared_tokens'], 'token')} in the answers to "
        f"{count(summary['prompts'], 'prompt')}, which the simulation did not see."
    )
    if summary["prompts"] < _MIN_PROMPTS_FOR_SPREAD:
        return f"{text} So few cannot show how other prompts will do."
    errors = run.text[["kl", "top1_agreement"]].std() / math.sqrt(summary["prompts"])
    return (
        f"{text} Over those prompts, the standard error is {number(errors['kl'])} for the KL, and "
        f"{100 * errors['top1_agreement']:.1f} points for the agreement."
    )


def _speed(run: GenerationTables) -> str:
    summary = run.summary
    who = "The emulator" if summary["emulated"] else "ExecuTorch"
    first = show("ms", summary["first_token_ms"]) + margin(summary, "first_token")
    rate = number(summary["decode_tokens_per_s"]) + margin(run.decode.summary, "et")
    text = (
        f"{who} gives the first token after {first}, for a prompt of "
        f"{count(summary['prompt_tokens'], 'token')}, and then generates {rate} tokens per second."
    )
    if known(summary["torch_first_token_ms"]):
        where = "" if run.decode.origin == HOST else " on the host"
        text += (
            f" PyTorch eager{where}, in float, takes {show('ms', summary['torch_first_token_ms'])} "
            f"and generates {number(summary['torch_decode_tokens_per_s'])} tokens per second."
        )
    return text


def _speed_with_encoder(run: GenerationTables) -> str:
    summary = run.summary
    who = "The emulator" if summary["emulated"] else "ExecuTorch"
    encoder, prefill, decode = (show("pct", summary[f"{name}_pct"]) for name in run.phases)
    took = show("ms", summary["answer_ms"]) + margin(summary, "answer")
    text = (
        f"{who} takes {took} for a whole answer of "
        f"{count(summary['answer_tokens'], 'token')}: {encoder} in the encoder, {prefill} in "
        f"prefill and {decode} in decode."
    )
    if known(summary["torch_answer_ms"]):
        where = "" if run.decode.origin == HOST else " on the host"
        text += f" PyTorch eager{where}, in float, takes {show('ms', summary['torch_answer_ms'])}."
    return text


def growth(run: GenerationTables) -> str:
    if len(run.steps) < _MIN_STEPS_FOR_GROWTH:
        return ""
    early, late = (show("ms", run.summary[f"{end}_step_ms"]) for end in ("early", "late"))
    return f"A step takes {early} in the first quarter of these positions, and {late} in the last."


def _cost(tables: Tables | None, what: str) -> str:
    if tables is None or not rows.has_layers(tables):
        return ""
    table = rows.folded(rows.of(tables), tables.blocks)
    whole = sum(row.time for row in table if known(row.time))
    kinds = [row for row in rows.grouped(table, "layer") if row.kind == "layer" and row.time > 0]
    costliest = rows.ranked(kinds, "time")[:_COSTLIEST]
    parts = [f"{row.name} ({show('pct', 100 * row.time / whole)})" for row in costliest]
    if not parts:
        return ""
    text = f"The slowest layers in a traced {what}: {listed(parts)}."
    return text + unaccounted_remark(table, whole, what.split()[-1])


def answers(run: GenerationTables) -> str:
    summary = run.summary
    if not known(summary["kl"]):
        return ""
    same = int(run.text["first_difference"].isna().sum())
    verb = "matches" if same == 1 else "match"
    texts = f"{same} of the {len(run.text)} texts {verb} the float model's"
    if not same:
        texts = "Every text differs from the float model's"
    if len(run.text) == 1:
        texts = f"The text {'matches' if same else 'differs from'} the float model's"
    if run.encoder is not None:
        texts += f", and the word error rate is {show('error_rate', summary['word_error_rate'])}"
    return (
        f"{phase.grade(summary['kl'])} "
        f"Over {count(summary['compared_tokens'], 'token')}, the KL divergence from float is "
        f"{number(summary['kl'])} nats per token, and "
        f"{show('agreement', summary['top1_agreement'])} of the top tokens agree. {texts}."
    ).strip()


def _memory(run: GenerationTables) -> str:
    summary = run.summary
    positions = f" for {summary['max_length']:,} positions" if known(summary["max_length"]) else ""
    text = (
        f"The weights are {show('bytes', summary['weight_bytes'])}, the KV cache is "
        f"{show('bytes', summary['kv_cache_bytes'])}{positions}, and the logits are "
        f"{show('bytes', summary['logits_bytes'])}."
    )
    if summary["peak_rss_bytes"] > 0:
        text += f" At its peak the program adds {show('bytes', summary['peak_rss_bytes'])}."
    return text


def applied(run: GenerationTables) -> str:
    """Describe the optimizations that the program has, as read from the .pte itself."""
    traits, parts = run.traits, []
    if known(traits.embedding_bits):
        kind = "a float" if known(traits.embedding_bytes) else f"an int{traits.embedding_bits}"
        parts.append(f"{kind} embedding")
    parts.append("the last position's logits" if traits.last_logits else "every position's logits")
    parts.append("ExecuTorch's fast attention" if traits.fast_attention else "plain attention")
    recipe = replace(run.recipe.named(), options={})  # `parts` has the options
    if recipe.base:
        return f"It is {recipe.label}, with {listed(parts)}."
    return f"It has {listed(parts)}."


def headline(run: GenerationTables) -> list[Figure]:
    summary = run.summary

    def against(key: str, other: str, name: str) -> str:
        return f"{name}: {show(key, summary[other])}" if known(summary[other]) else ""

    speeds = {key: label(key) for key in (_SPEEDS if run.encoder is None else _SPEEDS_WITH_ENCODER)}
    pytorch = "PyTorch" if run.decode.origin == HOST else "host's PyTorch"
    remarks = {key: against(key, f"torch_{key}", pytorch) for key in speeds} | {
        "kl": "nats per token; 0 is exact",
        "perplexity": against("perplexity", "float_perplexity", "float"),
        "word_error_rate": "against the float model's text",
    }
    labels = dict(speeds)
    if run.encoder is not None:
        labels["word_error_rate"] = "Word error rate"
    labels["kl"] = "KL divergence"
    for key in ("top1_agreement", "perplexity", "pte_bytes", "peak_rss_bytes"):
        labels[key] = label(key)
    return [
        Figure(name, show(key, summary[key]), remarks.get(key, ""))
        for key, name in labels.items()
        if known(summary[key])
    ]


def difference(answer: Answer) -> str:
    if not answer.float_tokens:
        return ""
    if answer.float_tokens == answer.et_tokens:
        return f"Both generate the same {count(len(answer.et_tokens), 'token')}."
    if not answer.shared_tokens:
        return "They differ from the first token."
    return f"They differ after {count(answer.shared_tokens, 'token')}."
