"""The float model as transformers runs it, with its own attention and its own cache."""

import copy
import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from etprof.errors import EtprofError, stage
from etprof.model import state
from etprof.model.plain_model import RUNNING
from etprof.scenarios.generation import supported
from etprof.upstream import quiet

SAME_DB = 70  # float32 models that only sum in another order agree better than this
ONE_PASS_ADVICE = (
    "etprof.profile(model, token_ids, {'use_cache': False}), which profiles one pass with no cache"
)
GENERATE_ADVICE = "check that model.generate works"
_READING = "Reading the model"
# The attributes in which a block's cache keeps any state other than keys and values.
_RECURRENT = "recurrent_states"
_STATE_KINDS = ("conv_states", _RECURRENT)
_CACHE_KEYWORDS = ("cache", "past_key_values")  # transformers renamed it

StateShapes = dict[tuple[str, int], torch.Size]  # by the attribute's name and the state's number


class FloatModel:
    """A float32 copy of the user's model, in eval mode. Weights are shared where possible."""

    def __init__(self, model: Any) -> None:
        self._copy_model(model)
        self.cache_shapes, self.state_shapes = self._find_cache_shapes()

    def _copy_model(self, model: Any) -> None:
        self.title = str(model.name_or_path).rstrip("/").rpartition("/")[2] or type(model).__name__
        self.notes = []
        if model.dtype != torch.float32:
            self.notes.append(
                f"The model is in {str(model.dtype).removeprefix('torch.')}. A float32 copy was "
                "profiled, and is what 'float' means here."
            )
        with stage(_READING, "a model whose weights are loaded, and that copy.deepcopy can copy"):
            self.module = copy_in_float32(model).eval()
        parameters = inspect.signature(model.forward).parameters
        self.cache_keyword = next((name for name in _CACHE_KEYWORDS if name in parameters), "")
        self.keeps_last_logits = "logits_to_keep" in parameters

    @property
    def config(self) -> Any:
        return self.module.config.get_text_config()

    @property
    def vocabulary(self) -> int:
        return int(self.module.get_input_embeddings().weight.shape[0])

    @property
    def positions(self) -> float:
        """The most positions that the decoder has. Whisper has its own name for that."""
        names = ("max_position_embeddings", "max_target_positions")
        return next(filter(None, (getattr(self.config, name, None) for name in names)), math.inf)

    @property
    def end_tokens(self) -> list[int]:
        ends = getattr(getattr(self.module, "generation_config", None), "eos_token_id", None)
        return [] if ends is None else np.atleast_1d(ends).tolist()

    @property
    def is_recurrent(self) -> bool:
        return any(kind == _RECURRENT for shapes in self.state_shapes for kind, _ in shapes)

    def step(self, tokens: Sequence[int], cache: Any = None) -> tuple[torch.Tensor, Any]:
        """Return the logits of the next token, and the cache with `tokens` added."""
        keywords = {self.cache_keyword: cache, "use_cache": True}
        if self.keeps_last_logits:
            keywords["logits_to_keep"] = 1
        result = self.module(input_ids=torch.tensor([list(tokens)]), return_dict=True, **keywords)
        return result.logits[0, -1], getattr(result, self.cache_keyword, None)

    def write(self, prompt: Sequence[int], fed: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield the logits of each new token. The caller appends the one it chooses to `fed`."""
        tokens, cache = prompt, None
        while True:
            with stage(RUNNING, GENERATE_ADVICE):
                logits, cache = self.step(tokens, cache)
            yield logits.numpy()
            tokens = fed[-1:]

    def _find_cache_shapes(self) -> tuple[list[tuple[torch.Size, ...]], list[StateShapes]]:
        """Each block's key and value shapes after one token, and the shapes of its other state.

        Keys and values are (batch, heads, tokens, size). A block without attention has neither.
        """
        layers: list[Any] = []
        if self.cache_keyword:
            with stage(RUNNING, GENERATE_ADVICE):
                layers = list(getattr(self.step([0])[1], "layers", []))
        while layers and not _attention_shapes(layers[-1]) and not _state_shapes(layers[-1]):
            layers.pop()  # the user removed blocks that the configuration still counts
        shapes = [_attention_shapes(each) for each in layers]
        if not any(shapes) or any(len(keys) != 4 for keys, _ in filter(None, shapes)):
            name = type(self.module).__name__
            cause = f"{name} does not keep a KV cache in any block, or does not return that cache"
            raise EtprofError(_READING, cause, ONE_PASS_ADVICE)
        return shapes, [_state_shapes(each) for each in layers]


def open_model(model: Any, stack: ExitStack) -> FloatModel:
    supported.check_model(model)
    protect(model, stack)
    return FloatModel(model)


def protect(model: Any, stack: ExitStack) -> None:
    """Running a copy could write to a weight that it shares. Closing `stack` undoes that."""
    stack.enter_context(state.preserved(model))
    stack.enter_context(quiet.native_lines(quiet.ATTENTION_LOG))


def _attention_shapes(cache_layer: Any) -> tuple[torch.Size, ...]:
    if not torch.is_tensor(getattr(cache_layer, "keys", None)):
        return ()
    return cache_layer.keys.shape, cache_layer.values.shape


def _state_shapes(cache_layer: Any) -> StateShapes:
    shapes = {}
    for kind in _STATE_KINDS:
        for number, value in getattr(cache_layer, kind, {}).items():
            if value is not None:
                shapes[kind, number] = value.shape
    return shapes


def copy_in_float32(model: torch.nn.Module) -> Any:
    """A weight that is on the CPU and in float32 already is shared, and not copied."""
    converted = {}
    for tensor in (*model.parameters(), *model.buffers()):
        value = tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)
        if isinstance(tensor, torch.nn.Parameter):
            value = torch.nn.Parameter(value, requires_grad=False)
        converted[id(tensor)] = value
    return copy.deepcopy(model, converted)
