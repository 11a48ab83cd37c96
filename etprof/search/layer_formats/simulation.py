"""Simulates any assignment of number formats to a model's layers, in one calibrated graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from etprof.lowering import recipes
from etprof.lowering.corrections.gptq import Rounded
from etprof.lowering.recipes import embeddings
from etprof.lowering.rewrites import editing, writes
from etprof.measure.error.dynamic_scales import round_dynamically
from etprof.model import graph
from etprof.model.inputs import Batch
from etprof.records.number_format import Format
from etprof.records.recipe import DYNAMIC_INT8, EMBEDDING_BITS
from etprof.search.layer_formats.groups import Layer
from etprof.search.simulation import Simulation, is_annotated

_WEIGHT_IS_SECOND = ("linear", "conv1d", "conv2d", "conv_transpose", "convolution")
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny


class FormatSimulation(Simulation):
    """Static formats use the graph's observers. The other formats need no calibration.

    `blueprint` has a static base if one of `formats` is static, and else a dynamic one.
    """

    def __init__(
        self,
        blueprint: recipes.Blueprint,
        samples: Sequence[Batch],
        formats: Sequence[Format],
        observed: Sequence[Batch],
    ) -> None:
        self._formats: Mapping[str, Format] = {}
        self._weighted: dict[Node, str] = {}  # the place of each node that has a constant weight
        self._rounded: dict[tuple[Node, str], Tensor] = {}
        super().__init__(blueprint, samples, observed)
        self._blueprint = blueprint
        self._group_size = blueprint.recipe.group_size
        self.formats = formats

        written = writes.written(self.graph)
        for node in self.graph.nodes:
            weight = self._weight_of(node)
            if weight is not None and weight not in written:
                self._weighted[node] = self._place_of(node)
        is_dynamic = any(each.is_dynamic for each in formats)
        self._can_be_dynamic = _dynamic_layers(blueprint) if is_dynamic else set()
        self._can_take = {node: self._formats_for(node) for node in self._weighted}

    def layers(self) -> list[Layer]:
        """Each operator that some format changes, in graph order."""
        found = []
        for node in self.graph.nodes:
            if node in self._weighted:
                weight = self._weight_of(node)
                table = editing.weight_of(weight)
                sizes = {each.name: self._bytes(node, table, each) for each in self._can_take[node]}
                place, float_bytes = self._weighted[node], table.numel() * table.element_size()
                found.append(Layer(place, graph.op(node), weight.target, float_bytes, sizes))
            elif node in self._owners:
                sizes = {each.name: 0.0 for each in self.formats if each.calibrates}
                found.append(
                    Layer(self._owners[node], graph.op(node), "", 0, sizes, self._place_of(node))
                )
        return found

    def assign(self, formats: Mapping[str, Format]) -> None:
        """Give each of these places a format for the runs that follow. The others stay in float."""
        self._formats = formats
        self._active = {place for place, each in formats.items() if each.calibrates}

    def _weight_of(self, node: Node) -> Any:
        """The node that holds the stored weight of a Linear, a convolution or an embedding."""
        if node.op != "call_function":
            return None
        if graph.op(node) == "embedding":
            weight = node.args[0]
        elif graph.op(node).startswith(_WEIGHT_IS_SECOND):
            weight = node.args[1]
        else:
            return None
        while weight in self._observers:
            weight = weight.args[0]
        is_stored = weight.op == "get_attr" and editing.weight_of(weight).dtype == torch.float32
        return weight if is_stored else None

    def _formats_for(self, node: Node) -> list[Format]:
        """The formats that would change this node in a real build."""
        if self._blueprint.recipe.keeps(graph.module_of(node), self._weighted[node]):
            return []
        width = editing.weight_of(self._weight_of(node)).shape[-1]
        found = []
        for each in self.formats:
            if graph.op(node) == "embedding":
                fits = not each.has_narrow_weights or width % embeddings.GROUP_SIZE == 0
                is_free = EMBEDDING_BITS not in self._blueprint.recipe.options
                can_take = each.is_dynamic and fits and is_free
            elif each.calibrates:
                can_take = node in self._owners
            elif each.has_narrow_weights:
                can_take = graph.op(node) == "linear" and width % self._group_size == 0
            else:
                can_take = graph.provenance(node).name in self._can_be_dynamic
            if can_take:
                found.append(each)
        return found

    def _bytes(self, node: Node, weight: Tensor, number_format: Format) -> float:
        """The size of a weight's integers and scales."""
        assert number_format.weight_bits
        integers = weight.numel() * number_format.weight_bits / 8
        if not number_format.has_narrow_weights:
            bias_growth = 4 if number_format.has_wide_activations else 0  # 64 bits, in place of 32
            return integers + len(weight) * (4 + bias_growth)
        if graph.op(node) == "embedding":
            return integers + 4 * weight.numel() / embeddings.GROUP_SIZE
        return integers + 2 * weight.numel() / self._group_size  # the scales are in bfloat16

    def run_node(self, node: Node) -> Any:
        number_format = self._formats.get(self._weighted[node]) if node in self._weighted else None
        if number_format is None or not number_format.is_dynamic:
            return super().run_node(node)
        if number_format not in self._can_take[node]:
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if graph.op(node) == "embedding":
            # Each row has its own scales, so only the rows that are looked up need rounding.
            rows = node.target(*args, **kwargs)
            flat = rows.reshape(-1, rows.shape[-1])
            assert number_format.weight_bits
            rounded = Rounded(*embeddings.round_table(flat, number_format.weight_bits))
            return rounded.dequantize().reshape(rows.shape)
        key = node, number_format.name
        if key not in self._rounded:
            self._rounded[key] = self._round_weight(node, number_format)
        activation = round_dynamically(args[0], node, -128, 127)
        return node.target(activation, self._rounded[key], *args[2:], **kwargs)

    def _round_weight(self, node: Node, number_format: Format) -> Tensor:
        weight = editing.weight_of(self._weight_of(node)).detach()
        if not number_format.has_narrow_weights:
            return _round_symmetric(weight, weight[0].numel(), 127, 127)
        name, blueprint = graph.provenance(node).name, self._blueprint
        if blueprint.uses_gptq and name in blueprint.corrected.linears:
            return blueprint.corrected.round_in_groups(name, 4, self._group_size).dequantize()
        return _round_symmetric(weight, self._group_size, 7.5, 7)  # as torchao does

    def _round(self, node: Node, value: Any, owner: Node) -> Any:
        """With 16-bit activations, keep the observed range but divide it into finer steps."""
        observer = self._observers[node]
        is_wide = self._formats[self._owners[owner]].has_wide_activations
        is_activation = node.args[0].op != "get_attr" and hasattr(observer, "min_val")
        if not (is_wide and is_activation and torch.is_tensor(value) and value.is_floating_point()):
            return super()._round(node, value, owner)
        largest = torch.maximum(observer.min_val.abs(), observer.max_val.abs()).max()
        scale = (largest / 32767).clamp(min=_SMALLEST_SCALE)
        return (value / scale).round_().clamp_(-32767, 32767) * scale


def _round_symmetric(weight: Tensor, group_size: int, steps: float, highest: int) -> Tensor:
    """Round each run of `group_size` values, with a scale of its largest value over `steps`."""
    groups = weight.reshape(-1, group_size)
    scales = (groups.abs().amax(1, keepdim=True) / steps).clamp(min=_SMALLEST_SCALE)
    levels = (groups / scales).round_().clamp_(-highest - 1, highest)
    return levels.mul_(scales).reshape(weight.shape)


def _dynamic_layers(blueprint: recipes.Blueprint) -> set[str]:
    """The provenance of each node that the backend's dynamic quantizer takes."""
    dynamic = replace(blueprint, recipe=replace(blueprint.recipe, base=DYNAMIC_INT8))
    annotated = recipes.calibrated(dynamic, batches=())
    return {graph.provenance(node).name for node in annotated.graph.nodes if is_annotated(node)}
