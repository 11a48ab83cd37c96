"""Builds and runs the probe, and trusts it only while its outputs are the shipped program's."""

from contextlib import ExitStack
from typing import Any

import numpy as np

from etprof.analysis.attribution import attribute
from etprof.analysis.metrics import Noise
from etprof.capture import lowering, probe, rebuild
from etprof.capture.built import Built, Plan
from etprof.capture.devices.session import Runnable
from etprof.capture.export import Subject
from etprof.capture.inputs import Batch
from etprof.capture.layer_errors import LayerErrors
from etprof.capture.ranges import Ranges
from etprof.capture.workload import arrays_of
from etprof.delegates import programs
from etprof.errors import EtprofError, stage
from etprof.formats import tensors
from etprof.formats.folder import Folder

_SAME_DB = 100  # two programs that differ only in the order of a sum agree at least this well


class Probing:
    """Gathers per-layer errors, sample by sample. The probe runs until `stack` closes."""

    def __init__(self, subject: Subject, built: Built, plan: Plan, stack: ExitStack) -> None:
        self._failure = ""  # why its tensors cannot be trusted
        self._is_identical = True
        try:
            with stage("Building the probe", ""):
                self._start(subject, built, plan, stack)
        except EtprofError as error:
            self._fail(error)

    def _start(self, subject: Subject, built: Built, plan: Plan, stack: ExitStack) -> None:
        graphs = built.graphs or rebuild.lower_again(subject, built)
        calls = {call.id: call for call in built.measurement.calls}
        fused = attribute(built.measurement).groups.values()
        groups = [[calls[member] for member in group] for group in fused]
        taps = probe.add_taps(graphs.edge, subject.program, graphs.quantized, groups)

        manager, simulator = lowering.lower_probe(graphs.edge, graphs.blueprint.backend)
        scratch = Folder()
        stack.callback(scratch.discard)
        pte = lowering.write_pte(manager, scratch)
        del manager
        lowering.free_memory()

        self._runnable = Runnable(pte, programs.read(pte))
        place = simulator or plan.connection
        self._runner = stack.enter_context(place.open(self._runnable, plan.threads))
        self._ranges = Ranges(graphs.quantized, built.measurement.calls)
        self._errors = LayerErrors(subject, taps, graphs.quantized, self._ranges)

    def add(self, batch: Batch, shipped: list[Any]) -> None:
        """`shipped` are the shipped program's outputs for `batch`."""
        if self._failure:
            return
        try:
            with stage("Comparing the layers", ""):
                (tapped,) = self._runner.outputs([self._runnable.call(arrays_of(batch))])
                self._check_agreement(shipped, tapped)
                if not self._failure:
                    self._errors.add(batch, tapped)
        except EtprofError as error:
            self._fail(error)

    def _check_agreement(self, shipped: list[Any], tapped: list[Any]) -> None:
        for ours, theirs in zip(shipped, tapped):
            if not isinstance(ours, np.ndarray):
                continue
            difference = Noise()
            difference.add(ours, theirs)
            if difference.noise:
                self._is_identical = False
            if difference.sqnr_db < _SAME_DB:
                self._failure = (
                    "the probe build's output differs from the shipped program's "
                    f"({difference.sqnr_db:.0f} dB)"
                )
                return

    def _fail(self, error: EtprofError) -> None:
        self._failure = f"{error.stage.lower()} failed: {error.cause}"

    def finish(self, built: Built) -> Built:
        """`built` with the per-layer errors, or with a note on why there are none."""
        if not self._failure:
            built = built.with_fields(quantization=self._ranges.result())
            return add_layer_errors(built, self._errors).with_facts(
                probe_identical=self._is_identical
            )
        note = f"There are no per-layer errors, because {self._failure.rstrip('.')}."
        if not built.graphs:
            note += " If it was made with a quantizer, partitioners or passes of your own, "
            note += "pass them as recipe=."
        return built.with_notes(note)


def add_layer_errors(built: Built, errors: LayerErrors) -> Built:
    """The first sample's tensors are kept in a file, for `Profile.tensors`."""
    with built.folder.create(".tensors.npz") as path:
        tensors.write(path, errors.first)
    built = built.with_files(tensors=built.folder.file(".tensors.npz"))
    return built.with_fields(errors=errors.result())
