"""Measures one program at several thread counts or input sizes, with interleaved runs."""

import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from etprof import devices
from etprof.errors import EtprofError
from etprof.lowering.built_program import Built, Plan
from etprof.measure.error import error_loop
from etprof.measure.phase import Phase
from etprof.measure.time import pytorch_timing, timing_loop
from etprof.measure.time.pytorch_timing import PyTorchSide
from etprof.measure.time.runtime_timing import RuntimeSide
from etprof.model.workload import Workload
from etprof.records.measurement import EXAMPLE, Varied


@dataclass(frozen=True)
class Variant:
    built: Built
    workload: Workload
    threads: int
    label: str  # goes into the names of its files

    @property
    def phase(self) -> Phase:
        return Phase(self.label, "", [self.workload.example], self.workload.samples)


def add_times(
    variants: Mapping[str, Variant], argument: str, plan: Plan
) -> tuple[dict[str, Built | EtprofError], dict[str, error_loop.ProgramOutputs]]:
    """Time the variants. Also return their outputs for the samples, where those are few."""
    known: dict[str, error_loop.ProgramOutputs] = {}

    def run_samples(name: str, side: RuntimeSide) -> None:
        workload, built = variants[name].workload, variants[name].built
        if error_loop.can_run_after_timing(workload, built, plan):
            known[name] = error_loop.run_after_timing(workload, built, side.session)

    varied = Varied(argument, uuid.uuid4().hex)
    builds = {name: each.built.with_fields(varied=varied) for name, each in variants.items()}
    settings = {name: _setting(each) for name, each in variants.items()}
    timed = timing_loop.time_phases(builds, (), plan, None, (), run_samples, settings)
    torch.set_num_threads(plan.threads)
    results = {
        name: each if isinstance(each, EtprofError) else each.phases[0]
        for name, each in timed.items()
    }
    return results, known


def _setting(variant: Variant) -> timing_loop.Setting:
    phases, subject = [variant.phase], variant.workload.subject
    if subject is None:
        return timing_loop.Setting(phases, variant.threads, None)
    side = pytorch_timing.prepare([subject], phases)
    own = _ThreadedSide(_with_threads(side.timer, variant.threads), side.profilers, variant.threads)
    return timing_loop.Setting(phases, variant.threads, own)


@dataclass(frozen=True)
class _ThreadedSide(PyTorchSide):
    """PyTorch's thread count belongs to the process, so each turn sets it again."""

    threads: int

    def profile(self, count: int) -> None:
        _with_threads(super().profile, self.threads)(count)


def _with_threads(timer: Callable[[int], Any], threads: int) -> Callable[[int], Any]:
    def time_runs(count: int) -> Any:
        torch.set_num_threads(threads)
        return timer(count)

    return time_runs


def share_errors(measured: Built, other: Built) -> Built:
    """Give `other` the errors of `measured`, which is the same program on the same inputs."""
    found = measured.measurement
    other = other.with_files(tensors=measured.artifacts.tensors)
    return other.with_fields(
        errors=found.errors,
        outputs=found.outputs,
        quantization=found.quantization,
        error_source=found.error_source,
        simulated_recipes=found.simulated_recipes,
        facts=found.facts | other.measurement.facts,
        notes=(*other.measurement.notes, *found.notes),
    )


def add_errors_by_size(
    variants: Mapping[str, Variant], known: Mapping[str, error_loop.ProgramOutputs], plan: Plan
) -> dict[str, Built]:
    """Each size is one phase of the error loop, so that they all share one probe."""
    first = next(iter(variants.values()))
    subject = first.workload.subject
    assert subject
    plan.progress("Measuring errors")
    phases = [each.phase for each in variants.values()]
    parts = [each.built for each in variants.values()]
    outputs: error_loop.ProgramOutputs
    with ExitStack() as stack:
        if error_loop.needs_this_machine(first.workload, plan):
            plan = replace(plan, connection=stack.enter_context(devices.connect(None)))
            parts = [part.with_notes(error_loop.MEASURED_HERE) for part in parts]
            runner = stack.enter_context(first.built.open_runner(plan))
            outputs = error_loop.run_samples(phases, first.built, runner)
        else:
            outputs = [
                (number, batch, actual)
                for number, name in enumerate(variants)
                for _, batch, actual in known[name]
            ]
        parts = error_loop.compare_phases(phases, parts, [subject] * len(parts), outputs, plan)
    results = {}
    for (name, variant), part in zip(variants.items(), parts):
        if variant.workload.is_blank:
            part = part.with_facts(inputs_blank=True)
        results[name] = part.with_fields(error_source=EXAMPLE)
    return results
