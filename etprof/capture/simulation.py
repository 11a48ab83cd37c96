"""Tries sets of quantized modules without lowering anything, by switching the calibrated observers on and off."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Interpreter, Node

from etprof.analysis.metrics import Noise
from etprof.capture import graph, inputs, recipes, state
from etprof.capture.inputs import Batch

_ANNOTATION = "quantization_annotation"


class Simulation(Interpreter):
    """A tensor is rounded if the layer that makes it, or the layer that reads it, is quantized."""

    def __init__(self, blueprint: recipes.Blueprint, samples: Sequence[Batch]) -> None:
        super().__init__(recipes.calibrated(blueprint))
        self.extra_traceback = False
        self._samples, self._state = (
            samples,
            state.Snapshot(self.module) if blueprint.subject.stateful else None,
        )
        self._observers = {
            node: self.module.get_submodule(node.target)
            for node in self.graph.find_nodes(op="call_module")
            if hasattr(self.module.get_submodule(node.target), "calculate_qparams")
        }
        self._scales: dict[Node, tuple[torch.Tensor, torch.Tensor]] = {}
        self._weights: dict[Node, torch.Tensor] = {}
        self._owners: dict[
            Node, str
        ] = {}  # each annotated node, and the module whose keep_float would undo it
        for node in self.graph.nodes:
            if (
                getattr(node.meta.get(_ANNOTATION), "_annotated", False)
                and node.op == "call_function"
            ):
                self._owners[node] = self._owner(node)
        self._active: Collection[str] = ()
        self._reference = [self._outputs(batch) for batch in samples]

    @property
    def modules(self) -> list[str]:
        """Those with quantized operators of their own, in graph order."""
        return list(dict.fromkeys(self._owners.values()))

    def _owner(self, node: Node) -> str:
        """A ReLU that ends a pattern, or a reshape that inherits its input's observer, follows the layer before it."""
        specs = [
            spec for spec in node.meta[_ANNOTATION].input_qspec_map.values() if spec is not None
        ]
        source: Any = next(iter(node.all_input_nodes), None)
        while source in self._observers:
            source = source.args[0]
        follows = not specs or (len(specs) == 1 and hasattr(specs[0], "edge_or_node"))
        return self._owners[source] if follows and source in self._owners else graph.module_of(node)

    def sqnr_db(self, quantized: Collection[str]) -> float:
        """Of the worst output, with only the operators of these modules quantized."""
        self._active = quantized
        noises = [Noise() for _ in self._reference[0]]
        for batch, expected in zip(self._samples, self._reference):
            for noise, reference, actual in zip(noises, expected, self._outputs(batch)):
                noise.add(reference, actual)
        return min(
            (noise.sqnr_db for noise in noises if noise.count or noise.non_finite), default=math.inf
        )

    def _outputs(self, batch: Batch) -> list[Any]:
        flat = batch.map(lambda tensor: tensor.clone(memory_format=torch.contiguous_format)).flat()
        outputs = inputs.leaves(self.run(*flat, enable_io_processing=False))
        arrays = [
            inputs.to_numpy(each.clone()) for each in outputs if isinstance(each, torch.Tensor)
        ]
        if self._state:
            self._state.restore_values()
        return arrays

    def run_node(self, node: Node) -> Any:
        if node in self._observers:
            source = node.args[0]
            made = (
                self._owners.get(source) in self._active
                and source.meta[_ANNOTATION].output_qspec is not None
            )
            return self._rounded(node, self.env[source]) if made else self.env[source]
        if self._owners.get(node) not in self._active or not node.meta[_ANNOTATION].input_qspec_map:
            return super().run_node(node)

        def argument(source: Node) -> Any:
            return (
                self._rounded(source, self.env[source])
                if source in self._observers
                else self.env[source]
            )

        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), argument)
        return node.target(*args, **kwargs)

    def _rounded(self, node: Node, value: Any) -> Any:
        observer = self._observers[node]
        if node in self._weights:
            return self._weights[node]
        if (
            not (isinstance(value, torch.Tensor) and value.is_floating_point())
            or observer.dtype.itemsize > 2
        ):
            return value  # a bias, held in 32 bits
        low, high = observer.quant_min, observer.quant_max
        if getattr(observer, "is_dynamic", False):
            least, most = (
                value.amin(-1, keepdim=True).clamp(max=0),
                value.amax(-1, keepdim=True).clamp(min=0),
            )
            scale = ((most - least) / (high - low)).clamp(min=1e-12)
            zero_point = (low - least / scale).round()
        else:
            if node not in self._scales:
                self._scales[node] = observer.calculate_qparams()
            shape = [
                -1 if axis == getattr(observer, "ch_axis", None) else 1
                for axis in range(value.ndim)
            ]
            scale, zero_point = (each.reshape(shape) for each in self._scales[node])
        result = (((value / scale).round_() + zero_point).clamp_(low, high) - zero_point) * scale
        if node.args[0].op == "get_attr" and not self._state:
            self._weights[node] = result
        return result
