"""`equalize`: evens out channels between the layers that write them and those that read them.

All channels of an int8 tensor share one scale, so one wide channel rounds the others to zero.
Dividing it in the writer and multiplying it back in the readers leaves the function as it was.
That moves some unevenness into the readers' weights, so each channel's scale is the geometric mean
of what would suit the activations and what would suit the weights, as in SmoothQuant.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from etprof.lowering.corrections.channel_map import PINNED, ChannelMap, Scaled
from etprof.lowering.corrections.float_graph import FloatGraph
from etprof.model.inputs import Batch

# A channel that a ReLU silenced during calibration may be active on other data. So it counts as
# reaching at least this share of the magnitude that it had before the ReLU.
_SHARE_BEFORE_ACTIVATION = 0.25
_USUAL_PEAK = 5  # as a multiple of the fourth root of the mean fourth power
_CHANCE = 0.001  # how often a channel may look narrower than it is
_LARGEST_SCALE = 1e6


def apply(float_graph: FloatGraph, batches: Iterable[Batch]) -> bool:
    """Scale the channels that can be scaled, and return whether there were any."""
    channels = ChannelMap(float_graph)
    classes = channels.classes()
    if not any((classes[each.ids] != PINNED).any() for each in channels.multiplied):
        return False
    sizes = _measure_sizes(float_graph, channels, classes, batches)
    scales = _choose_scales(float_graph, channels, classes, sizes)
    for scaled in channels.divided:
        _multiply(float_graph, scaled, 1 / scales[classes[scaled.ids]])
    for scaled in channels.multiplied:
        _multiply(float_graph, scaled, scales[classes[scaled.ids]])
    return bool((scales != 1).any())


def _measure_sizes(
    float_graph: FloatGraph, channels: ChannelMap, classes: Tensor, batches: Iterable[Batch]
) -> Tensor:
    """How wide each class of channels is on the calibration data, in its widest tensor."""
    shares = dict.fromkeys(channels.written, _SHARE_BEFORE_ACTIVATION)
    shares |= dict.fromkeys(channels.read, 1.0)
    widths = {node: _Width(len(channels.tensors[node].ids)) for node in shares}

    def visit(node: Node, value: Any) -> Any:
        if node in widths and value.numel():
            widths[node].add(value.movedim(channels.tensors[node].axis, 0))
        return value

    float_graph.run(batches, visit)
    sizes = torch.zeros(int(classes.max()) + 1)
    for node, width in widths.items():
        own = classes[channels.tensors[node].ids]
        sizes.scatter_reduce_(0, own, width.result() * shares[node], "amax")
    return sizes


class _Width:
    """The fourth root of each channel's mean fourth power, unless its peak is far above that.

    The peak alone is too noisy. If all channels were scaled to the same peak on the calibration
    data, many of them would pass it on other data, and be clipped.
    """

    def __init__(self, channels: int) -> None:
        self._powers = torch.zeros(channels, dtype=torch.float64)
        self._peaks = torch.zeros(channels)
        self._count = 0

    def add(self, channels_first: Tensor) -> None:
        magnitudes = channels_first.reshape(len(self._peaks), -1).abs().nan_to_num_(0.0, 0.0)
        self._powers += magnitudes.double().square_().square_().sum(1)
        self._peaks = torch.maximum(self._peaks, magnitudes.amax(1))
        self._count += magnitudes.shape[1]

    def result(self) -> Tensor:
        typical = (self._powers / max(self._count, 1)).pow(0.25).float()
        widths = torch.maximum(typical, self._peaks / _USUAL_PEAK)
        # A few values can all be small by chance. So widen a narrow channel, up to the median.
        allowance = _CHANCE ** (-1 / max(self._count, 1))
        return torch.maximum(widths, (widths * allowance).clamp(max=widths.median()))


def _choose_scales(
    float_graph: FloatGraph, channels: ChannelMap, classes: Tensor, sizes: Tensor
) -> Tensor:
    """What to divide each class of channels by."""
    importance = torch.zeros_like(sizes)
    for reader in channels.multiplied:
        own = classes[reader.ids]
        found = _importance(float_graph.weight(reader.weight), reader, sizes[own])
        importance.scatter_reduce_(0, own, found, "amax")

    # Afterwards a channel's size is the square root of its importance, times a common factor.
    scales = sizes / importance.sqrt()
    is_free = scales.isfinite() & (scales > 0)
    is_free[PINNED] = False
    scales = _keep_typical_range(scales, is_free, channels, classes)
    return torch.where(is_free, scales, 1.0).clamp(1 / _LARGEST_SCALE, _LARGEST_SCALE)


def _importance(weight: Tensor, reader: Scaled, sizes: Tensor) -> Tensor:
    """How much each input channel adds to the reader's outputs. Scaling does not change this."""
    if weight.ndim == 1:
        return torch.ones_like(sizes)
    rows = weight.transpose(0, 1) if reader.axis == 0 else weight
    norms = rows.reshape(*rows.shape[:2], -1).norm(dim=2)
    added = norms.unflatten(0, (reader.groups, -1)) * sizes.reshape(reader.groups, 1, -1)
    # Each output channel has its own weight scale, so only the proportions within a row count.
    mean_of_row = added.square().mean(2, keepdim=True).sqrt()
    shares = (added / mean_of_row).nan_to_num(0.0, 0.0)
    return shares.square().mean(1).sqrt().flatten()


def _keep_typical_range(
    scales: Tensor, is_free: Tensor, channels: ChannelMap, classes: Tensor
) -> Tensor:
    """Choose the common factor so that a typical channel of each reader keeps its range.

    Channels that meet in a tensor share a factor. They then stay in proportion to each other, and
    to any pinned channels beside them.
    """
    family = torch.arange(len(scales))
    for reader in channels.multiplied:
        own = classes[reader.ids]
        if len(own := own[is_free[own]]):
            family[torch.isin(family, family[own])] = int(family[own].min())
    scales = scales.clone()
    for number in family[is_free].unique():
        members = is_free & (family == number)
        scales[members] /= scales[members].median()
    return scales


def _multiply(float_graph: FloatGraph, scaled: Scaled, factors: Tensor) -> None:
    if (factors == 1).all():
        return
    weight = float_graph.weight(scaled.weight)
    shape = [1] * weight.ndim
    shape[scaled.axis] = -1
    if scaled.groups > 1:
        rows_per_group = len(weight) // scaled.groups
        factors = factors.reshape(scaled.groups, -1).repeat_interleave(rows_per_group, 0)
        shape[0] = len(weight)
    float_graph.replace(scaled.weight, weight * factors.reshape(shape))
