"""Rewrites padding as slices and a `cat`, and pools in the forms that XNNPACK takes.

Otherwise ExecuTorch computes them element by element, on portable kernels.
"""

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from etprof.lowering.rewrites.editing import arguments, redirect, value_of

_WIDEST = 8  # the widest border that is rewritten, since each of its rows costs one more slice


def pad_fits(node: Node) -> bool:
    given = arguments(node)
    is_narrow = all(0 <= width <= _WIDEST for width in given["pad"])
    return given["mode"] != "constant" and is_narrow and any(given["pad"])


def change_pad(node: Node) -> None:
    given = arguments(node)
    redirect(node, sliced_pad, node.args[0], list(given["pad"]), given["mode"])


def sliced_pad(x: Tensor, widths: list[int], mode: str) -> Tensor:
    """`widths` has a pair for each axis, beginning with the last, as in `functional.pad`."""
    for number, (before, after) in enumerate(zip(widths[::2], widths[1::2])):
        if not before and not after:
            continue
        axis = x.ndim - 1 - number
        size = x.shape[axis]
        left = [_source_of(index, size, mode) for index in range(-before, 0)]
        right = [_source_of(index, size, mode) for index in range(size, size + after)]
        rows = {source: x.narrow(axis, source, 1) for source in dict.fromkeys(left + right)}
        x = torch.cat([*map(rows.__getitem__, left), x, *map(rows.__getitem__, right)], axis)
    return x


def _source_of(index: int, size: int, mode: str) -> int:
    """The row of the tensor that fills the padding at `index`."""
    if mode == "circular":
        return index % size
    if mode == "replicate":
        return 0 if index < 0 else size - 1
    return -index if index < 0 else 2 * (size - 1) - index


def pool_fits(node: Node) -> bool:
    """XNNPACK refuses a pool that counts its padding, and `ceil_mode` even if it has no effect."""
    given = arguments(node)
    if given["divisor_override"] is not None or value_of(node).ndim != 4:
        return False
    is_refused = given["ceil_mode"] or (given["count_include_pad"] and any(given["padding"]))
    return is_refused and _has_only_whole_windows(node)


def _geometry(node: Node) -> list[list[int]]:
    """The pool's window, stride and padding, each for the height and the width."""
    given = arguments(node)
    window, stride = given["kernel_size"], given["stride"] or given["kernel_size"]
    return [[sizes[0], sizes[-1]] for sizes in (window, stride, given["padding"])]


def _has_only_whole_windows(node: Node) -> bool:
    axes = zip(value_of(node.args[0]).shape[2:], *_geometry(node))
    whole = [(size + 2 * padding - window) // stride + 1 for size, window, stride, padding in axes]
    return whole == list(value_of(node).shape[2:])


def change_pool(node: Node) -> None:
    counts_padding = arguments(node)["count_include_pad"]
    redirect(node, plain_pool, node.args[0], *_geometry(node), counts_padding)


def plain_pool(
    x: Tensor, window: list[int], stride: list[int], padding: list[int], counts_padding: bool
) -> Tensor:
    """Pool in float32, as PyTorch does: in XNNPACK's float16, a window's sum can overflow."""
    wide = x.float()
    if counts_padding and any(padding):
        down, across = padding
        wide, padding = functional.pad(wide, [across, across, down, down]), [0, 0]
    return functional.avg_pool2d(wide, window, stride, padding, count_include_pad=False).to(x.dtype)


def pool_1d_fits(node: Node) -> bool:
    """XNNPACK takes a max pool only in 2-D, and only if its stride is at most its window."""
    given = arguments(node)
    skips_values = given["stride"] and given["stride"][0] > given["kernel_size"][0]
    return not given["ceil_mode"] and not skips_values


def change_pool_1d(node: Node) -> None:
    given = arguments(node)
    window, stride = given["kernel_size"], given["stride"] or given["kernel_size"]
    sizes = window, stride, given["padding"], given["dilation"]
    redirect(node, pool_as_2d, node.args[0], *(size[0] for size in sizes))


def pool_as_2d(x: Tensor, window: int, stride: int, padding: int, dilation: int) -> Tensor:
    rows = x.reshape(-1, x.shape[-2], 1, x.shape[-1])
    pooled = functional.max_pool2d(rows, (1, window), (1, stride), (0, padding), (1, dilation))
    return pooled.reshape(*x.shape[:-1], -1)
