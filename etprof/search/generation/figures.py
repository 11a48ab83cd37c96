"""The figures of a language model's `summary` that a goal can limit. It needs no torch."""

from dataclasses import replace

from etprof.records.goal import MEMORY, SIZE, TIME, Goal

KL, AGREEMENT = "kl", "top1_agreement"
ACCURACY = (KL, AGREEMENT)
# Each of the other figures, with the cost that a search lowers to meet a limit on it.
COSTS = {
    **dict.fromkeys(["decode_tokens_per_s", "prefill_tokens_per_s", "first_token_ms"], TIME),
    **dict.fromkeys(["pte_bytes", "weight_bytes"], SIZE),
    "peak_rss_bytes": MEMORY,
}


def on_accuracy(goal: Goal) -> Goal:
    """The goal with only its upper limit on the KL and its lower limit on the agreement."""
    at_least = {name: bound for name, bound in goal.at_least.items() if name == AGREEMENT}
    at_most = {name: bound for name, bound in goal.at_most.items() if name == KL}
    return replace(goal, at_least=at_least, at_most=at_most)


def loss(name: str, value: float) -> float:
    """An accuracy figure as a loss, which is 0 for the float model and grows with the error."""
    return 1 - value if name == AGREEMENT else value
