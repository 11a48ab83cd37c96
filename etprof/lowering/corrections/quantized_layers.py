"""Puts GPTQ's rounding into the layers that torchao quantizes, in place of its own."""

import torch
from torch.fx import GraphModule, Node

from etprof.lowering.corrections import gptq
from etprof.lowering.corrections.corrected import Corrected
from etprof.lowering.rewrites import editing
from etprof.model import graph


def round_grouped_weight(linear: torch.nn.Linear, node: Node, corrected: Corrected) -> bool:
    """`linear` has been through `quantize_`, and stands for `node`. Returns whether it changed."""
    name = graph.provenance(node).name
    if name not in corrected.linears or corrected.weight(name).shape != linear.weight.shape:
        return False
    weight = linear.weight
    rounded = corrected.round_in_groups(name, bits=4, group_size=weight.block_size[1])
    weight.qdata.copy_(rounded.integers)
    weight.scale.copy_(rounded.scales)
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
            editing.weight_of(stored),
            corrected.hessian(name),
            observer.calculate_qparams()[0],
            observer.quant_min,
            observer.quant_max,
        )
        constant = editing.add_constant(node, rounded.dequantize())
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
