"""What each format does to one Linear or embedding of a language model, and what it costs."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from etprof.lowering.corrections.gptq import Rounded
from etprof.lowering.recipes import embeddings
from etprof.records.number_format import FORMATS, Format
from etprof.records.recipe import DYNAMIC_INT8, FLOAT32

INT4 = "8da4w"
_SMALLEST_INT8_SCALE = 2**-12  # the `eps` of the observers in XNNPACK's quantizer
_SMALLEST_SCALE = torch.finfo(torch.float32).eps


@dataclass
class Layer:
    """The weight of a Linear or an embedding. It is rounded once for each format."""

    weight: Tensor  # in float, after any corrections
    is_embedding: bool
    group_size: int
    round_with_gptq: Callable[[int, int], Rounded] | None = None  # takes bits and a group size
    is_kept_in_float: bool = False  # by the user's recipe
    places: list[str] = field(default_factory=list)  # the keys of `Recipe.formats` that name it
    calls: list[str] = field(default_factory=list)  # the ids of the layers that read it
    _rounded: dict[str, Rounded] = field(default_factory=dict)

    @property
    def formats(self) -> list[str]:
        """The formats that it can take, the most accurate first."""
        if self.weight.shape[1] % self.group_size:
            return [FLOAT32, DYNAMIC_INT8]
        return [FLOAT32, DYNAMIC_INT8, INT4]

    def bytes_in(self, name: str) -> float:
        """The size of the weight and its scales in a .pte."""
        number_format, count = FORMATS[name], self.weight.numel()
        assert number_format.weight_bits
        size = count * number_format.weight_bits / 8
        if number_format.scale_per == "channel":
            return size + len(self.weight) * torch.float32.itemsize
        if number_format.scale_per == "group":
            scale_type = torch.float32 if self.is_embedding else torch.bfloat16
            return size + count / self.group_size * scale_type.itemsize
        return size

    def prepare(self, name: str) -> None:
        """Round the weight for a format now. With GPTQ that takes a while."""
        if name not in self._rounded and FORMATS[name].is_quantized:
            self._rounded[name] = self._round(FORMATS[name])

    def run(self, name: str, values: Tensor, bias: Tensor | None) -> Tensor:
        """The layer's result in a format. For an embedding, `values` are the indices."""
        self.prepare(name)
        rounded = self._rounded[name]
        if not self.is_embedding:
            return functional.linear(_round_each_token(values), rounded.dequantize(), bias)
        rows = Rounded(*(part[values.flatten()] for part in rounded))
        return rows.dequantize().reshape(*values.shape, -1)

    def _round(self, number_format: Format) -> Rounded:
        bits = number_format.weight_bits
        assert bits
        if self.is_embedding:
            return Rounded(*embeddings.round_table(self.weight, bits))
        if number_format.scale_per == "channel":
            scales = (self.weight.abs().amax(1, keepdim=True) / 127.5).clamp(
                min=_SMALLEST_INT8_SCALE
            )
            return Rounded((self.weight / scales).round_().clamp_(-127, 127).to(torch.int8), scales)
        if self.round_with_gptq:
            return self.round_with_gptq(bits, self.group_size)
        return _round_to_nearest(self.weight, bits, self.group_size)


def _round_to_nearest(weight: Tensor, bits: int, group_size: int) -> Rounded:
    """Symmetric rounding in groups, as torchao does it."""
    highest = 2 ** (bits - 1) - 1
    groups = weight.unflatten(1, (-1, group_size))
    scales = (groups.abs().amax(2) / (highest + 0.5)).clamp(min=_SMALLEST_SCALE)
    integers = (groups / scales[..., None]).round_().clamp_(-highest - 1, highest)
    return Rounded(integers.flatten(1).to(torch.int8), scales)


def _round_each_token(values: Tensor) -> Tensor:
    """XNNPACK's dynamic int8 has a scale and a zero point for each token."""
    low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    low, high = low.clamp(max=0), high.clamp(min=0)
    scale = ((high - low) / 255).clamp(min=_SMALLEST_SCALE)
    lowest = (low / scale).round()
    return (values / scale).round_().clamp_(lowest, lowest + 255).mul_(scale)
