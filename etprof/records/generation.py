"""What was measured of a language model, beyond the `Measurement` of each of its two phases."""

from dataclasses import dataclass, field

from etprof.records.measurement import Samples

Tokens = tuple[int, ...]

# Options of a recipe that only a language model has. Both are on unless they are set to False.
FAST_ATTENTION, LAST_LOGITS = "fast_attention", "last_logits"


@dataclass(frozen=True)
class Answer:
    """What both sides make of one prompt. Without a float model, its fields are empty."""

    prompt: Tokens
    et_tokens: Tokens  # what the runtime writes by itself, greedily, up to an end token
    float_tokens: Tokens = ()
    # For each of `float_tokens`, with both sides fed those before it:
    et_top_tokens: Tokens = ()
    kl: Samples = ()  # of the runtime's distribution from the float model's, in nats
    nll: Samples = ()  # minus the log of the probability that the runtime gives that token
    float_nll: Samples = ()
    prompt_text: str = ""
    et_text: str = ""
    float_text: str = ""
    shared_text: str = ""  # with which both texts start, up to the first token that differs

    @property
    def shared_tokens(self) -> int:
        """How many tokens both sides write alike, before the first that differs."""
        pairs = list(zip(self.float_tokens, self.et_tokens))
        return next((n for n, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))


@dataclass(frozen=True)
class Transcript:
    answers: tuple[Answer, ...]
    # By side, "et" or "torch", each new token's milliseconds in each run of the first prompt.
    token_times: dict[str, tuple[Samples, ...]]
    max_length: int | None = None  # the positions that the cache holds, if the program says
    pieces: dict[int, str] = field(default_factory=dict)  # the text of each token in `answers`
    is_given: bool = False  # the program was built elsewhere, so no recipe can change it
