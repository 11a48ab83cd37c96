"""Finds the channels that can be scaled without changing the model's function.

A writer, such as a Linear, can divide each of its output channels by a scale. A reader can multiply
it back. A channel is pinned, and keeps a scale of 1, as soon as anything else uses it.
"""

from dataclasses import dataclass
from typing import Any

import torch
from networkx.utils import UnionFind
from torch import Tensor
from torch.fx import Node

from etprof.lowering.corrections import channel_flow
from etprof.lowering.corrections.channel_flow import Channels, aten_name, shape
from etprof.lowering.corrections.float_graph import FloatGraph, readers_of_values
from etprof.lowering.rewrites import editing

PINNED = 0  # the id of every channel that cannot be scaled
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_TRANSPOSED = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")


@dataclass(frozen=True)
class Scaled:
    """A weight with one slice for each of some channels."""

    weight: Node
    axis: int  # the weight's axis that holds the channels
    ids: Tensor
    groups: int = 1  # of a convolution, each of whose groups of rows reads other channels


class ChannelMap:
    def __init__(self, float_graph: FloatGraph) -> None:
        self._graph = float_graph
        self._same = UnionFind()
        self.count = PINNED + 1
        self.tensors: dict[Node, Channels] = {}
        self.written: list[Node] = []  # the results of the writers
        self.read: list[Node] = []  # the inputs of the readers
        self.divided: list[Scaled] = []  # the weights to divide by their channels' scales
        self.multiplied: list[Scaled] = []
        for node in float_graph.nodes:
            handled = self._visit(node)
            for source in node.all_input_nodes:
                is_unhandled = source in self.tensors and source not in handled
                if is_unhandled and node in readers_of_values(source):
                    self._pin(self.tensors[source].ids)

    def classes(self) -> Tensor:
        """For each id, one id that stands for all those that must get the same scale."""
        roots = torch.tensor([self._same[number] for number in range(self.count)])
        classes = roots + 1
        classes[roots == roots[PINNED]] = PINNED
        return classes

    def _visit(self, node: Node) -> list[Node]:
        """Record what the node does to channels. Returns the inputs that may be scaled."""
        name = aten_name(node)
        if not name:
            return []
        if name == "linear" or name in _CONVOLUTIONS + _TRANSPOSED:
            return self._matrix_layer(node, name)
        if name in ("batch_norm", "layer_norm", "rms_norm", "group_norm", "instance_norm"):
            return self._norm(node, name)
        if name in ("add", "sub", "maximum", "minimum"):
            return self._sum(node)
        if name in ("mul", "div"):
            return self._product(node, name)
        if name in ("cat", "concat", "concatenate"):
            return self._cat(node)
        return self._pass_on(node)

    def _matrix_layer(self, node: Node, name: str) -> list[Node]:
        given = editing.arguments(node)
        weight, groups = given["weight"], given.get("groups", 1)
        is_transposed = name in _TRANSPOSED
        if not self._graph.is_private(weight) or len(shape(weight)) < 2:
            return []
        if is_transposed and groups > 1:
            return []
        axis = 1 - len(shape(weight))
        output_axis, input_axis = (1, 0) if is_transposed else (0, 1)
        self._write(node, axis, weight, given["bias"], output_axis)
        channels = self._channels_at(given["input"], axis)
        if channels is None or given["input"] is given["bias"]:
            return []
        self.multiplied.append(Scaled(weight, input_axis, channels.ids, groups))
        self.read.append(given["input"])
        return [given["input"]]

    def _norm(self, node: Node, name: str) -> list[Node]:
        given = editing.arguments(node)
        source, weight = given["input"], given["weight"]
        if not self._graph.is_private(weight) or len(shape(weight)) != 1:
            return []
        axis = -1 if name in ("layer_norm", "rms_norm") else 1 - len(shape(node))
        self._write(node, axis, weight, given.get("bias"))

        # A batch norm with fixed statistics can also take a scale back. Directly after a matrix
        # layer there is no gain in that, since quantization folds the two into one.
        channels = self._channels_at(source, axis)
        if name != "batch_norm" or channels is None or source in self.written:
            return []
        if given["training"] or not self._graph.is_private(given["running_mean"]):
            return []
        self.multiplied.append(Scaled(weight, 0, channels.ids))
        self.divided.append(Scaled(given["running_mean"], 0, channels.ids))
        self.read.append(source)
        return [source]

    def _write(self, node: Node, axis: int, weight: Node, bias: Any, weight_axis: int = 0) -> None:
        """Give the node's result new channels, which its weight and its bias can scale."""
        count = shape(weight)[weight_axis]
        if bias is not None and not (self._graph.is_private(bias) and shape(bias) == (count,)):
            return
        ids = torch.arange(self.count, self.count + count)
        self.count += count
        self.tensors[node] = Channels(axis, ids)
        self.written.append(node)
        self.divided.append(Scaled(weight, weight_axis, ids))
        if bias is not None:
            self.divided.append(Scaled(bias, 0, ids))

    def _sum(self, node: Node) -> list[Node]:
        """Both operands need the same scales, so a residual stream is scaled as a whole."""
        first, second = (self._spanning(operand, node) for operand in _operands(node))
        if first is None or second is None or first.axis != second.axis:
            return []
        self._join(first.ids, second.ids)
        self.tensors[node] = first
        return list(node.args[:2])

    def _product(self, node: Node, name: str) -> list[Node]:
        """One factor can pass its scales on. A vector of weights, as in an RMS norm, can write."""
        first, second = _operands(node)
        if first is second or node.kwargs.get("rounding_mode") or not editing.is_float(node):
            return []
        is_in_place = str(node.target).split(".")[1].endswith("_")
        factors = [first] if name == "div" or is_in_place else [first, second]
        for factor in factors:
            if channels := self._spanning(factor, node):
                self.tensors[node] = channels
                return [factor]
        if name == "mul" and not is_in_place:
            for factor in filter(self._graph.is_private, factors):
                if len(shape(factor)) == 1 and shape(factor)[0] > 1:
                    self._write(node, -1, factor, None)
                    break
        return []

    def _cat(self, node: Node) -> list[Node]:
        parts = node.args[0]
        known = [self.tensors[part] for part in parts if part in self.tensors]
        rank = len(shape(node))
        if not known or any(len(shape(part)) != rank for part in parts):
            return []
        axis = known[0].axis
        if not editing.is_float(node) or not isinstance(shape(node)[axis], int):
            return []
        handled, ids = [], []
        for part in parts:
            if channels := self._channels_at(part, axis):
                handled.append(part)
                ids.append(channels.ids)
            else:
                ids.append(torch.full((int(shape(part)[axis]),), PINNED))
        if editing.arguments(node)["dim"] % rank == axis % rank:
            self.tensors[node] = Channels(axis, torch.cat(ids))
        else:
            for other in ids[1:]:
                self._join(ids[0], other)
            self.tensors[node] = Channels(axis, ids[0])
        return handled

    def _pass_on(self, node: Node) -> list[Node]:
        source = node.args[0] if node.args else None
        if not isinstance(source, Node) or source not in self.tensors:
            return []
        if source in node.args[1:]:
            return []
        channels = self.tensors[source]
        if pieces := channel_flow.split(node, channels):
            self.tensors |= pieces
            return [source]
        result = channel_flow.follow(node, channels)
        if result is None or not len(result.ids):
            return []
        self.tensors[node] = result
        return [source]

    def _channels_at(self, node: Node, axis: int) -> Channels | None:
        channels = self.tensors.get(node)
        return channels if channels and channels.axis == axis else None

    def _spanning(self, operand: Any, result: Node) -> Channels | None:
        """The operand's channels, unless broadcasting spreads one of them over several."""
        channels = self.tensors.get(operand) if isinstance(operand, Node) else None
        if channels is None:
            return None
        size = shape(result)[channels.axis]
        return channels if isinstance(size, int) and size == len(channels.ids) else None

    def _join(self, first: Tensor, second: Tensor) -> None:
        for pair in zip(first.tolist(), second.tolist()):
            self._same.union(*pair)

    def _pin(self, ids: Tensor) -> None:
        self._same.union(PINNED, *ids.tolist())


def _operands(node: Node) -> tuple[Any, Any]:
    first, second, *_ = editing.arguments(node).values()
    return first, second
