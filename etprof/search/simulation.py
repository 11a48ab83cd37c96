"""Simulates quantizing any set of modules in PyTorch, by switching observers on and off."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Interpreter, Node

from etprof.analysis.accuracy.metrics import Noise, PartNoise
from etprof.analysis.accuracy.sample_noise import SampleNoise, held_to_target
from etprof.analysis.attribution import calls
from etprof.lowering import recipes
from etprof.measure.error.dynamic_scales import round_dynamically
from etprof.model import graph, inputs
from etprof.model.inputs import Batch
from etprof.model.joined_outputs import Joins
from etprof.upstream import private

_ANNOTATION = "quantization_annotation"


class Simulation(Interpreter):
    """Runs the calibrated graph, rounding each tensor whose producer or consumer is quantized."""

    def __init__(
        self,
        blueprint: recipes.Blueprint,
        samples: Sequence[Batch],
        observed: Iterable[Batch] | None = None,
    ) -> None:
        """The observers see `observed`, which by default is all of the calibration data."""
        super().__init__(recipes.calibrated(blueprint, observed))
        self.extra_traceback = False
        self.samples = samples
        self._state = blueprint.subject.snapshot(self.module)
        self._scales: dict[Node, tuple[torch.Tensor, torch.Tensor]] = {}
        self._weights: dict[Node, torch.Tensor] = {}  # a cache of rounded weights
        self._observers: dict[Node, Any] = {}
        self._layer_ids = blueprint.layer_ids
        self._places = calls.places(calls.calls_of(blueprint.subject.nodes))
        # For each annotated node, the module or the layer whose keep_float would undo it.
        self._owners: dict[Node, str] = {}
        for node in self.graph.nodes:
            if node.op == "call_module":
                module = self.module.get_submodule(node.target)
                if hasattr(module, "calculate_qparams"):
                    self._observers[node] = module
            elif node.op == "call_function" and is_annotated(node):
                self._owners[node] = self._owner(node)
        self._active: Collection[str] = ()
        self._reference = self.run_samples()
        joins = Joins(blueprint.subject)
        self.float_outputs = [blueprint.subject.outputs(batch) for batch in samples]
        self.joined = list(map(joins.places, samples, self.float_outputs))

    @property
    def modules(self) -> list[str]:
        """The modules that directly contain quantized operators, in graph order."""
        return list(dict.fromkeys(self._owners.values()))

    def _owner(self, node: Node) -> str:
        """Return the module or layer whose `keep_float` would leave this node in float.

        Some nodes are quantized along with the layer before them, and so belong to it: a ReLU that
        ends a pattern, or a reshape that inherits its input's observer.
        """
        specs = list(filter(None, node.meta[_ANNOTATION].input_qspec_map.values()))
        source: Any = next(iter(node.all_input_nodes), None)
        while source in self._observers:
            source = source.args[0]
        follows = not specs or (len(specs) == 1 and hasattr(specs[0], "edge_or_node"))
        if follows and source in self._owners:
            return self._owners[source]
        return self._place_of(node)

    def _place_of(self, node: Node) -> str:
        layer = self._layer_ids.get(graph.provenance(node).name, "")
        return self._places.get(layer, graph.module_of(node))

    def sqnr_db(self, quantized: Collection[str]) -> float:
        """The SQNR of the worst output or part of one, with only these modules quantized."""
        self._active = quantized
        return self.worst_db()

    def worst_db(self, count: int | None = None) -> float:
        """The same for the modules that are quantized now, on the first `count` samples."""
        wholes: dict[int, Noise] = defaultdict(Noise)
        parts: dict[int, PartNoise] = defaultdict(PartNoise)
        samples: dict[int, SampleNoise] = defaultdict(SampleNoise)
        simulated = self.run_samples(count)
        for outputs, expected, joined in zip(simulated, self._reference, self.joined):
            for position, actual in outputs.items():
                wholes[position].add(expected[position], actual)
                parts[position].add(expected[position], actual, joined.get(position, {}))
                samples[position].add(expected[position], actual)
        measured = []
        for position, whole in wholes.items():
            if whole.count or whole.non_finite:
                by_sample = samples[position].result()
                measured.append(held_to_target(whole.sqnr_db, by_sample, bool(self._state)))
            measured += parts[position].result().values()
        return min(measured, default=math.inf)

    def run_samples(self, count: int | None = None) -> list[dict[int, Any]]:
        """For each of the first `count` samples, the tensors among the outputs, by position."""
        found = []
        for batch in self.samples[:count]:
            if self._state and not batch.continues:
                self._state.restore_values()
            flat = batch.copy(torch.contiguous_format).flat()
            outputs = enumerate(inputs.leaves(self.run(*flat, enable_io_processing=False)))
            tensors = {position: each for position, each in outputs if torch.is_tensor(each)}
            found.append({place: inputs.to_numpy(each.clone()) for place, each in tensors.items()})
        if self._state:
            self._state.restore_values()
        return found

    def run_node(self, node: Node) -> Any:
        if node in self._observers:
            source = node.args[0]
            value = self.env[source]
            if self._is_quantized(source) and source.meta[_ANNOTATION].output_qspec:
                return self._round(node, value, source)
            return value
        if not self._is_quantized(node) or not node.meta[_ANNOTATION].input_qspec_map:
            return super().run_node(node)

        def argument(source: Node) -> Any:
            value = self.env[source]
            return self._round(source, value, node) if source in self._observers else value

        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), argument)
        return node.target(*args, **kwargs)

    def _is_quantized(self, node: Node) -> bool:
        return self._owners.get(node) in self._active

    def _round(self, node: Node, value: Any, owner: Node) -> Any:
        """Round `value` as the observer `node` would, for the layer `owner` beside it."""
        if node in self._weights:
            return self._weights[node]
        observer = self._observers[node]
        is_float = torch.is_tensor(value) and value.is_floating_point()
        if not is_float or observer.dtype.itemsize > 2:
            return value  # a bias, held in 32 bits
        low, high = observer.quant_min, observer.quant_max
        if getattr(observer, "is_dynamic", False):
            return round_dynamically(value, next(iter(node.users)), low, high)
        if node not in self._scales:
            self._scales[node] = observer.calculate_qparams()
        channel_axis = getattr(observer, "ch_axis", None)
        shape = [-1 if axis == channel_axis else 1 for axis in range(value.ndim)]
        scale, zero_point = (each.reshape(shape) for each in self._scales[node])
        level = ((value / scale).round_() + zero_point).clamp_(low, high)
        result = (level - zero_point) * scale
        if node.args[0].op == "get_attr" and not self._state:
            self._weights[node] = result
        return result


def is_annotated(node: Node) -> bool:
    return _ANNOTATION in node.meta and private.is_annotated(node.meta[_ANNOTATION])
