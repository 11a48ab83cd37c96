"""Padding as slices and a `cat`, and a padded average pool as two steps.

ExecuTorch computes these element by element on portable kernels. XNNPACK takes the parts.
"""

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from etprof.capture.rewrites.editing import arguments, calls_of, redirect, value_of

aten = torch.ops.aten
_WIDEST = 8  # each row of a border is one more slice


def find_pads(graph: Graph) -> list[Node]:
    found = []
    for node in calls_of(graph, aten.pad.default):
        given = arguments(node)
        is_narrow = all(0 <= width <= _WIDEST for width in given["pad"])
        if given["mode"] != "constant" and is_narrow and any(given["pad"]):
            found.append(node)
    return found


def change_pads(nodes: list[Node]) -> None:
    for node in nodes:
        given = arguments(node)
        redirect(node, sliced_pad, node.args[0], list(given["pad"]), given["mode"])


def sliced_pad(x: Tensor, widths: list[int], mode: str) -> Tensor:
    """`widths` has a pair for each axis, beginning with the last, as in `functional.pad`."""
    for number, (before, after) in enumerate(zip(widths[::2], widths[1::2])):
        if not before and not after:
            continue
        axis = x.ndim - 1 - number
        size = x.shape[axis]
        left = [_source_of(place, size, mode) for place in range(-before, 0)]
        right = [_source_of(place, size, mode) for place in range(size, size + after)]
        rows = {source: x.narrow(axis, source, 1) for source in dict.fromkeys(left + right)}
        x = torch.cat([*map(rows.__getitem__, left), x, *map(rows.__getitem__, right)], axis)
    return x


def _source_of(place: int, size: int, mode: str) -> int:
    """Which row of the tensor a place outside it is filled from."""
    if mode == "circular":
        return place % size
    if mode == "replicate":
        return 0 if place < 0 else size - 1
    return -place if place < 0 else 2 * (size - 1) - place


def find_pools(graph: Graph) -> list[Node]:
    """XNNPACK leaves the padding out of an average, where PyTorch by default counts it as zeros."""
    found = []
    for node in calls_of(graph, aten.avg_pool2d.default):
        given = arguments(node)
        counts_padding = given["count_include_pad"] and any(given["padding"])
        is_usual = not given["ceil_mode"] and given["divisor_override"] is None
        if counts_padding and is_usual and value_of(node).ndim == 4:
            found.append(node)
    return found


def change_pools(nodes: list[Node]) -> None:
    for node in nodes:
        given = arguments(node)
        window, padding = _pair(given["kernel_size"]), _pair(given["padding"])
        redirect(node, padded_pool, node.args[0], window, _pair(given["stride"] or window), padding)


def _pair(sizes: list[int]) -> list[int]:
    return [sizes[0], sizes[-1]]


def padded_pool(x: Tensor, window: list[int], stride: list[int], padding: list[int]) -> Tensor:
    down, across = padding
    return functional.avg_pool2d(functional.pad(x, [across, across, down, down]), window, stride)
