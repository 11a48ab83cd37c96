"""Other forms of single operators, which XNNPACK takes where it refuses the usual one."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph, Node

from etprof.lowering.rewrites.editing import (
    add_constant,
    arguments,
    calls_of,
    is_float,
    redirect,
    value_of,
)

aten = torch.ops.aten


def _mean_axes(node: Node) -> list[int]:
    rank = value_of(node.args[0]).ndim
    return sorted(axis % rank for axis in arguments(node)["dim"] or range(rank))


def find_means(graph: Graph) -> list[Node]:
    found = []
    for node in calls_of(graph, aten.mean.dim):
        rank, given = value_of(node.args[0]).ndim, arguments(node)
        is_taken = rank == 4 and _mean_axes(node) == [2, 3] and given["keepdim"]
        if rank and not is_taken and given["dtype"] is None:
            found.append(node)
    return found


def change_means(nodes: list[Node]) -> None:
    for node in nodes:
        redirect(node, pooled_mean, node.args[0], _mean_axes(node), list(value_of(node).shape))


def pooled_mean(x: Tensor, axes: list[int], shape: list[int]) -> Tensor:
    if x.ndim != 4 or axes != [2, 3]:
        others = [axis for axis in range(x.ndim) if axis not in axes]
        x = x.permute(*others, *axes).reshape(1, math.prod(shape), -1, 1)
    return x.mean((2, 3), keepdim=True).reshape(shape)


def find_softmaxes(graph: Graph) -> list[Node]:
    found = []
    for node in calls_of(graph, aten.softmax.int):
        rank = value_of(node).ndim
        if rank and arguments(node)["dim"] % rank != rank - 1:
            found.append(node)
    return found


def change_softmaxes(nodes: list[Node]) -> None:
    for node in nodes:
        axis, dtype = arguments(node)["dim"], value_of(node).dtype
        redirect(node, last_axis_softmax, node.args[0], axis, dtype)


def last_axis_softmax(x: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    """It is flattened, since XNNPACK may hold a 4-D tensor channels-last and take that axis."""
    moved = x.to(dtype).transpose(axis, -1)
    rows = moved.reshape(-1, x.shape[axis]).softmax(-1)
    return rows.reshape(moved.shape).transpose(axis, -1).contiguous()


def find_matmuls(graph: Graph) -> list[Node]:
    found = []
    for node in calls_of(graph, aten.matmul.default):
        left, right = map(value_of, node.args)
        if left.ndim > 2 and left.shape[:-2] == right.shape[:-2]:
            found.append(node)
    return found


def change_matmuls(nodes: list[Node]) -> None:
    for node in nodes:
        redirect(node, batched_matmul, *node.args)


def batched_matmul(left: Tensor, right: Tensor) -> Tensor:
    product = torch.bmm(left.flatten(0, -3), right.flatten(0, -3))
    return product.reshape(*left.shape[:-1], -1)


def _factors(node: Node) -> list[float]:
    """By how much an upsampling grows the height and the width."""
    before, after = value_of(node.args[0]).shape[2:], value_of(node).shape[2:]
    return arguments(node)["scale_factors"] or [new / old for old, new in zip(before, after)]


def find_upsamplings(graph: Graph) -> list[Node]:
    found = []
    for node in calls_of(graph, aten.upsample_nearest2d.vec):
        if all(map(_repeats_each_pixel, _factors(node), value_of(node).shape[2:])):
            found.append(node)
    return found


def _repeats_each_pixel(factor: float, new_size: int) -> bool:
    """Whether PyTorch's nearest upsampling copies every pixel exactly `factor` times.

    It finds a pixel's source by multiplying with 1 / factor in float32. For some whole factors,
    such as 41, the product falls just short and it takes the pixel before.
    """
    if factor % 1:
        return False
    places, step = np.arange(new_size), np.float32(1 / factor)
    products = places.astype(np.float32) * step, places * np.float64(step)  # its kernels use both
    return all(np.array_equal(np.floor(each), places // factor) for each in products)


def change_upsamplings(nodes: list[Node]) -> None:
    for node in nodes:
        down, across = map(int, _factors(node))
        ones = torch.ones(1, down, 1, across, 1, dtype=value_of(node).dtype)
        redirect(node, broadcast_upsample, node.args[0], add_constant(node, ones))


def broadcast_upsample(x: Tensor, ones: Tensor) -> Tensor:
    """Channels go last, so that whole pixels are copied at a time."""
    batch, channels, height, width = x.shape
    pixels = x.permute(0, 2, 3, 1).reshape(batch * height, 1, width, 1, channels)
    grown = (pixels * ones).reshape(batch, height * ones.shape[1], -1, channels)
    return grown.permute(0, 3, 1, 2).contiguous()


def find_powers(graph: Graph) -> list[Node]:
    """XNNPACK takes only the whole number 2 as an exponent, and not even 2.0.

    A product needs no reshaping, so the size may be dynamic.
    """
    powers = graph.find_nodes(op="call_function", target=aten.pow.Tensor_Scalar)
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
