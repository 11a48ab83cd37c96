"""The float encoder-decoder as transformers runs it, and what its `generate` does around it."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from etprof.errors import EtprofError, stage
from etprof.model.plain_model import RUNNING
from etprof.records.generation import Tokens
from etprof.scenarios.generation import greedy, supported
from etprof.scenarios.generation.encoder_decoder.sources import Source
from etprof.scenarios.generation.float_model import GENERATE_ADVICE, FloatModel, protect

PARTS_ADVICE = "etprof.profile_pipeline, which profiles the parts of a model that export"
# The names that models give to an attention's key and value projections.
_PROJECTIONS = (("k_proj", "v_proj"), ("k", "v"))
_EACH_PROMPT_ADVICE = f"{GENERATE_ADVICE} on each prompt, for that many new tokens"


@dataclass(frozen=True)
class Opening:
    """How `generate` begins an answer to one source."""

    tokens: Tokens  # the decoder's prompt: its start token, and Whisper's language and task
    processors: Sequence[Any] = ()  # these force and suppress tokens, and apply penalties
    # If Whisper detected the language, the tokens that it chose among. That is the second token.
    languages: Sequence[int] = ()

    def chooser(self, prompt: Tokens, new_tokens: int) -> greedy.Chooser:
        """Each answer needs its own, since a logits processor may keep state."""
        chooser = greedy.Chooser(None, prompt, new_tokens)
        chooser.processors = copy.deepcopy(self.processors)
        return chooser


class FloatEncoderDecoder(FloatModel):
    """`reading` gives a copy that has encoded one source, and then steps as any decoder does."""

    encoded: Any = None  # the encoder's output

    def __init__(self, model: Any) -> None:
        self._copy_model(model)

    @property
    def takes_text(self) -> bool:
        return self.module.main_input_name == "input_ids"

    @property
    def vocabulary(self) -> int:
        """The decoder's, which may differ from the encoder's."""
        return int(self.module.get_output_embeddings().weight.shape[0])

    def name_of(self, part: nn.Module) -> str:
        return next(name for name, module in self.module.named_modules() if module is part)

    def encode(self, source: Source) -> Any:
        return self.module.get_encoder()(source.values, return_dict=True)

    def reading(self, source: Source) -> Self:
        with stage(RUNNING, "the output of the model's own tokenizer or processor, for one clip"):
            return self.with_encoded(self.encode(source))

    def with_encoded(self, encoded: Any) -> Self:
        reader = copy.copy(self)
        reader.encoded = encoded
        return reader

    def step(self, tokens: Sequence[int], cache: Any = None) -> tuple[torch.Tensor, Any]:
        result = self.module(
            decoder_input_ids=torch.tensor([list(tokens)]),
            encoder_outputs=self.encoded,
            use_cache=True,
            return_dict=True,
            **{self.cache_keyword: cache},
        )
        return result.logits[0, -1], getattr(result, self.cache_keyword, None)

    def answer(self, opening: Opening, new_tokens: int) -> Tokens:
        chooser = opening.chooser(opening.tokens, new_tokens)
        return chooser.answer(self.write, self.end_tokens)

    def find_cache_shapes(self) -> dict[str, list[Any]]:
        """For "self" and "cross", each block's key and value shapes in the model's own cache."""
        from transformers import EncoderDecoderCache

        with stage(RUNNING, GENERATE_ADVICE):
            cache = self.step([0])[1]
        name, blocks = type(self.module).__name__, len(find_cross_attentions(self.module))
        if not isinstance(cache, EncoderDecoderCache):
            cause = f"{name} does not keep its keys and values in an EncoderDecoderCache"
            raise EtprofError("Reading the model", cause, PARTS_ADVICE)
        shapes = {
            "self": _filled_shapes(cache.self_attention_cache),
            "cross": _filled_shapes(cache.cross_attention_cache),
        }
        if not blocks == len(shapes["self"]) == len(shapes["cross"]):
            cause = (
                f"{name} has {len(shapes['self'])} decoder blocks, and {blocks} cross-attention "
                "modules whose key and value projections etprof can find"
            )
            raise EtprofError("Reading the model", cause, PARTS_ADVICE)
        return shapes


def open_model(model: Any, stack: ExitStack) -> FloatEncoderDecoder:
    supported.check_encoder_decoder(model)
    protect(model, stack)
    return FloatEncoderDecoder(model)


def _filled_shapes(cache: Any) -> list[Any]:
    filled = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    return [(layer.keys.shape, layer.values.shape) for layer in filled]


def find_cross_attentions(model: nn.Module) -> dict[str, nn.Module]:
    """Each block's attention over the encoder's output, by name, in the order of the blocks."""
    return {
        name: module
        for name, module in model.named_modules()
        if supported.is_cross_attention(name) and projection_names(module)
    }


def projection_names(module: nn.Module) -> tuple[str, ...]:
    children = dict(module.named_children()).keys()
    return next((names for names in _PROJECTIONS if children >= set(names)), ())


class _GenerateStopped(Exception):
    """Stops `generate` after its setup. Returning early would break Whisper's `generate`."""


def find_opening(model: FloatEncoderDecoder, source: Source, new_tokens: int) -> Opening:
    """Let the model's own `generate` prepare an answer, and stop it before the first step."""
    found: dict[str, Any] = {}

    def stop(model: Any, input_ids: Any, logits_processor: Any, **_: Any) -> None:
        found.update(tokens=tuple(input_ids[0].tolist()), processors=logits_processor)
        raise _GenerateStopped

    def detect_language(*args: Any, **kwargs: Any) -> Any:
        found["languages"] = sorted(module.generation_config.lang_to_id.values())
        return model.module.detect_language(*args, **kwargs)

    module = copy.copy(model.module)
    module.detect_language = detect_language
    with stage(RUNNING, _EACH_PROMPT_ADVICE):
        try:
            module.generate(
                source.values, max_new_tokens=new_tokens, custom_generate=stop, **greedy.GREEDY
            )
        except _GenerateStopped:
            return Opening(**found)
    cause = f"{type(module).__name__} has a `generate` of its own, with another decoding loop"
    raise EtprofError("Reading the model", cause, PARTS_ADVICE)


def check_against_generate(
    model: FloatEncoderDecoder, source: Source, opening: Opening, new_tokens: int
) -> None:
    """Refuse a model for which `generate` does more than feed each token to the cache."""
    from transformers import GenerationMixin

    # Without a mask, `generate` would take any pad token in the text for padding.
    mask: dict[str, Any] = (
        {"attention_mask": torch.ones_like(source.values)} if source.is_text else {}
    )
    with stage(RUNNING, _EACH_PROMPT_ADVICE):
        # Whisper's own `generate` wraps this one. What it adds is in `opening`.
        result = GenerationMixin.generate(
            model.module,
            source.values,
            decoder_input_ids=torch.tensor([opening.tokens]),
            max_new_tokens=min(new_tokens, greedy.MOST_CHECKED_TOKENS),
            return_dict_in_generate=True,
            output_logits=True,
            **mask,
            **greedy.GREEDY,
        )
    greedy.compare_logits(model.reading(source), opening.tokens, result)
