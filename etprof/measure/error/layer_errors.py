"""The error of each layer's tensor against three references, accumulated over the samples."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etprof.analysis import operators
from etprof.analysis.accuracy.metrics import Noise
from etprof.formats import tensors
from etprof.measure.error import probe_graph
from etprof.measure.error.dynamic_scales import DynamicScales
from etprof.measure.error.probe_graph import Tap
from etprof.measure.error.ranges import Ranges
from etprof.model import graph
from etprof.model.export import Subject
from etprof.model.inputs import Batch, to_numpy
from etprof.records.measurement import LayerError

# Each of the three references has its own copy of the model's state, as the last batch left it.
States = dict[str, dict[str, torch.Tensor]]


class LayerErrors:
    """Compares the runtime's tensors with three references.

    drift:    the float model, run by itself. This includes the error of all earlier layers.
    local:    the float layer, fed the runtime's inputs, so the error is that layer's alone.
    backend:  the layer as quantized, fed the runtime's inputs, so the error is the backend's.

    `built` is the quantized graph. Without it only drift is measured, because too few tensors are
    known to feed each layer the runtime's inputs. Phases that share state pass the same `states`.
    `scaled_by_token` names the layers whose dynamic scales differ from those in `built`.
    `corrected` stands in for the float model's graph where corrections changed its inner tensors.
    """

    def __init__(
        self,
        subject: Subject,
        taps: Sequence[Tap],
        built: ExportedProgram | None,
        ranges: Ranges | None,
        states: States | None = None,
        scaled_by_token: Collection[str] = (),
        corrected: ExportedProgram | None = None,
    ) -> None:
        self._float_program = corrected or subject.program
        self._scales = DynamicScales(built, scaled_by_token) if built else None
        self._states = {} if states is None else states
        self._subject = subject
        self._taps = taps
        self._built = built
        self.ranges = ranges
        self._noise: dict[tuple[Tap, str], Noise] = defaultdict(Noise)
        self._feeds_softmax = cache(_feeds_softmax)
        self.first = tensors.Writer()  # the first sample's tensors, by layer

    def add(self, batch: Batch, outputs: Sequence[Any]) -> None:
        """Add one sample, for which the probe gave `outputs`."""
        if not batch.continues:
            self._states.clear()
        program = self._float_program
        self._compare(program, batch, outputs, "drift")
        if self._built:
            self._compare(program, batch, outputs, "local")
        if self._built and self._built is not program:
            self._compare(self._built, batch, outputs, "backend")

    def _compare(
        self, program: ExportedProgram, batch: Batch, outputs: Sequence[Any], against: str
    ) -> None:
        taps = {tap.built if against == "backend" else tap.reference: tap for tap in self._taps}
        built_inputs = (self._built or program).graph_signature.user_inputs
        as_built = dict(zip(program.graph_signature.user_inputs, built_inputs))
        state = self._states.setdefault(against, {})
        state |= graph.copy_weights(program, self._subject.state_names - state.keys())

        def visit(node: Node, value: Any) -> Any:
            tap = taps.get(node.name)
            if against == "drift" and self.ranges:
                self.ranges.see(tap.built if tap else as_built.get(node.name), value)
            if tap is None:
                return value
            actual = outputs[tap.output]
            if value.shape != np.shape(actual):
                return value
            expected = unrounded = to_numpy(value)
            if tap.quantization and program is self._built:  # the runtime rounds it too
                expected = to_numpy(tap.quantization.round(value))
            self._noise[tap, against].add(expected, actual, self._feeds_softmax(node))
            if against != "drift":
                return probe_graph.overwrite(node, value, torch.from_numpy(actual).to(value.dtype))
            self.first.add(tap.call, (unrounded, actual))
            return value

        def visit_as_built(node: Node, value: Any) -> Any:
            assert self._scales
            return self._scales.visit(node, visit(node, value))

        is_as_built = program is self._built and against != "drift"
        visitor = visit_as_built if is_as_built else visit
        graph.run(program, batch.flat(), visitor, state)

    def result(self) -> tuple[LayerError, ...]:
        """Each layer's errors. A layer with several results gets the errors of the worst one."""
        worst: dict[str, LayerError] = {}
        for tap in self._taps:
            drift = self._noise[tap, "drift"]
            local = self._noise[tap, "local"]
            backend = local if self._built is self._float_program else self._noise[tap, "backend"]
            if math.isnan(drift.sqnr_db):
                continue
            if tap.call in worst and worst[tap.call].sqnr_db <= drift.sqnr_db:
                continue
            steps = math.nan
            if tap.quantization and backend.count:
                steps = math.sqrt(backend.noise / backend.count) / tap.quantization.scale
            worst[tap.call] = LayerError(
                tap.call,
                drift.sqnr_db,
                float(drift.largest),
                local.sqnr_db,
                backend.sqnr_db,
                steps,
                drift.non_finite,
                bool(self._scales and self._scales.applies_to(tap.reference)),
            )
        return tuple(worst.values())


def _feeds_softmax(node: Node) -> bool:
    """Whether only a softmax reads the node's values, as they are or rearranged."""

    def is_softmax(reader: Node) -> bool:
        op = graph.op(reader)
        if operators.category(op) == "data movement":
            return _feeds_softmax(reader)
        return op == "softmax"

    readers = [each for each in graph.readers(node) if "_assert" not in graph.target(each)]
    return bool(readers) and all(map(is_softmax, readers))
