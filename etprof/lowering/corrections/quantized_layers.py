"""Puts GPTQ's rounding into the layers that torchao quantizes, in place of its own."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from etprof.lowering.corrections import gptq
from etprof.lowering.corrections.corrected import Corrected
from etprof.lowering.rewrites import editing
from etprof.model import graph

_BITS = 4


def round_grouped_weight(quantized: Any, node: Node, corrected: Corrected) -> bool:
    """`quantized` is the int4 weight that `quantize_` made for `node`. Returns if it changed."""
    name, group_size = graph.provenance(node).name, quantized.block_size[1]
    if name not in corrected.linears:
        return False
    weight = editing.weight_of(node.args[1]).detach().float()
    if torch.equal(weight, corrected.weight(name)):
        rounded = corrected.round_in_groups(name, _BITS, group_size)
    else:  # an earlier step has changed it, such as folding a batch norm into it
        rounded = gptq.round_in_groups(weight, corrected.hessian(name), _BITS, group_size)
    quantized.qdata.copy_(rounded.integers)
    quantized.scale.copy_(rounded.scales)
    return True


def round_observed_weights(prepared: GraphModule, corrected: Corrected) -> bool:
    """Move each Linear's weights onto the grid that its calibrated observer has chosen.

    `convert_pt2e` then finds exactly those integers. Returns whether any weight changed.
    """
    done = set()
    for node in prepared.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
        name, observed = graph.provenance(node).name, node.args[1]
        if name not in corrected.linears or observed.op != "call_module" or observed in done:
            continue
        stored, observer = observed.args[0], prepared.get_submodule(observed.target)
        if stored.op != "get_attr" or not _has_symmetric_rows(observer):
            continue
        rounded = gptq.round_with_scales(
            editing.weight_of(stored).float(),
            corrected.hessian(name),
            observer.calculate_qparams()[0],
            observer.quant_min,
            observer.quant_max,
        )
        constant = editing.add_constant(node, rounded.dequantize().to(editing.weight_of(stored)))
        observed.prepend(constant)
        observed.args = (constant,)
        if not stored.users:
            prepared.graph.erase_node(stored)
        done.add(observed)
    prepared.recompile()
    return bool(done)


def _has_symmetric_rows(observer: torch.nn.Module) -> bool:
    """Whether it gives signed integers with one scale for each row, or one for all of them."""
    if getattr(observer, "dtype", None) != torch.int8 or getattr(observer, "is_dynamic", False):
        return False
    scales, zero_points = observer.calculate_qparams()
    is_by_row = scales.numel() == 1 or (scales.ndim == 1 and getattr(observer, "ch_axis", 1) == 0)
    return is_by_row and not zero_points.any()
