"""Rewrites of single operators that XNNPACK refuses, into equivalent forms that it takes."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph, Node

from etprof.lowering.rewrites.editing import add_constant, arguments, is_float, redirect, value_of


def _mean_axes(node: Node) -> list[int]:
    rank = value_of(node.args[0]).ndim
    return sorted(axis % rank for axis in arguments(node)["dim"] or range(rank))


def mean_fits(node: Node) -> bool:
    """XNNPACK takes a mean only in the form of a global average pool."""
    rank, given = value_of(node.args[0]).ndim, arguments(node)
    is_global_pool = rank == 4 and _mean_axes(node) == [2, 3] and given["keepdim"]
    return rank > 0 and not is_global_pool and given["dtype"] is None


def change_mean(node: Node) -> None:
    redirect(node, pooled_mean, node.args[0], _mean_axes(node), list(value_of(node).shape))


def pooled_mean(x: Tensor, axes: list[int], shape: list[int]) -> Tensor:
    if x.ndim != 4 or axes != [2, 3]:
        others = [axis for axis in range(x.ndim) if axis not in axes]
        x = x.permute(*others, *axes).reshape(1, math.prod(shape), -1, 1)
    return x.mean((2, 3), keepdim=True).reshape(shape)


def softmax_fits(node: Node) -> bool:
    rank = value_of(node).ndim
    return rank > 0 and arguments(node)["dim"] % rank != rank - 1


def change_softmax(node: Node) -> None:
    axis, dtype = arguments(node)["dim"], value_of(node).dtype
    redirect(node, last_axis_softmax, node.args[0], axis, dtype)


def last_axis_softmax(x: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    """A softmax over the last axis of a 2-D tensor.

    XNNPACK may store a 4-D tensor channels-last, and would then normalize over the channels.
    """
    moved = x.to(dtype).transpose(axis, -1)
    rows = moved.reshape(-1, x.shape[axis]).softmax(-1)
    return rows.reshape(moved.shape).transpose(axis, -1).contiguous()


def matmul_fits(node: Node) -> bool:
    left, right = map(value_of, node.args)
    return left.ndim > 2 and left.shape[:-2] == right.shape[:-2]


def change_matmul(node: Node) -> None:
    redirect(node, batched_matmul, *node.args)


def batched_matmul(left: Tensor, right: Tensor) -> Tensor:
    product = torch.bmm(left.flatten(0, -3), right.flatten(0, -3))
    return product.reshape(*left.shape[:-1], -1)


def _factors(node: Node) -> list[float]:
    """By how much an upsampling grows the height and the width."""
    before, after = value_of(node.args[0]).shape[2:], value_of(node).shape[2:]
    return arguments(node)["scale_factors"] or [new / old for old, new in zip(before, after)]


def upsample_fits(node: Node) -> bool:
    return all(map(_repeats_each_pixel, _factors(node), value_of(node).shape[2:]))


def _repeats_each_pixel(factor: float, new_size: int) -> bool:
    """Whether PyTorch's nearest upsampling copies every pixel exactly `factor` times.

    PyTorch finds a pixel's source by multiplying its index with 1 / factor in float32. For some
    whole factors, such as 41, the product is slightly too small, and gives the previous pixel.
    """
    if factor % 1:
        return False
    indices, step = np.arange(new_size), np.float32(1 / factor)
    # Some of PyTorch's kernels multiply in float32, and others in float64.
    products = indices.astype(np.float32) * step, indices * np.float64(step)
    return all(np.array_equal(np.floor(each), indices // factor) for each in products)


def change_upsample(node: Node) -> None:
    down, across = map(int, _factors(node))
    ones = torch.ones(1, down, 1, across, 1, dtype=value_of(node).dtype)
    redirect(node, broadcast_upsample, node.args[0], add_constant(node, ones))


def broadcast_upsample(x: Tensor, ones: Tensor) -> Tensor:
    """Repeat pixels by multiplying with ones. With channels last, whole pixels are copied."""
    batch, channels, height, width = x.shape
    pixels = x.permute(0, 2, 3, 1).reshape(batch * height, 1, width, 1, channels)
    grown = (pixels * ones).reshape(batch, height * ones.shape[1], -1, channels)
    return grown.permute(0, 3, 1, 2).contiguous()


def find_powers(graph: Graph) -> list[Node]:
    """XNNPACK takes only the integer 2 as an exponent. It refuses even 2.0.

    The product that replaces the power needs no reshaping, so its shape may be dynamic.
    """
    powers = graph.find_nodes(op="call_function", target=torch.ops.aten.pow.Tensor_Scalar)
    powers = [node for node in powers if is_float(node) and is_float(node.args[0])]
    return [node for node in powers if repr(node.args[1]) in ("2.0", "3", "3.0", "4", "4.0")]


def change_powers(nodes: list[Node]) -> None:
    for node in nodes:
        redirect(node, multiplied_power, node.args[0], int(node.args[1]))


def multiplied_power(x: Tensor, exponent: int) -> Tensor:
    result = x
    for _ in range(exponent - 1):
        result = result * x
    return result
