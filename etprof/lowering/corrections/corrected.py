"""A model with its corrections applied. A search reuses it for every assignment of formats."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from etprof.lowering.corrections import CORRECTIONS, gptq
from etprof.lowering.corrections.channel_flow import aten_name, shape
from etprof.lowering.corrections.float_graph import FloatGraph
from etprof.model import graph
from etprof.model.export import Subject
from etprof.model.inputs import Batch

_MOST_HESSIAN_BYTES = 1 << 30  # a model that needs more is calibrated in several passes

Inputs = tuple[Node, ...]  # the activations that one weight is multiplied with


class Corrected:
    """`names` are corrections that change the float weights. GPTQ is applied on request.

    Layers are named by their provenance, which is the same in every graph made from the model.
    """

    def __init__(
        self, subject: Subject, names: Sequence[str], batches: Iterable[Batch], is_text: bool
    ) -> None:
        self._batches, self._is_text = batches, is_text
        self._graph = FloatGraph(subject)
        self.applied = []  # the corrections that changed something
        for name in names:
            apply = CORRECTIONS[name].apply
            with torch.no_grad():
                if apply and apply(self._graph, batches):
                    self.applied.append(name)
        self.linears = {
            graph.provenance(node).name: node
            for node in self._graph.nodes
            if aten_name(node) == "linear" and self._can_round(node.args[1])
        }
        self._hessians: dict[Inputs, Tensor] = {}
        self._rounded: dict[tuple[str, int, int], gptq.Rounded] = {}

    @property
    def program(self) -> ExportedProgram:
        """The float graph with the new weights. It has the model's function and node names."""
        return self._graph.program

    @property
    def weights(self) -> dict[str, Tensor]:
        """The float weights that changed, by their names in the model. Tied ones may now differ."""
        return self._graph.replaced

    def weight(self, linear: str) -> Tensor:
        return self._graph.weight(self.linears[linear].args[1])

    def round_in_groups(self, linear: str, bits: int, group_size: int) -> gptq.Rounded:
        """GPTQ's result for one of `linears`. It is computed once."""
        key = linear, bits, group_size
        if key not in self._rounded:
            weight, hessian = self.weight(linear), self.hessian(linear)
            self._rounded[key] = gptq.round_in_groups(weight, hessian, bits, group_size)
        return self._rounded[key]

    def hessian(self, linear: str) -> Tensor:
        sources = self._inputs_of_weight(self.linears[linear])
        if sources not in self._hessians:
            self._hessians = {}  # free the earlier ones first
            self._hessians = self._measure_hessians(sources)
        return self._hessians[sources]

    def _can_round(self, weight: Node) -> bool:
        return self._graph.is_constant(weight) and len(shape(weight)) == 2

    def _inputs_of_weight(self, linear: Node) -> Inputs:
        """Linears that share a weight round it together, so that the program still shares it."""
        weight = linear.args[1]
        sharing = [user for user in weight.users if aten_name(user) == "linear"]
        return tuple(self._input_of(user) for user in sharing if user.args[1] is weight)

    def _input_of(self, linear: Node) -> Node:
        """A language model's head reads only the last position, but any could be the last."""
        source = linear.args[0]
        is_last_position = self._is_text and aten_name(source) == "slice"
        if is_last_position and shape(source.args[0])[-1] == shape(source)[-1]:
            return source.args[0]
        return source

    def _measure_hessians(self, first: Inputs) -> dict[Inputs, Tensor]:
        """The Hessian of `first`, and as many of the later ones as fit in memory."""
        wanted = list(dict.fromkeys(map(self._inputs_of_weight, self.linears.values())))
        start = wanted.index(first)
        hessians: dict[Inputs, Tensor] = {}
        adds_to: dict[Node, list[Tensor]] = defaultdict(list)
        size = 0
        for sources in wanted[start:] + wanted[:start]:
            width = int(shape(sources[0])[-1])
            size += width * width * torch.float32.itemsize
            if hessians and size > _MOST_HESSIAN_BYTES:
                break
            hessians[sources] = torch.zeros(width, width)
            for source in sources:
                adds_to[source].append(hessians[sources])

        def visit(node: Node, value: Any) -> Any:
            if node in adds_to and value.numel():
                share = gptq.hessian_of(value, limits_norms=self._is_text)
                for hessian in adds_to[node]:
                    hessian += share
            return value

        with torch.no_grad():
            self._graph.run(self._batches, visit)
        return hessians
