"""Measures a scenario of phases, such as prefill and then decode. State lasts from call to call."""

from collections.abc import Sequence
from dataclasses import replace

from etprof.devices.environment import describe_environment
from etprof.errors import EtprofError
from etprof.lowering.built_program import Built, Plan
from etprof.measure.error import error_loop
from etprof.measure.phase import Phase
from etprof.measure.time import pytorch_timing, timing_loop
from etprof.measure.time.pytorch_timing import PyTorchSide
from etprof.measure.time.timing_loop import Timed


def check_device(plan: Plan) -> None:
    """Call this before building, so that no build is wasted on a device that cannot run it."""
    if not plan.connection.can_step:
        cause = "a runner starts afresh for each call, so state such as a cache would not last"
        raise EtprofError("Choosing the device", cause, "a device with Python, without runner=")


def measure(
    built: Built,
    phases: Sequence[Phase],
    plan: Plan,
    pytorch: PyTorchSide | None = None,
    with_outputs: bool = True,
) -> Timed:
    """The times of each phase, and its errors if the program was built here.

    PyTorch's times are of the modules that were exported, unless `pytorch` says what to time. A
    scenario that compares the outputs in its own way passes `with_outputs=False`.
    """
    methods = [built.for_method(phase.method) for phase in phases]
    subjects = [each.graphs.blueprint.subject for each in methods if each.graphs]
    if subjects and not pytorch:
        pytorch = pytorch_timing.prepare(subjects, phases)
    timed = timing_loop.time_phases({"only": built}, phases, plan, pytorch)["only"]
    if isinstance(timed, EtprofError):
        raise timed

    parts = timed.phases
    if plan.errors and subjects:
        plan.progress("Measuring errors")
        phases = _as_one_sequence(phases)
        # The program is unloaded again before the probe needs the memory.
        with built.open_runner(plan) as runner:
            outputs = list(error_loop.run_samples(phases, built, runner))
        parts = error_loop.compare_phases(phases, parts, subjects, outputs, plan, with_outputs)

    environment = describe_environment(plan.threads)
    parts = [
        part.with_fields(environment=environment | part.measurement.environment) for part in parts
    ]
    return Timed(parts, timed.runs)


def _as_one_sequence(phases: Sequence[Phase]) -> list[Phase]:
    """Mark every sample but the very first as continuing from the one before it."""
    marked: list[Phase] = []
    for phase in phases:
        samples = [replace(batch, continues=True) for batch in phase.error_calls]
        if not marked:
            samples[0] = replace(samples[0], continues=False)
        marked.append(replace(phase, samples=samples))
    return marked
