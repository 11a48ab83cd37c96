"""A transformers model as one step that can be exported: tokens and a position in, logits out."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from transformers.cache_utils import Cache
from transformers.pytorch_utils import Conv1D

from etprof.analysis.accuracy.metrics import Noise
from etprof.errors import EtprofError, stage
from etprof.scenarios.generation import attention, rope
from etprof.scenarios.generation.families import experts, local_attention
from etprof.scenarios.generation.float_model import (
    ONE_PASS_ADVICE,
    SAME_DB,
    FloatModel,
    copy_in_float32,
)
from etprof.upstream import private

# Later positions need to agree less closely. Over many tokens, a mixture of experts will meet a tie
# between two experts, and rounding then decides which one runs.
_SAME_LATER_DB = 50
_CHECKED_POSITIONS, _CHECKED_STEP = 2048, 128
_WINDOWS = ("sliding_window", "attention_chunk_size")


class Decoder(torch.nn.Module):
    """It has the signature that ExecuTorch's LLM runner calls, and keeps the cache in buffers.

    The model's modules are its own children, so that layers have the names that the user knows.
    """

    def __init__(self, float_model: FloatModel, max_length: int, fast: bool, last: bool) -> None:
        super().__init__()
        model = copy_with_linears(float_model)
        rope.freeze(model)
        local_attention.remove_stored_masks(model)
        if fast:
            private.set_attention(model, attention.FAST)
        for name, child in model.named_children():
            self.add_module(name, child)
        self._forward = model.forward
        self._cache_keyword = float_model.cache_keyword
        self._keywords = {"logits_to_keep": 1} if last and float_model.keeps_last_logits else {}
        self._has_attention = [bool(shapes) for shapes in float_model.cache_shapes]
        self._state_shapes = float_model.state_shapes
        # transformers loops over the tokens to update a recurrent state, and an exported loop has a
        # fixed length. So such a model takes one token at a time.
        self.takes_one_token = float_model.is_recurrent
        self.max_length, self.is_fast, self.keeps_last = max_length, fast, last
        for block, shapes in enumerate(float_model.cache_shapes):
            for kind, (_, heads, _, size) in zip(("key", "value"), shapes):
                shape = (1, max_length, heads, size) if fast else (1, heads, max_length, size)
                self.register_buffer(f"{kind}_cache_{block}", torch.zeros(shape), persistent=False)
        for block, states in enumerate(float_model.state_shapes):
            for (kind, number), state_shape in states.items():
                name = _state_name(kind, number, block)
                self.register_buffer(name, torch.zeros(state_shape), persistent=False)

    def forward(self, tokens: torch.Tensor, input_pos: torch.Tensor) -> torch.Tensor:
        """`tokens` is (1, length), and `input_pos` holds the position of the first."""
        positions = torch.arange(tokens.shape[1]) + input_pos
        layer_kind, place = attention.PlainLayer, positions
        attending: AbstractContextManager[None] = nullcontext()
        if self.is_fast:
            start = input_pos[0].item()
            private.assume(start >= 0)
            private.assume(start < self.max_length)
            layer_kind, place = attention.FastLayer, start
            attending = attention.fast_attention(start)
        layers: list[Any] = []
        with_state = []
        for block, has_attention in enumerate(self._has_attention):
            layer = None
            if has_attention:
                keys = self.get_buffer(f"key_cache_{block}")
                layer = layer_kind(keys, self.get_buffer(f"value_cache_{block}"), place)
            if self._state_shapes[block] or not has_attention:
                first = place if self.is_fast else positions[0]
                layer = self._state_layer(block, layer, input_pos, first)
                with_state.append(layer)
            layers.append(layer)
        with attending, local_attention.masks_at(self, positions, self.max_length):
            logits = self._forward(
                input_ids=tokens,
                position_ids=positions[None],
                use_cache=True,
                return_dict=True,
                **{self._cache_keyword: Cache(layers=layers)},  # type: ignore[arg-type]
                **self._keywords,
            ).logits
        for each in with_state:
            each.store()
        return logits[:, -1:] if self.keeps_last and not self._keywords else logits

    def _state_layer(self, block: int, kv_cache: Any, input_pos: torch.Tensor, start: Any) -> Any:
        # Imported here, because older versions of transformers lack the class that it extends.
        from etprof.scenarios.generation.families import recurrent

        buffers = {
            (kind, number): self.get_buffer(_state_name(kind, number, block))
            for kind, number in self._state_shapes[block]
        }
        if kv_cache is None:
            return recurrent.StateLayer(buffers, input_pos, start)
        return recurrent.AttentionAndStateLayer(kv_cache, buffers, input_pos, start)


def _state_name(kind: str, number: int, block: int) -> str:
    return f"{kind}_{block}_{number}"


def copy_with_linears(float_model: FloatModel) -> Any:
    """A copy of the model in which every product with a weight is a Linear."""
    model = copy_in_float32(float_model.module)
    _use_linears(model)
    experts.use_linears(model)
    return model


def _use_linears(model: torch.nn.Module) -> None:
    """GPT-2's Conv1D is a Linear with its weight transposed, and no recipe would quantize it."""
    for name, module in list(model.named_modules()):
        if type(module) is Conv1D:
            linear = torch.nn.Linear(*module.weight.shape, device="meta")
            linear.weight = torch.nn.Parameter(module.weight.t().contiguous(), requires_grad=False)
            linear.bias = module.bias
            model.set_submodule(name, linear.eval())


def make_decoder(
    float_model: FloatModel, prompt: Sequence[int], max_length: int, fast: bool, last: bool
) -> tuple[Decoder, list[str]]:
    """Return a decoder that was checked against the model's own logits, and notes for the user.

    `fast` asks for ExecuTorch's attention operators, which not every model allows.
    """
    notes = experts.notes(float_model.module)
    if float_model.is_recurrent:
        notes.append(
            "The model has a recurrent state, so the program takes one token a step. Prefill is "
            "the sum of the prompt's steps, while PyTorch reads the prompt at once."
        )
    if fast:
        try:
            with stage("Using the fast attention", ""):
                import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401

                _refuse_windows(float_model, max_length)
                decoder = Decoder(float_model, max_length, True, last)
                return _checked(decoder, float_model, prompt), notes
        except EtprofError as error:
            notes.append(explain_plain_attention(error))
    with stage("Giving the model a cache of fixed size", ONE_PASS_ADVICE):
        return _checked(Decoder(float_model, max_length, False, last), float_model, prompt), notes


def explain_plain_attention(error: EtprofError) -> str:
    reason = error.cause.splitlines()[0].removeprefix("NotImplementedError: ").rstrip(".")
    return f"The model does not allow ExecuTorch's fast attention: {reason}."


def _refuse_windows(float_model: FloatModel, max_length: int) -> None:
    """The fast operator ignores attention windows, and `_checked` may be too short to notice."""
    if local_attention.find(float_model.module):
        raise NotImplementedError("it computes its local attention itself")
    for name in _WINDOWS:
        window = getattr(float_model.config, name, None)
        if window and window < max_length:
            raise NotImplementedError(f"its {name} of {window} is less than max_length")


def _checked(decoder: Decoder, float_model: FloatModel, prompt: Sequence[int]) -> Decoder:
    compare_with_model(decoder, float_model, prompt)
    for name, buffer in decoder.named_buffers(recurse=False):
        decoder.register_buffer(name, torch.zeros_like(buffer), persistent=False)
    return decoder


def compare_with_model(decoder: Any, float_model: FloatModel, prompt: Sequence[int]) -> None:
    """Compare the decoder with the model on the prompt, one more token, and then random tokens.

    The random tokens fill the cache, since a window or a change of scale shows only late.
    """
    early_steps = [prompt, prompt[:1]]
    if decoder.takes_one_token:
        early_steps = [[token] for token in (*prompt, prompt[0])]
    later_steps = _filling_steps(len(prompt) + 1, decoder.max_length, float_model.vocabulary)
    cache, length = None, 0
    for steps, least_db in ((early_steps, SAME_DB), (later_steps, _SAME_LATER_DB)):
        for tokens in steps:
            expected, cache = float_model.step(tokens, cache)
            actual = decoder.eval()(torch.tensor([list(tokens)]), torch.tensor([length]))
            length += len(tokens)
            noise = Noise()
            noise.add(expected.numpy(), actual[0, -1].numpy())
            if not noise.sqnr_db >= least_db:
                raise NotImplementedError(
                    f"it then gives other logits after {length} tokens ({noise.sqnr_db:.0f} dB)"
                )


def _filling_steps(start: int, max_length: int, vocabulary: int) -> list[Sequence[int]]:
    """Random tokens for the positions from `start` on. The last token is a step by itself."""
    count = min(max_length, _CHECKED_POSITIONS) - start
    if count <= 0:
        return []
    generator = torch.Generator().manual_seed(0)
    *tokens, last = torch.randint(vocabulary, (count,), generator=generator).tolist()
    offsets = range(0, len(tokens), _CHECKED_STEP)
    return [*(tokens[offset : offset + _CHECKED_STEP] for offset in offsets), [last]]
