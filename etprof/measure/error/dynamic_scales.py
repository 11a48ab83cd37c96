"""Runs a dynamically quantized graph with the scales that the runtime uses.

A PT2E graph states one dynamic scale for a whole tensor, and the portable kernels compute that.
XNNPACK ignores it. It gives each token of a Linear's input a scale of its own, and each image of a
convolution's (`num_nonbatch_dims` is 1 and 3, in ExecuTorch's `quant_params.py`). It runs a
pointwise convolution as a Linear, whose tokens are the pixels.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etprof import delegates
from etprof.model import graph
from etprof.records.measurement import Measurement

_QUANTIZE = "quantized_decomposed.quantize_per_tensor.tensor"


def find_layers_scaled_by_token(measurement: Measurement) -> set[str]:
    """The node names of the layers that ran in a delegate that gives each token its own scale."""
    in_such_delegate: set[str] = set()
    for index, instruction in enumerate(measurement.instructions):
        if instruction.delegated and delegates.reader_for(instruction.backend).scales_each_token:
            in_such_delegate.update(measurement.links.calls_at(index))
    return {call.node for call in measurement.calls if call.id in in_such_delegate}


def round_dynamically(value: torch.Tensor, reader: Node, lowest: int, highest: int) -> torch.Tensor:
    """Quantize and dequantize `value`, with one scale per token or image, as `reader` would."""
    axes = _axes_of_one_scale(reader)
    least = value.amin(axes, keepdim=True).clamp(max=0)
    most = value.amax(axes, keepdim=True).clamp(min=0)
    scale = ((most - least) / (highest - lowest)).clamp(min=torch.finfo(value.dtype).tiny)
    zero_point = (lowest - least / scale).round()
    level = ((value / scale).round_() + zero_point).clamp_(lowest, highest)
    return (level - zero_point) * scale


def _axes_of_one_scale(reader: Node) -> tuple[int, ...]:
    if not graph.op(reader).startswith("conv"):
        return (-1,)
    return (-3,) if _is_pointwise(reader) else (-3, -2, -1)


def _is_pointwise(conv: Node) -> bool:
    """Whether it is a 1x1 convolution with no stride, padding or groups."""
    if graph.op(conv) != "conv2d":
        return False
    arguments = conv.normalized_arguments(
        conv.graph.owning_module, normalize_to_only_use_kwargs=True
    ).kwargs
    weight = arguments["weight"]
    while graph.shape_of(weight) is None:  # an observer has no shape
        weight = weight.args[0]
    is_one_by_one = (graph.shape_of(weight) or ())[2:] == (1, 1)
    has_stride = any(step > 1 for step in arguments["stride"])
    has_padding = not isinstance(arguments["padding"], str) and any(arguments["padding"])
    return is_one_by_one and arguments["groups"] == 1 and not has_stride and not has_padding


class DynamicScales:
    """Applies the runtime's scales to `layers`. Pass its `visit` method to `graph.run`."""

    def __init__(self, program: ExportedProgram, layers: Collection[str]) -> None:
        self._layers = layers
        self._readers: dict[Node, Node] = {}  # by dequantize node, the layer that reads it
        self._waiting: dict[Node, torch.Tensor] = {}  # by dequantize node, its float tensor
        for quantize in program.graph.nodes:
            if graph.target(quantize) != _QUANTIZE:
                continue
            for dequantize in quantize.users:
                for reader in dequantize.users:
                    if graph.provenance(reader).name in layers:
                        self._readers[dequantize] = reader

    def applies_to(self, layer: str) -> bool:
        """Whether the graph has dynamic scales, and this layer runs where they are known."""
        return bool(self._readers) and layer in self._layers

    def visit(self, node: Node, value: Any) -> Any:
        """Return the value that the graph should continue with, instead of `node`'s `value`."""
        for quantize in node.users:
            if graph.target(quantize) == _QUANTIZE and quantize.args[0] is node:
                waiting = [each for each in quantize.users if each in self._readers]
                self._waiting.update(dict.fromkeys(waiting, value))
        if node not in self._waiting:
            return value
        lowest, highest = node.args[3:5]
        return round_dynamically(self._waiting.pop(node), self._readers[node], lowest, highest)
