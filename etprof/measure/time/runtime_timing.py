"""Times and traces the phases of one program on the ExecuTorch runtime."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from etprof.devices.remote.runner_log import BUILD_ADVICE
from etprof.devices.session import Recording, Scenario, Session, Step
from etprof.errors import EtprofError
from etprof.lowering.built_program import Built, Plan
from etprof.measure.phase import Phase
from etprof.measure.time import interleaving
from etprof.measure.time.interleaving import Run, Timer
from etprof.model.inputs import Batch
from etprof.model.workload import arrays_of
from etprof.records.measurement import Samples


class RuntimeSide:
    """Loads the program and runs it once. It stays loaded until `stack` closes."""

    def __init__(self, built: Built, phases: Sequence[Phase], plan: Plan, stack: ExitStack) -> None:
        self._phases = phases
        self._timed = [_steps(built, phase, phase.calls) for phase in phases]
        self._traced = [_steps(built, each, each.to_typical_call or each.calls) for each in phases]
        self._scenario = [step for steps in self._timed for step in steps]
        self._traced_scenario = [step for steps in self._traced for step in steps]
        session = stack.enter_context(plan.connection.open(built.runnable, plan.threads))
        self.session = session
        # A device's runner may report no times. The profile then goes on without them.
        self.first_run_ms = sum(map(sum, session.time(self._scenario, 1)))
        self._peak_bytes = session.peak_rss_bytes(self._scenario)

        self.timers: dict[str, Timer] = {}
        needs_trace = session.traces and not built.measurement.trace
        # The tracer's cost is known only for this machine, and for a single call.
        self._is_trace_enough = (
            needs_trace
            and not plan.connection.address
            and len(self._scenario) == 1
            and interleaving.is_tracing_free(built.runnable.program.methods[0], self.first_run_ms)
        )
        if session.times_untraced and not self._is_trace_enough:
            self.timers["et"] = self._time
        if needs_trace:
            self.timers["traced"] = self._trace

    def _time(self, count: int) -> list[Run]:
        runs = time_runs(self.session, self._scenario, count)
        return [_by_phase(run, self._timed) for run in runs]

    def _trace(self, count: int) -> list[Run]:
        times = self.session.trace(self._traced_scenario, count) or []
        return [_by_phase(run, self._traced) for run in zip(*times)]

    @cached_property
    def _recordings(self) -> list[list[Recording]]:
        return _by_phase(self.session.collect_traces(), self._traced)

    def describe(self, built: Built, number: int) -> Built:
        """Add the memory, the device and the trace of the phase with this number."""
        if self._peak_bytes is not None:
            built = built.with_facts(peak_rss_bytes=self._peak_bytes)
        machine = self.session.machine
        if machine.address:
            environment = {
                "device": machine.address,
                "device_cpu": machine.processor,
                "device_os": machine.system,
                "device_cores": machine.cores,
                "device_runtime": machine.runtime,
            }
            built = built.with_fields(device=machine, environment=environment)
        if "traced" not in self.timers:
            return built

        phase, recordings = self._phases[number], self._recordings[number]
        if phase.to_typical_call or len(recordings) == 1:
            recording = recordings[-1]
        else:
            recording = _summed(recordings, phase)
        if self._is_trace_enough:
            timings = {"et": recording.trace.totals} | built.measurement.timings
            built = built.with_fields(timings=timings)
        return _add_trace(built, recording, phase.suffix(".etdp"))


def time_runs(session: Session, scenario: Scenario, runs: int) -> list[tuple[float, ...]]:
    """For each run of the scenario, the milliseconds of each step."""
    times = list(zip(*session.time(scenario, runs)))
    if not times:
        cause = "the runner has no event tracer and logs no times"
        raise EtprofError(f"Timing the program on {session.machine.address}", cause, BUILD_ADVICE)
    return times


def _steps(built: Built, phase: Phase, calls: Sequence[Batch]) -> list[Step]:
    runnable = built.for_method(phase.method).runnable
    return [runnable.call(arrays_of(batch)) for batch in calls]


def _by_phase(items: Sequence[Any], phases: Sequence[Scenario]) -> list[list[Any]]:
    """Split a list that has one item for each step of a run."""
    remaining = iter(items)
    return [list(islice(remaining, len(steps))) for steps in phases]


def _summed(calls: Sequence[Recording], phase: Phase) -> Recording:
    """Several calls of one method as a single run. No ETDump holds these sums."""
    traces = [each.trace for each in calls]
    events = tuple(
        replace(parts[0], durations=_add([part.durations for part in parts]), start=math.nan)
        for parts in zip(*(trace.events for trace in traces), strict=True)
    )
    trace = replace(traces[0], events=events, totals=_add([each.totals for each in traces]))
    note = (
        f"The program does {phase.name} in {len(calls)} steps, so the times of {phase.name} are "
        "sums over those steps."
    )
    return Recording(trace, note=note)


def _add(series: Sequence[Samples]) -> Samples:
    return tuple(np.sum(series, axis=0).tolist())


def _add_trace(built: Built, recording: Recording, suffix: str) -> Built:
    if recording.note:
        built = built.with_notes(recording.note)
    if recording.etdump is None:
        return built.with_fields(trace=recording.trace)
    with built.folder.create(suffix) as path:
        path.write_bytes(recording.etdump)
    dump = built.folder.file(suffix)
    return built.with_files(etdump=dump).with_fields(trace=replace(recording.trace, name=dump.name))
