"""The sentences and headline figures that open a language model's report."""

from dataclasses import replace

from etprof.analysis import interface
from etprof.analysis.generation import phase
from etprof.analysis.generation.tables import GenerationTables
from etprof.analysis.words import count, listed
from etprof.records.generation import Answer
from etprof.records.measurement import HOST
from etprof.views import rows
from etprof.views.verdict import Figure, unaccounted_remark
from etprof.views.wording import known, label, number, show

_SPEEDS = ("first_token_ms", "prefill_tokens_per_s", "decode_tokens_per_s")
_COSTLIEST = 3
_MIN_STEPS_FOR_GROWTH = 8  # with fewer decode steps, a trend in their time is just noise


def sentences(run: GenerationTables) -> dict[str, str]:
    found = {
        "Speed": _speed(run),
        "Cost": _cost(run),
        "Answers": answers(run),
        "Memory": _memory(run),
        "Program": applied(run),
    }
    if method := run.decode.measurement.method:
        found |= interface.describe(run.decode.measurement, method, brief=True)
    return {topic: text for topic, text in found.items() if text}


def _speed(run: GenerationTables) -> str:
    summary = run.summary
    who = "The emulator" if summary["emulated"] else "ExecuTorch"
    text = (
        f"{who} gives the first token after {show('ms', summary['first_token_ms'])}, for a prompt "
        f"of {count(summary['prompt_tokens'], 'token')}, and then generates "
        f"{number(summary['decode_tokens_per_s'])} tokens per second."
    )
    if known(summary["torch_first_token_ms"]):
        where = "" if run.decode.origin == HOST else " on the host"
        text += (
            f" PyTorch eager{where}, in float, takes {show('ms', summary['torch_first_token_ms'])} "
            f"and generates {number(summary['torch_decode_tokens_per_s'])} tokens per second."
        )
    return text


def growth(run: GenerationTables) -> str:
    if len(run.steps) < _MIN_STEPS_FOR_GROWTH:
        return ""
    early, late = (show("ms", run.summary[f"{end}_step_ms"]) for end in ("early", "late"))
    return f"A step takes {early} in the first quarter of these positions, and {late} in the last."


def _cost(run: GenerationTables) -> str:
    decode = run.decode
    if not rows.has_layers(decode):
        return ""
    table = rows.folded(rows.of(decode), decode.blocks)
    whole = sum(row.time for row in table if known(row.time))
    kinds = [row for row in rows.grouped(table, "layer") if row.kind == "layer" and row.time > 0]
    costliest = rows.ranked(kinds, "time")[:_COSTLIEST]
    parts = [f"{row.name} ({show('pct', 100 * row.time / whole)})" for row in costliest]
    if not parts:
        return ""
    text = f"The slowest layers in a traced decode step: {listed(parts)}."
    return text + unaccounted_remark(table, whole, "step")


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
        texts = (
            "The text matches the float model's"
            if same
            else "The text differs from the float model's"
        )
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

    speeds = {key: label(key) for key in _SPEEDS}
    pytorch = "PyTorch" if run.decode.origin == HOST else "host's PyTorch"
    remarks = {key: against(key, f"torch_{key}", pytorch) for key in speeds} | {
        "kl": "nats per token; 0 is exact",
        "perplexity": against("perplexity", "float_perplexity", "float"),
    }
    labels = speeds | {
        "kl": "KL divergence",
        "top1_agreement": "Top-1 agreement",
        "perplexity": "Perplexity",
        "pte_bytes": "Program size",
        "peak_rss_bytes": "Peak memory",
    }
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
