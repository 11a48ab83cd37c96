"""A language model's measurements, apart from the `Measurement` of each of its phases."""

import math
from dataclasses import dataclass, field

from etprof.records.measurement import Samples

Tokens = tuple[int, ...]

# Options of a recipe that only a language model has. Both are on unless they are set to False.
FAST_ATTENTION, LAST_LOGITS = "fast_attention", "last_logits"


@dataclass(frozen=True)
class Answer:
    """Both models' answers to one prompt. The float model's fields are empty if there is none."""

    prompt: Tokens  # for an encoder-decoder, the tokens that its decoder starts with
    et_tokens: Tokens  # the runtime's own greedy output, up to an end token
    float_tokens: Tokens = ()
    # One value for each of `float_tokens`, with both models fed the earlier ones (teacher forcing):
    et_top_tokens: Tokens = ()
    kl: Samples = ()  # KL divergence of the runtime's distribution from the float model's, in nats
    nll: Samples = ()  # the runtime's negative log-likelihood of that token
    float_nll: Samples = ()
    prompt_text: str = ""
    et_text: str = ""
    float_text: str = ""
    shared_text: str = ""  # the common start of both texts, up to the first token that differs
    # The rest is for an encoder-decoder, whose `prompt_text` describes the encoder's input.
    source_shape: tuple[int, ...] = ()
    source_fingerprint: str = ""
    encoder_only_text: str = ""  # what the float decoder writes from the runtime's encoding

    @property
    def identity(self) -> tuple[str, Tokens]:
        """What two answers to the same prompt have in common."""
        return self.source_fingerprint, self.prompt

    @property
    def shared_tokens(self) -> int:
        """The number of tokens that both models generate before they first differ."""
        pairs = list(zip(self.float_tokens, self.et_tokens))
        return next((n for n, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))


@dataclass(frozen=True)
class Trial:
    """The same program with one phase's modules in float."""

    phase: str
    modules: tuple[str, ...]
    word_error_rate: float = math.nan  # NaN if it was not built


@dataclass(frozen=True)
class Transcript:
    answers: tuple[Answer, ...]
    # For "et" and "torch": the milliseconds of each new token, in each run of the first prompt.
    token_times: dict[str, tuple[Samples, ...]]
    max_length: int | None = None  # the KV cache's capacity in tokens, if the program states it
    pieces: dict[int, str] = field(default_factory=dict)  # the text of each token in `answers`
    is_given: bool = False  # the program was built elsewhere, so no recipe can change it
    trials: tuple[Trial, ...] = ()  # made if an encoder-decoder's text differs from float
