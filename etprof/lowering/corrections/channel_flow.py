"""Follows a tensor's channels through the operators that commute with a positive scale.

Each function here answers one question: if every channel of this input were multiplied by its own
positive number, would the result's channels be multiplied by the same numbers, whatever the values?
"""

import math
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from etprof.lowering.rewrites import editing
from etprof.model import graph


class Channels(NamedTuple):
    """Where a tensor's channels are. Channels with the same id must get the same scale."""

    axis: int  # counted from the end, as -1 or -3, so that broadcasting leaves it the same
    ids: Tensor


def aten_name(node: Node) -> str:
    """The name of an ATen operator, such as "relu" for `relu_`. Any other node has ""."""
    namespace, _, rest = graph.target(node).partition(".")
    if node.op != "call_function" or namespace != "aten" or "out" in node.kwargs:
        return ""
    return rest.partition(".")[0].removesuffix("_")


def shape(node: Node) -> Any:
    return editing.value_of(node).shape


def follow(node: Node, channels: Channels) -> Channels | None:
    """The result's channels, given those of the first argument. None if that is not certain."""
    rule = _RULES.get(aten_name(node))
    return rule(node, channels) if rule else None


def split(node: Node, channels: Channels) -> dict[Node, Channels] | None:
    """The channels of each piece of a split. None if the node is no split of a known size."""
    if aten_name(node) not in ("split", "split_with_sizes", "chunk"):
        return None
    if any(user.target is not operator.getitem for user in node.users):
        return None
    if _from_end(editing.arguments(node)["dim"], node.args[0]) != channels.axis:
        return dict.fromkeys(node.users, channels)
    sizes = [piece.shape[channels.axis] for piece in editing.value_of(node)]
    if not all(isinstance(size, int) for size in sizes):
        return None
    pieces = channels.ids.split(sizes)
    return {user: Channels(channels.axis, pieces[user.args[1]]) for user in node.users}


def _from_end(axis: int, source: Node) -> int:
    return axis if axis < 0 else axis - len(shape(source))


def _unchanged(_node: Node, channels: Channels) -> Channels:
    return channels


def _cast(node: Node, channels: Channels) -> Channels | None:
    return channels if editing.value_of(node).dtype == torch.float32 else None


def _over_last_axes(count: int) -> Callable[[Node, Channels], Channels | None]:
    """A pool or an upsampling, which mixes values only along the last `count` axes."""
    return lambda _node, channels: channels if channels.axis < -count else None


def _pad(node: Node, channels: Channels) -> Channels | None:
    given = editing.arguments(node)
    padded_axes = len(given["pad"]) // 2
    return channels if channels.axis < -padded_axes and not given["value"] else None


def _reduce(node: Node, channels: Channels) -> Channels | None:
    given = editing.arguments(node)
    if not given.get("dim") or given.get("dtype"):
        return None
    reduced = {_from_end(axis, node.args[0]) for axis in given["dim"]}
    return _without(reduced, channels, given["keepdim"])


def _select(node: Node, channels: Channels) -> Channels | None:
    return _without({_from_end(node.args[1], node.args[0])}, channels, keeps_axes=False)


def _without(axes: Collection[int], channels: Channels, keeps_axes: bool) -> Channels | None:
    if channels.axis in axes:
        return None
    if keeps_axes:
        return channels
    removed_after = sum(axis > channels.axis for axis in axes)
    return Channels(channels.axis + removed_after, channels.ids)


def _slice(node: Node, channels: Channels) -> Channels | None:
    given = editing.arguments(node)
    if _from_end(given["dim"], node.args[0]) != channels.axis:
        return channels
    bounds = given["start"], given["end"], given["step"]
    if any(isinstance(bound, Node) for bound in bounds):
        return None
    return Channels(channels.axis, channels.ids[slice(*bounds)])


def _permute(node: Node, channels: Channels) -> Channels:
    order = [_from_end(axis, node) for axis in node.args[1]]
    return Channels(order.index(channels.axis) - len(order), channels.ids)


def _transpose(node: Node, channels: Channels) -> Channels:
    first, second = (_from_end(axis, node) for axis in node.args[1:3])
    swapped = {first: second, second: first}
    return Channels(swapped.get(channels.axis, channels.axis), channels.ids)


def _reshape(node: Node, channels: Channels) -> Channels | None:
    """The channels must stay one axis. It may take in later axes, as `flatten` does."""
    if not editing.is_float(node) or graph.target(node) == "aten.view.dtype":
        return None
    count, new_shape = len(channels.ids), shape(node)
    values_per_row = math.prod(shape(node.args[0])[channels.axis :])
    for axis in range(-1, -len(new_shape) - 1, -1):
        size = new_shape[axis]
        if not isinstance(size, int) or size % count:
            continue
        if statically_known_true(math.prod(new_shape[axis:]) == values_per_row):
            return Channels(axis, channels.ids.repeat_interleave(size // count))
    return None


_RULES: dict[str, Callable[[Node, Channels], Channels | None]] = {
    **dict.fromkeys(["relu", "leaky_relu", "prelu", "neg", "abs"], _unchanged),
    **dict.fromkeys(["clone", "contiguous", "alias", "detach"], _unchanged),
    **dict.fromkeys(["dropout", "feature_dropout"], _unchanged),
    **dict.fromkeys(["view", "reshape", "flatten", "squeeze", "unsqueeze"], _reshape),
    **dict.fromkeys(["mean", "sum", "amax"], _reduce),
    **{
        f"{pool}{count}d": _over_last_axes(count)
        for pool in ("max_pool", "avg_pool", "adaptive_avg_pool", "upsample_nearest")
        for count in (1, 2, 3)
    },
    "upsample_linear1d": _over_last_axes(1),
    "upsample_bilinear2d": _over_last_axes(2),
    "upsample_bicubic2d": _over_last_axes(2),
    "to": _cast,
    "pad": _pad,
    "select": _select,
    "slice": _slice,
    "permute": _permute,
    "transpose": _transpose,
}
