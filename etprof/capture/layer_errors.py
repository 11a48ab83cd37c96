"""The error of each tapped tensor, against three references, accumulated over the samples."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etprof.analysis.metrics import Noise
from etprof.capture import graph, probe
from etprof.capture.export import Subject
from etprof.capture.inputs import Batch, to_numpy
from etprof.capture.probe import Tap
from etprof.capture.ranges import Ranges
from etprof.formats.tensors import Pair
from etprof.records.measurement import LayerError


class LayerErrors:
    """`built` is the graph as quantized. Without it the taps are too sparse to feed layers the runtime's inputs."""

    def __init__(
        self,
        subject: Subject,
        taps: Sequence[Tap],
        built: ExportedProgram | None,
        ranges: Ranges | None,
    ) -> None:
        self._subject, self._taps, self._built, self._ranges = subject, taps, built, ranges
        self._noise: dict[tuple[Tap, str], Noise] = defaultdict(Noise)
        self.first: dict[str, Pair] = {}  # the first sample's tensors, by call

    def add(self, batch: Batch, outputs: Sequence[Any]) -> None:
        program = self._subject.program
        self._compare(program, batch, outputs, "drift")
        if self._built:
            self._compare(program, batch, outputs, "local")
        if self._built and self._built is not program:
            self._compare(self._built, batch, outputs, "backend")

    def _compare(
        self, program: ExportedProgram, batch: Batch, outputs: Sequence[Any], against: str
    ) -> None:
        taps = {tap.built if against == "backend" else tap.reference: tap for tap in self._taps}
        inputs = dict(
            zip(*(each.graph_signature.user_inputs for each in (program, self._built or program)))
        )

        def visit(node: Node, value: Any) -> Any:
            tap = taps.get(node.name)
            if against == "drift" and self._ranges:
                self._ranges.see(tap.built or "" if tap else inputs.get(node.name, ""), value)
            if tap is None or tuple(value.shape) != np.shape(outputs[tap.output]):
                return value
            actual = outputs[tap.output]
            expected = (
                probe.rounded(value, tap.quantization)
                if against == "backend" and tap.quantization
                else value
            )
            self._noise[tap, against].add(to_numpy(expected), actual)
            if against != "drift":
                return probe.overwrite(node, value, torch.from_numpy(actual).to(value.dtype))
            if tap.call not in self.first:
                self.first[tap.call] = (
                    to_numpy(value).copy(),
                    actual,
                )  # a later in-place call may change `value`
            return value

        graph.run(program, batch.flat(), visit, self._subject.stateful)

    def result(self) -> tuple[LayerError, ...]:
        """A call with several results has the errors of the worst."""
        worst: dict[str, LayerError] = {}
        for tap in self._taps:
            drift, local = self._noise[tap, "drift"], self._noise[tap, "local"]
            backend = local if self._built is self._subject.program else self._noise[tap, "backend"]
            steps = (
                math.sqrt(backend.noise / backend.count) / tap.quantization[0]
                if tap.quantization and backend.count
                else math.nan
            )
            error = LayerError(
                tap.call,
                drift.sqnr_db,
                float(drift.largest),
                local.sqnr_db,
                backend.sqnr_db,
                steps,
                drift.non_finite,
            )
            if not math.isnan(error.sqnr_db):
                worst[tap.call] = min(
                    worst.get(tap.call, error), error, key=lambda each: each.sqnr_db
                )
        return tuple(worst.values())
