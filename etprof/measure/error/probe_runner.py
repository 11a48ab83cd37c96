"""Builds and runs the probe: a second build of the program that also returns each layer's tensor.

Its tensors are trusted only as long as its outputs agree with those of the real program.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from torch.export import ExportedProgram

from etprof.analysis.accuracy.metrics import Noise
from etprof.analysis.attribution.kernel_owners import attribute
from etprof.delegates import programs
from etprof.devices.session import Runnable
from etprof.errors import EtprofError, stage
from etprof.formats.folder import Folder
from etprof.lowering import to_executorch
from etprof.lowering.built_program import Built, Plan
from etprof.lowering.given import rebuild
from etprof.lowering.recipes import Blueprint
from etprof.measure.error import probe_graph
from etprof.measure.error.dynamic_scales import find_layers_scaled_by_token
from etprof.measure.error.layer_errors import LayerErrors, States
from etprof.measure.error.probe_graph import Tap
from etprof.measure.error.ranges import Ranges
from etprof.measure.phase import Phase
from etprof.model import graph
from etprof.model.export import Subject
from etprof.model.inputs import Batch
from etprof.model.workload import arrays_of

_SAME_DB = 100  # two programs that differ only in the order of a sum agree at least this well


class Probe:
    """Collects the per-layer errors of each phase. The probe stays loaded until `stack` closes."""

    def __init__(
        self,
        phases: Sequence[Phase],
        parts: Sequence[Built],
        subjects: Sequence[Subject],
        plan: Plan,
        stack: ExitStack,
    ) -> None:
        self._phases = phases
        self._methods = [part.runnable.program.methods[0].name for part in parts]
        self._failure: EtprofError | None = None
        self._is_identical = [True for _ in phases]
        self._errors: list[LayerErrors] = []
        try:
            with stage("Building the probe", ""):
                self._start(parts, subjects, plan, stack)
        except EtprofError as error:
            self._failure = error

    def _start(
        self, parts: Sequence[Built], subjects: Sequence[Subject], plan: Plan, stack: ExitStack
    ) -> None:
        plan.connection.expect_program(plan.threads)
        edges: dict[str, ExportedProgram] = {}
        blueprints = {}
        taps: dict[str, list[Tap]] = {}
        states: States = {}
        for method, part, subject in zip(self._methods, parts, subjects):
            graphs = part.graphs or rebuild.lower_again(subject, part)
            if method not in edges:
                blueprints[method] = graphs.blueprint
                edges[method], taps[method] = _tap_layers(subject, part, graphs)
            ranges = Ranges(graphs.quantized, part.measurement.calls)
            by_token = find_layers_scaled_by_token(part.measurement)
            corrected = _corrected_program(graphs.blueprint)
            self._errors.append(
                LayerErrors(
                    subject, taps[method], graphs.quantized, ranges, states, by_token, corrected
                )
            )

        manager, simulator = to_executorch.lower_probe(edges, blueprints)
        scratch = Folder()
        stack.callback(scratch.discard)
        pte = to_executorch.write_pte(manager, scratch)
        del manager, edges
        to_executorch.free_memory()
        first, *others = taps
        runnable = Runnable(pte, programs.read(pte, first), other_methods=tuple(others))
        place = simulator or plan.connection
        self._runner = stack.enter_context(place.open(runnable, plan.threads))

    def add(self, number: int, batch: Batch, program_outputs: list[Any]) -> None:
        """Add a sample of the phase with this number."""
        if self._failure:
            return
        try:
            with stage("Comparing the layers", ""):
                if not batch.continues:
                    self._runner.restart()
                step = self._methods[number], arrays_of(batch)
                tapped = self._runner.advance(step, spooled=True)
                self._is_identical[number] &= _check_agreement(program_outputs, tapped)
                self._errors[number].add(batch, tapped)
        except EtprofError as error:
            self._failure = error

    def finish(self, number: int, built: Built) -> Built:
        """Add the per-layer errors of that phase, or a note on why there are none."""
        if not self._failure:
            suffix = self._phases[number].suffix(".tensors.npz")
            built = add_layer_errors(built, self._errors[number], suffix)
            return built.with_facts(probe_identical=self._is_identical[number])
        reason = f"{self._failure.stage.lower()} failed: {self._failure.cause.rstrip('.')}"
        note = f"There are no per-layer errors, because {reason}."
        if not built.graphs:
            note += " If it was made with a quantizer, partitioners or passes of your own, "
            note += "pass them as recipe=."
        return built.with_notes(note)


def _corrected_program(blueprint: Blueprint) -> ExportedProgram | None:
    """The float graph whose tensors match the program's, if that is not the model's own."""
    if not blueprint.changes_float_weights:
        return None
    if blueprint.reference:
        cause = "the recipe's corrections changed the model's inner tensors and not the reference's"
        raise EtprofError("Building the probe", cause)
    return blueprint.float_program


def _tap_layers(
    subject: Subject, built: Built, graphs: to_executorch.Graphs
) -> tuple[ExportedProgram, list[Tap]]:
    """A copy of the method's edge graph that also returns each layer's tensor."""
    calls = built.measurement.calls_by_id()
    fused = attribute(built.measurement).groups.values()
    unreadable = graphs.blueprint.backend.unreadable_calls(built.measurement.calls)
    groups = [[calls[member] for member in group] for group in fused if group[-1] not in unreadable]
    edge = graph.copy_sharing_weights(graphs.edge)
    return edge, probe_graph.add_taps(edge, subject.program, graphs.quantized, groups)


def _check_agreement(program_outputs: Sequence[Any], probe_outputs: Sequence[Any]) -> bool:
    """Whether the outputs are identical. Raises if they differ by more than rounding."""
    is_identical = True
    for expected, actual in zip(program_outputs, probe_outputs):
        if not isinstance(expected, np.ndarray):
            continue
        difference = Noise()
        difference.add(expected, actual)
        if difference.sqnr_db < _SAME_DB:
            cause = (
                "the probe build's output differs from the shipped program's "
                f"({difference.sqnr_db:.0f} dB)"
            )
            raise EtprofError("Checking the probe", cause)
        if difference.noise:
            is_identical = False
    return is_identical


def add_layer_errors(built: Built, errors: LayerErrors, suffix: str = ".tensors.npz") -> Built:
    """This also saves the first sample's tensors in a file, for `Profile.tensors`."""
    with built.folder.create(suffix) as path:
        errors.first.save(path)
    built = built.with_files(tensors=built.folder.file(suffix))
    if errors.ranges:
        built = built.with_fields(quantization=errors.ranges.result())
    return built.with_fields(errors=errors.result())
