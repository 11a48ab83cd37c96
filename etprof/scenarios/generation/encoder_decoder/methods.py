"""An encoder-decoder as two modules that can be exported, one for each method of the program.

`Encoder` reads a source, and writes each block's cross-attention keys and values to buffers.
`Decoder` reads those buffers at every step, so they are computed once for an answer.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, EncoderDecoderCache

from etprof.errors import EtprofError, stage
from etprof.records.generation import Tokens
from etprof.scenarios.generation import decoder
from etprof.scenarios.generation.attention import FastLayer, PlainLayer
from etprof.scenarios.generation.encoder_decoder import attention
from etprof.scenarios.generation.encoder_decoder.float_model import (
    PARTS_ADVICE,
    FloatEncoderDecoder,
    find_cross_attentions,
    projection_names,
)
from etprof.scenarios.generation.encoder_decoder.sources import Source
from etprof.scenarios.generation.float_model import copy_in_float32
from etprof.upstream import private

_States = tuple[Any, Any, Any]  # an attention's queries, keys and values
_KINDS = ("key", "value")


class _Method(nn.Module):
    """The model's modules are its own children, so layers have the names that the user knows."""

    def __init__(self, model: Any, buffers: dict[str, Tensor], is_fast: bool) -> None:
        super().__init__()
        for name, child in model.named_children():
            self.add_module(name, child)
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)
        self.is_fast = is_fast
        self._cross_attentions = list(find_cross_attentions(model).values())
        self._blocks = range(len(self._cross_attentions))
        self._get_encoder, self._forward = model.get_encoder, model.forward

    def _cache(self, side: str, block: int) -> list[Tensor]:
        """One block's keys and values. `side` is "self" or "cross"."""
        return [getattr(self, f"{side}_{kind}_cache_{block}") for kind in _KINDS]


class Encoder(_Method):
    def forward(self, source: Tensor) -> Tensor:
        with attention.registered(self._attend):
            hidden = self._get_encoder()(source, return_dict=True).last_hidden_state
        length = hidden.shape[1]
        self.get_buffer("source_length").fill_(length)
        for block, module in enumerate(self._cross_attentions):
            for name, cache in zip(projection_names(module), self._cache("cross", block)):
                states = getattr(module, name)(hidden).view(1, length, -1, cache.shape[-1])
                if self.is_fast:
                    torch.ops.llama.update_cache(states, cache, 0)
                else:
                    cache.index_copy_(2, torch.arange(length), states.transpose(1, 2))
        return hidden

    def _attend(self, module: Any, query: Any, keys: Any, values: Any, **more: Any) -> Any:
        if self.is_fast:
            keys, values = attention.by_position(keys), attention.by_position(values)
            return attention.fast(query, keys, values, **more)
        return attention.plain(module, query, keys, values, None, **more)


class Decoder(_Method):
    takes_one_token = False  # it is exported for one token, but can be checked on several
    max_length: int
    cache_keyword: str
    encoded: Any  # stands in for the encoder's output, which cross-attention no longer reads

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        """`tokens` is (1, length), and `input_pos` holds the position of the first."""
        step = (
            _FastStep(self, tokens, input_pos) if self.is_fast else _Step(self, tokens, input_pos)
        )
        own: list[Any] = [step.cache_layer(*self._cache("self", n)) for n in self._blocks]
        source: list[Any] = [_SourceLayer(self._cache("cross", n), step) for n in self._blocks]

        def attend(module: Any, query: Any, keys: Any, values: Any, **more: Any) -> Any:
            states = query, keys, values
            if any(module is each for each in self._cross_attentions):
                return step.attend_to_source(module, states, **more)
            return step.attend_to_answer(module, states, **more)

        cache = EncoderDecoderCache(Cache(layers=own), Cache(layers=source))
        with attention.registered(attend):
            return self._forward(
                decoder_input_ids=tokens,
                encoder_outputs=self.encoded,
                use_cache=True,
                return_dict=True,
                **{self.cache_keyword: cache},
            ).logits

    @property
    def source_positions(self) -> int:
        """The size of the source's cache. Its last position is spare, and is always masked."""
        return int(self._cache("cross", 0)[0].shape[1 if self.is_fast else 2])


class _Step:
    """One step of the decoder, with PyTorch's attention."""

    def __init__(self, method: Decoder, tokens: Tensor, input_pos: Tensor) -> None:
        self._max_length, self._count, self._start = method.max_length, tokens.shape[1], input_pos
        self._spare = method.source_positions - 1
        # The clamp writes to the buffer, so it is not taken for a constant. See `_SourceLayer`.
        length = method.get_buffer("source_length").clamp_(min=1)
        self._is_source = torch.arange(method.source_positions, dtype=length.dtype)[None] < length

    @cached_property
    def _positions(self) -> Tensor:
        return torch.arange(self._count) + self._start

    @cached_property
    def _is_written(self) -> Tensor:
        return torch.arange(self._max_length)[None] <= self._positions[:, None]

    def cache_layer(self, keys: Tensor, values: Tensor) -> PlainLayer:
        return PlainLayer(keys, values, self._positions)

    def write_spare_position(self, cache: Tensor) -> Tensor:
        _, heads, _, size = cache.shape
        return cache.index_copy_(2, torch.full((1,), self._spare), torch.ones(1, heads, 1, size))

    def attend_to_answer(self, module: Any, states: _States, **more: Any) -> Any:
        return attention.plain(module, *states, self._is_written, **more)

    def attend_to_source(self, module: Any, states: _States, **more: Any) -> Any:
        return attention.plain(module, *states, self._is_source, **more)


class _FastStep(_Step):
    """One step of the decoder, with ExecuTorch's operators for attention and cache writes."""

    def __init__(self, method: Decoder, tokens: Tensor, input_pos: Tensor) -> None:
        super().__init__(method, tokens, input_pos)
        self._first = input_pos[0].item()
        private.assume(self._first >= 0)
        private.assume(self._first < method.max_length)
        self._source_mask = torch.where(self._is_source, 0.0, -torch.inf).repeat(self._count, 1)

    def cache_layer(self, keys: Tensor, values: Tensor) -> PlainLayer:
        return FastLayer(keys, values, self._first)

    def write_spare_position(self, cache: Tensor) -> Tensor:
        _, _, heads, size = cache.shape
        torch.ops.llama.update_cache(torch.ones(1, 1, heads, size), cache, self._spare)
        return cache

    def attend_to_answer(self, module: Any, states: _States, **more: Any) -> Any:
        return attention.fast(*states, start=self._first, **more)

    def attend_to_source(self, module: Any, states: _States, **more: Any) -> Any:
        return attention.fast(*states, mask=self._source_mask, **more)


class _SourceLayer:
    """One block's cross-attention keys and values, which the encoder has written.

    Quantizers and delegates take a buffer that a method never writes for a constant. So each step
    writes to a spare position. That happens when the attention reads the buffer, so that the cost
    is counted under that module.
    """

    def __init__(self, caches: Sequence[Tensor], step: _Step) -> None:
        self._caches, self._step = caches, step

    @cached_property
    def keys(self) -> Tensor:
        return self._step.write_spare_position(self._caches[0])

    @cached_property
    def values(self) -> Tensor:
        return self._step.write_spare_position(self._caches[1])

    def get_seq_length(self) -> int:
        """Any length but 0 tells transformers that the keys and values are there."""
        return 1

    def update(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("its cross-attention does not reuse cached keys and values")


def make_methods(
    reader: FloatEncoderDecoder,
    source: Source,
    prompt: Tokens,
    max_length: int,
    source_length: int,
    fast: bool,
) -> tuple[Encoder, Decoder, list[str]]:
    """Return both modules, checked against the model's own logits, and notes for the user.

    `reader` has read `source`. `source_length` is the most positions that the encoder will give.
    """
    shapes = reader.find_cache_shapes()

    def make(is_fast: bool) -> tuple[Encoder, Decoder]:
        lengths = {"self": max_length, "cross": source_length + 1}
        buffers = _make_buffers(shapes, lengths, is_fast)
        model = _exportable_copy(reader.module)
        shared = {name: each for name, each in buffers.items() if not name.startswith("self_")}
        first, second = Encoder(model, shared, is_fast), Decoder(model, buffers, is_fast)
        second.max_length, second.cache_keyword = max_length, reader.cache_keyword
        unread = torch.zeros_like(reader.encoded.last_hidden_state[:, :1])
        second.encoded = type(reader.encoded)(last_hidden_state=unread)
        first.eval()(source.values)
        decoder.compare_with_model(second.eval(), reader, prompt)
        for buffer in buffers.values():
            buffer.zero_()
        return first, second

    notes = []
    if fast:
        try:
            with stage("Using the fast attention", ""):
                import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401

                return *make(True), []
        except EtprofError as error:
            notes.append(decoder.explain_plain_attention(error))
    with stage("Giving the model a cache of fixed size", PARTS_ADVICE):
        return *make(False), notes


def _make_buffers(
    shapes: dict[str, list[Any]], lengths: dict[str, int], is_fast: bool
) -> dict[str, Tensor]:
    # The length is a float, since loading a method would reset an integer buffer.
    buffers = {"source_length": torch.zeros(1)}
    for side, length in lengths.items():
        for block, block_shapes in enumerate(shapes[side]):
            for kind, (_, heads, _, size) in zip(_KINDS, block_shapes):
                shape = (1, length, heads, size) if is_fast else (1, heads, length, size)
                buffers[f"{side}_{kind}_cache_{block}"] = torch.zeros(shape)
    return buffers


def _exportable_copy(model: nn.Module) -> Any:
    copy = copy_in_float32(model)
    for module in copy.modules():
        if isinstance(module, PreTrainedModel):  # T5's halves each have their own configuration
            private.set_attention(module, attention.NAME)
        if hasattr(module, "head_dim_padding"):
            # Moonshine pads its heads with zeros for GPU kernels, which would copy the whole cache.
            module.head_dim_padding = 0
    return copy
