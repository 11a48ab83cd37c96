"""`gptq`: rounds a Linear's weights so that its outputs on the calibration data change least.

The columns are rounded one at a time, and those that are left make up for each one's error (Frantar
et al., 2022). torchao's own GPTQ does not take the config that ExecuTorch can lower.

The functions here take and return plain tensors. A Hessian is that of the float model's inputs, so
a layer's result does not depend on the formats of the other layers.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Added to the Hessian's diagonal, as a share of its mean. The paper's 0.01 is for far more data.
_DAMPING = 0.05
_BLOCK = 64  # how many columns are rounded before their errors are passed on in one product
_SCALE_SHARES = (1.05, 1.0, 0.95, 0.9, 0.85, 0.8, 0.75)  # of the scale that clips nothing
_LARGEST_INPUT_NORM = 2.0  # as a multiple of the median norm of a batch's inputs
_SMALLEST_SCALE = 1e-12
_ROWS_AT_ONCE = 4096


class Rounded(NamedTuple):
    integers: Tensor  # int8, shaped like the weight
    scales: Tensor  # (rows, groups)

    def dequantize(self) -> Tensor:
        groups = self.integers.unflatten(1, (self.scales.shape[1], -1))
        return (groups * self.scales[..., None]).flatten(1)


def hessian_of(inputs: Tensor, limits_norms: bool = False) -> Tensor:
    """One batch's share of a Linear's Hessian. Add up those of all batches.

    A language model needs `limits_norms`. The activations at its first position are so large that
    they would otherwise be all that counts.
    """
    rows = inputs.detach().reshape(-1, inputs.shape[-1]).float().nan_to_num(0.0, 0.0, 0.0)
    if limits_norms:
        norms = rows.norm(dim=1, keepdim=True)
        rows = rows * (_LARGEST_INPUT_NORM * norms.median() / norms).nan_to_num(1.0).clamp(max=1)
    return rows.T @ rows


def round_in_groups(weight: Tensor, hessian: Tensor, bits: int, group_size: int) -> Rounded:
    """Symmetric integers, with a searched scale for every `group_size` weights of a row."""
    lowest, highest = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    hessian = _damp(hessian)
    parts = weight.detach().split(_ROWS_AT_ONCE)
    scales = torch.cat([_search_scales(part, hessian, highest, group_size) for part in parts])
    return Rounded(_round_columns(weight.detach(), hessian, scales, lowest, highest), scales)


def round_with_scales(
    weight: Tensor, hessian: Tensor, scales: Tensor, lowest: int, highest: int
) -> Rounded:
    """Integers for scales that are given: one for each row, or one for the whole weight."""
    scales = scales.float().reshape(-1, 1).expand(len(weight), 1)
    return Rounded(_round_columns(weight.detach(), _damp(hessian), scales, lowest, highest), scales)


def _damp(hessian: Tensor) -> Tensor:
    """Make it invertible. With no data at all, the result is rounding to the nearest integer."""
    mean = hessian.diagonal().mean()
    identity = torch.eye(len(hessian))
    if not (mean > 0 and mean.isfinite()):
        return identity
    return hessian / mean + _DAMPING * identity


def _search_scales(weight: Tensor, hessian: Tensor, highest: int, group_size: int) -> Tensor:
    """For each group, the scale with the least error when columns are weighted by their inputs."""
    groups = weight.unflatten(1, (-1, group_size))
    importance = hessian.diagonal().reshape(-1, group_size)
    unclipped = torch.maximum(groups.amax(2) / highest, groups.amin(2) / (-highest - 1))
    best = torch.ones_like(unclipped)
    least_error = torch.full_like(unclipped, torch.inf)
    for share in _SCALE_SHARES:
        # XNNPACK stores the scales of groups in bfloat16.
        scales = (unclipped * share).clamp(min=_SMALLEST_SCALE).bfloat16().float()
        levels = (groups / scales[..., None]).round_().clamp_(-highest - 1, highest)
        error = levels.mul_(scales[..., None]).sub_(groups).square_().mul_(importance).sum(2)
        best = torch.where(error < least_error, scales, best)
        least_error = torch.minimum(error, least_error)
    return best


def _round_columns(
    weight: Tensor, hessian: Tensor, scales: Tensor, lowest: int, highest: int
) -> Tensor:
    """Round the columns with the largest inputs first, while most others can still compensate."""
    width = weight.shape[1]
    order = hessian.diagonal().argsort(descending=True, stable=True)
    groups = (order // (width // scales.shape[1])).tolist()
    spread = _error_spread(hessian[order][:, order])
    columns, scales = weight.T[order].contiguous(), scales.T.contiguous()
    integers = torch.empty(columns.shape, dtype=torch.int8)
    errors = torch.empty(_BLOCK, len(weight))
    for start in range(0, width, _BLOCK):
        end = min(start + _BLOCK, width)
        for done, at in enumerate(range(start, end)):
            column = torch.addmv(columns[at], errors[:done].T, spread[start:at, at], alpha=-1)
            scale = scales[groups[at]]
            levels = (column / scale).round_().clamp_(lowest, highest)
            integers[at] = levels
            torch.addcmul(column, levels, scale, value=-1, out=errors[done])
        columns[end:].addmm_(spread[start:end, end:].T, errors[: end - start], alpha=-1)
    return integers[order.argsort()].T.contiguous()


def _error_spread(hessian: Tensor) -> Tensor:
    """Row i says how much of column i's rounding error to take from each later column.

    That is the upper Cholesky factor of the inverse, which is found here with one factorization.
    """
    factor = torch.linalg.cholesky(hessian.double().flip(0, 1)).flip(0, 1).float()
    upper = torch.linalg.solve_triangular(factor, torch.eye(len(factor)), upper=True)
    return upper / upper.diagonal()[:, None]
