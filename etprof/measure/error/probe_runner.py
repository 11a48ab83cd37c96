"""Builds and runs the probe, and trusts it only while its outputs are the shipped program's."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from etprof.analysis.accuracy.metrics import Noise
from etprof.analysis.attribution.kernel_owners import attribute
from etprof.delegates import programs
from etprof.devices.session import Runnable
from etprof.errors import EtprofError, stage
from etprof.formats.folder import Folder
from etprof.lowering import to_executorch
from etprof.lowering.backends.backend import Simulator
from etprof.lowering.built_program import Built, Plan
from etprof.lowering.given import rebuild
from etprof.measure.error import probe_graph
from etprof.measure.error.dynamic_scales import find_layers_scaled_by_token
from etprof.measure.error.layer_errors import LayerErrors
from etprof.measure.error.ranges import Ranges
from etprof.model.export import Subject
from etprof.model.inputs import Batch
from etprof.model.workload import arrays_of

_SAME_DB = 100  # two programs that differ only in the order of a sum agree at least this well


@dataclass(frozen=True)
class Probe:
    """A program that also outputs each of `taps`."""

    runnable: Runnable
    taps: list[probe_graph.Tap]
    simulator: Simulator | None


def build_probe(
    subject: Subject, built: Built, graphs: to_executorch.Graphs, stack: ExitStack
) -> Probe:
    """The probe's file lasts until `stack` closes. `graphs` is left as it was."""
    calls = {call.id: call for call in built.measurement.calls}
    fused = attribute(built.measurement).groups.values()
    unreadable = graphs.blueprint.backend.unreadable_calls(built.measurement.calls)
    groups = [[calls[member] for member in group] for group in fused if group[-1] not in unreadable]
    edge = probe_graph.copy_sharing_weights(graphs.edge)
    taps = probe_graph.add_taps(edge, subject.program, graphs.quantized, groups)

    manager, simulator = to_executorch.lower_probe(edge, graphs.blueprint)
    scratch = Folder()
    stack.callback(scratch.discard)
    pte = to_executorch.write_pte(manager, scratch)
    del manager
    to_executorch.free_memory()
    return Probe(Runnable(pte, programs.read(pte)), taps, simulator)


def check_agreement(shipped: Sequence[Any], tapped: Sequence[Any]) -> bool:
    """Whether the probe's outputs are the shipped program's to the bit. Raises if they are far."""
    is_identical = True
    for ours, theirs in zip(shipped, tapped):
        if not isinstance(ours, np.ndarray):
            continue
        difference = Noise()
        difference.add(ours, theirs)
        if difference.sqnr_db < _SAME_DB:
            cause = (
                "the probe build's output differs from the shipped program's "
                f"({difference.sqnr_db:.0f} dB)"
            )
            raise EtprofError("Checking the probe", cause)
        if difference.noise:
            is_identical = False
    return is_identical


def failure_note(error: EtprofError) -> str:
    reason = f"{error.stage.lower()} failed: {error.cause}"
    return f"There are no per-layer errors, because {reason.rstrip('.')}."


class Probing:
    """Gathers per-layer errors, sample by sample. The probe runs until `stack` closes."""

    def __init__(self, subject: Subject, built: Built, plan: Plan, stack: ExitStack) -> None:
        self._failure = ""  # the note on why its tensors cannot be trusted
        self._is_identical = True
        try:
            with stage("Building the probe", ""):
                self._start(subject, built, plan, stack)
        except EtprofError as error:
            self._failure = failure_note(error)

    def _start(self, subject: Subject, built: Built, plan: Plan, stack: ExitStack) -> None:
        plan.connection.expect_program(plan.threads)
        graphs = built.graphs or rebuild.lower_again(subject, built)
        self._probe = build_probe(subject, built, graphs, stack)
        place = self._probe.simulator or plan.connection
        self._runner = stack.enter_context(place.open(self._probe.runnable, plan.threads))
        self._ranges = Ranges(graphs.quantized, built.measurement.calls)
        by_token = find_layers_scaled_by_token(built.measurement)
        self._errors = LayerErrors(
            subject, self._probe.taps, graphs.quantized, self._ranges, scaled_by_token=by_token
        )

    def add(self, batch: Batch, shipped: list[Any]) -> None:
        """`shipped` are the shipped program's outputs for `batch`."""
        if self._failure:
            return
        try:
            with stage("Comparing the layers", ""):
                if not batch.continues:
                    self._runner.restart()
                step = self._probe.runnable.call(arrays_of(batch))
                tapped = self._runner.advance(step, spooled=True)
                self._is_identical &= check_agreement(shipped, tapped)
                self._errors.add(batch, tapped)
        except EtprofError as error:
            self._failure = failure_note(error)

    def finish(self, built: Built) -> Built:
        """`built` with the per-layer errors, or with a note on why there are none."""
        if not self._failure:
            built = built.with_fields(quantization=self._ranges.result())
            return add_layer_errors(built, self._errors).with_facts(
                probe_identical=self._is_identical
            )
        note = self._failure
        if not built.graphs:
            note += " If it was made with a quantizer, partitioners or passes of your own, "
            note += "pass them as recipe=."
        return built.with_notes(note)


def add_layer_errors(built: Built, errors: LayerErrors, suffix: str = ".tensors.npz") -> Built:
    """The first sample's tensors are kept in a file, for `Profile.tensors`."""
    with built.folder.create(suffix) as path:
        errors.first.save(path)
    built = built.with_files(tensors=built.folder.file(suffix))
    return built.with_fields(errors=errors.result())
