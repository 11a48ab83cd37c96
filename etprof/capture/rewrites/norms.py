"""Instance and group normalization as means, which XNNPACK takes where it has no such norm."""

import math

import torch
from torch import Tensor
from torch.fx import Graph, Node

from etprof.capture.rewrites.editing import arguments, calls_of, redirect, value_of

aten = torch.ops.aten


def find(graph: Graph) -> list[Node]:
    """Only in float32, since a square can overflow float16. None may keep running statistics."""
    found = []
    for node in calls_of(graph, aten.instance_norm.default, aten.group_norm.default):
        if value_of(node).dtype == torch.float32 and arguments(node).get("running_mean") is None:
            found.append(node)
    return found


def change(nodes: list[Node]) -> None:
    for node in nodes:
        given = arguments(node)
        groups = given.get("num_groups", value_of(node).shape[1])
        weight, bias = given["weight"], given["bias"]
        redirect(node, pooled_norm, node.args[0], groups, weight, bias, given["eps"])


def pooled_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """It computes in float32 even under the fp16 recipe, as PyTorch does."""
    batch, channels = x.shape[:2]
    grouped = x.float()
    if x.ndim != 4 or groups != channels:
        grouped = grouped.reshape(batch, groups, channels // groups, math.prod(x.shape[2:]))
    centred = grouped - grouped.mean((2, 3), keepdim=True)
    variance = (centred * centred).mean((2, 3), keepdim=True)
    result = (centred * torch.rsqrt(variance + eps)).reshape(x.shape)
    one_a_channel = [1, channels] + [1] * (x.ndim - 2)
    if weight is not None:
        result = result * weight.float().reshape(one_a_channel)
    if bias is not None:
        result = result + bias.float().reshape(one_a_channel)
    return result.to(x.dtype)
