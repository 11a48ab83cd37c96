"""Finds a language model's residual stream, and every weight that writes to it or reads it.

The stream starts at the embeddings. If anything touches it that does not commute with a rotation,
`rotate` is refused, and the error names that layer.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from etprof.errors import EtprofError
from etprof.lowering.corrections import channel_flow
from etprof.lowering.corrections.channel_flow import Channels, aten_name, shape
from etprof.lowering.corrections.float_graph import FloatGraph, readers_of_values
from etprof.lowering.rewrites import editing
from etprof.model import graph

# These move whole vectors of the stream, as long as they leave the last axis alone.
_MOVES = (
    "alias", "clone", "contiguous", "dropout", "reshape", "select", "slice", "to", "type_as", "view"
)  # fmt: skip


def refusal(reason: str) -> EtprofError:
    cause = f"rotate does not apply to this model, because {reason}"
    return EtprofError("Applying the corrections", cause, "leave 'rotate' out of corrections=")


@dataclass
class Norm:
    """The affine part of a norm, which multiplies by `weight + offset` and adds `bias`."""

    weight: Node
    offset: float = 0.0
    bias: Node | None = None
    readers: list[Node] = field(default_factory=list)  # the Linears that read its result


class ResidualStream:
    def __init__(self, float_graph: FloatGraph) -> None:
        self._graph = float_graph
        self.norms: list[Norm] = []
        self.subtracts_mean = False
        # The weights to rotate, by the axis that holds the stream's channels.
        self.last_axis_weights: list[Node] = []
        self.first_axis_weights: list[Node] = []

        embeddings = [node for node in float_graph.nodes if aten_name(node) == "embedding"]
        if not embeddings:
            raise refusal("it has no embedding, where a language model's residual stream starts")
        for node in embeddings:
            if float_graph.is_constant(node.args[0]):
                float_graph.untie(node.args[0])
        self.width = shape(embeddings[0])[-1]
        self._stream: set[Node] = set()
        self._pending = [embeddings[0]]
        while self._pending:
            node = self._pending.pop()
            if node not in self._stream:
                self._stream.add(node)
                self._add_sources(node)
                for reader in readers_of_values(node):
                    self._add_reader(reader, node)

    def _add_sources(self, node: Node) -> None:
        """Make sure that the node's value is rotated too."""
        name = aten_name(node)
        if shape(node)[-1:] != (self.width,):
            raise refusal(f"{_describe(node)} broadcasts into its residual stream")
        if name == "embedding":
            self.last_axis_weights.append(self._claim(node.args[0], node))
        elif name == "linear":
            given = editing.arguments(node)
            self.first_axis_weights.append(self._claim(given["weight"], node))
            if given["bias"] is not None:
                self.last_axis_weights.append(self._claim(given["bias"], node))
        elif sources := self._passed_on(node):
            self._pending += sources
        elif name == "layer_norm" and editing.arguments(node)["weight"] is None:
            self._pending.append(node.args[0])
        elif name in ("layer_norm", "rms_norm", "mul"):
            raise refusal(f"{_describe(node)} scales each channel before it joins the stream")
        else:
            raise refusal(f"{_describe(node)} writes to its residual stream, and is not a Linear")

    def _add_reader(self, reader: Node, source: Node) -> None:
        name = aten_name(reader)
        if name == "linear" and reader.args[0] is source:
            self.last_axis_weights.append(self._claim(reader.args[1], reader))
        elif source in self._passed_on(reader):
            self._pending.append(reader)
        elif name in ("layer_norm", "rms_norm"):
            self._add_norm_operator(reader, name)
        elif name == "mul" and (norm := self._gain_of(reader, source)):
            self._add_norm(norm, reader)
        elif not (_is_mean_square(reader) or _reads_only_dtype(reader, source)):
            raise _unknown_reader(reader)

    def _passed_on(self, node: Node) -> list[Node]:
        """The inputs that must be rotated for the result to be, if the operator commutes."""
        name = aten_name(node)
        if name in _MOVES:
            return [node.args[0]] if _keeps_last_axis(node) else []
        if name not in ("add", "sub", "mul", "div") or node.kwargs.get("rounding_mode"):
            return []
        first, second = node.args[:2]
        if name in ("add", "sub"):
            return [first, second] if isinstance(second, Node) else []
        if _is_one_number_per_vector(second):
            return [first]
        return [second] if name == "mul" and _is_one_number_per_vector(first) else []

    def _add_norm_operator(self, node: Node, name: str) -> None:
        given = editing.arguments(node)
        if len(given["normalized_shape"]) != 1:
            raise _unknown_reader(node)
        self.subtracts_mean |= name == "layer_norm"
        if given["weight"] is None and name == "layer_norm" and given["bias"] is None:
            self._pending.append(node)
            return
        bias = given.get("bias") and self._claim(given["bias"], node)
        self._add_norm(Norm(self._claim(given["weight"], node), bias=bias), node)

    def _gain_of(self, product: Node, source: Node) -> Norm | None:
        """The weight by which a hand-written norm multiplies. Gemma's adds 1 to it first."""
        first, second = product.args[:2]
        gain, reader, offset = second if first is source else first, product, 0.0
        while isinstance(gain, Node) and readers_of_values(gain) == [reader]:
            if self._graph.is_constant(gain) and shape(gain) == (self.width,):
                return Norm(self._claim(gain, reader), offset)
            if aten_name(gain) == "add" and isinstance(gain.args[1], int | float):
                offset += gain.args[1] * editing.arguments(gain)["alpha"]
            elif aten_name(gain) != "to":
                break
            gain, reader = gain.args[0], gain
        return None

    def _add_norm(self, norm: Norm, result: Node) -> None:
        """Only Linears may read a norm's result, since its weight is folded into them."""
        pending = [result]
        while pending:
            node = pending.pop()
            for reader in readers_of_values(node):
                name = aten_name(reader)
                if _reads_only_dtype(reader, node):
                    continue
                if name == "linear" and reader.args[0] is node:
                    self.last_axis_weights.append(self._claim(reader.args[1], reader))
                    norm.readers.append(reader)
                elif name in _MOVES and _keeps_last_axis(reader):
                    pending.append(reader)
                else:
                    raise refusal(
                        f"the weight of {_describe(result)} cannot be folded into "
                        f"{_describe(reader)}, which reads it and is not a Linear"
                    )
        self.norms.append(norm)

    def _claim(self, weight: Any, layer: Node) -> Node:
        """Check that `layer` is the only one that a change of this weight would affect."""
        if not self._graph.is_constant(weight):
            raise refusal(f"{_describe(layer)} has no stored float32 weight that stays the same")
        if readers_of_values(weight) != [layer]:
            raise refusal(f"{_describe(layer)} shares its weight with another layer")
        return weight


def _keeps_last_axis(node: Node) -> bool:
    source = node.args[0]
    if not editing.is_float(node) or shape(node)[-1:] != shape(source)[-1:]:
        return False
    if aten_name(node) == "type_as":
        return True
    if aten_name(node) == "dropout":
        return not editing.arguments(node)["train"]
    channels = Channels(-1, torch.arange(shape(source)[-1]))
    followed = channel_flow.follow(node, channels)
    return followed is not None and followed.axis == -1


def _is_one_number_per_vector(operand: Any) -> bool:
    if not isinstance(operand, Node) or not torch.is_tensor(editing.value_of(operand)):
        return True
    return shape(operand)[-1:] in ((), (1,))


def _is_mean_square(node: Node) -> bool:
    """Whether the node is the start of `x.pow(2).mean(-1)`, which a rotation does not change."""
    if graph.target(node) != "aten.pow.Tensor_Scalar" or node.args[1] != 2:
        return False
    last_axis = ([-1], [len(shape(node)) - 1])
    return all(
        graph.target(reader) == "aten.mean.dim" and reader.args[1] in last_axis
        for reader in readers_of_values(node)
    )


def _reads_only_dtype(reader: Node, source: Node) -> bool:
    return aten_name(reader) == "type_as" and reader.args[0] is not source


def _unknown_reader(node: Node) -> EtprofError:
    if node.op == "output":
        return refusal("it returns its residual stream")
    return refusal(f"{_describe(node)} reads its residual stream, and is neither norm nor Linear")


def _describe(node: Node) -> str:
    if node.op != "call_function":
        return "the output" if node.op == "output" else f"the tensor {node.name}"
    return f"the {graph.op(node)} in {graph.module_of(node) or 'the top module'}"
