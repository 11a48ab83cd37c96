"""The stage that times programs, PyTorch and any baselines, all in turns."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from etprof.devices.hardware import Conditions
from etprof.devices.remote.runner_log import BUILD_ADVICE
from etprof.devices.session import Recording, Scenario, Session
from etprof.errors import EtprofError
from etprof.lowering.built_program import Built, Plan
from etprof.measure.time import interleaving, pytorch_timing
from etprof.measure.time.fixed_workload import FixedWorkloadTimer
from etprof.measure.time.interleaving import Timer
from etprof.model.workload import Workload, arrays_of
from etprof.records.measurement import HOST, Fact

EVERY_VARIANT = ""


class Series(NamedTuple):
    """Names a timer."""

    variant: str
    # Its key in `Measurement.timings`, such as "et" or "torch". The timers "traced" and "profiled"
    # run those two under their profilers, and "fixed" runs the fixed workload. Those three keep
    # their own records.
    side: str


@dataclass(frozen=True)
class Baseline:
    """Something more to time. If it fails, that costs only its own column."""

    series: Series
    title: str
    timer: Timer
    facts: dict[str, Fact] = field(default_factory=dict)


def add_times(
    workload: Workload,
    builds: Mapping[str, Built],
    plan: Plan,
    baselines: Sequence[Baseline] = (),
    afterwards: Callable[[str, Session], None] = lambda _name, _session: None,
) -> dict[str, Built | EtprofError]:
    """Each build with its times, or why it has none.

    `afterwards` is given each program that was timed, by name, while that is still loaded.
    """
    plan.progress("Timing")
    results: dict[str, Built | EtprofError] = dict(builds)
    sessions: dict[str, Session] = {}
    timers: dict[Series, Timer] = {}
    traced_only: set[str] = set()  # the variants whose traced runs give the headline time too
    first_ms = [0.0]
    with ExitStack() as stack:
        for name, built in builds.items():
            if not _is_timed(built):
                continue
            scenario = [built.runnable.call(arrays_of(workload.example))]
            try:
                session = stack.enter_context(plan.connection.open(built.runnable, plan.threads))
                # A runner may give no times. The profile then goes on without them.
                run_ms = max(session.time(scenario, 1)[0], default=0.0)
                first_ms.append(run_ms)
                results[name] = describe_run(built, session, scenario)
            except EtprofError as error:
                if not built.measurement.trace:  # a dump's times stand without a run
                    results[name] = error
                continue
            sessions[name] = session
            needs_trace = session.traces and not built.measurement.trace
            if needs_trace and _is_tracing_free(built, plan, run_ms):
                traced_only.add(name)
            elif session.times_untraced:
                timers[Series(name, "et")] = partial(time_one_step, session, scenario)
            if needs_trace:
                timers[Series(name, "traced")] = partial(session.trace, scenario)
        remaining = {name: each for name, each in results.items() if isinstance(each, Built)}
        # A device's times are never set against PyTorch's here, so one series needs no turns.
        at_once = bool(plan.connection.address) and len(timers) == 1 and not baselines

        profiler = None
        runs = plan.runs or _recorded_runs(builds)
        if workload.subject and remaining:
            time_pytorch, profiler = (
                pytorch_timing.timer(workload.subject),
                pytorch_timing.profiler(workload.subject),
            )
            if not runs:
                first_ms += time_pytorch(1)
            timers[Series(EVERY_VARIANT, "torch")] = time_pytorch
            timers |= {baseline.series: baseline.timer for baseline in baselines}
            timers[Series(EVERY_VARIANT, "profiled")] = profiler.record
        if not remaining:
            return results

        runs = runs or interleaving.default_runs(max(first_ms))
        fixed = {name: FixedWorkloadTimer(session, runs) for name, session in sessions.items()}
        timers |= {Series(name, "fixed"): timer for name, timer in fixed.items()}
        before = plan.connection.read_conditions()
        times, failures = interleaving.take_turns(timers, runs, plan.threads, at_once)
        conditions = describe_conditions(before, plan.connection.read_conditions())

        for name, built in remaining.items():
            try:
                built = _add_timings(built, name, times, failures, baselines)
                if Series(name, "traced") in timers:
                    built = _add_traced_runs(built, sessions[name], name in traced_only)
                if _is_timed(builds[name]):
                    environment = built.measurement.environment | conditions
                    built = built.with_fields(environment=environment)
                if profiler:
                    built = built.with_fields(eager=profiler.operators(built.measurement.calls))
                if name in sessions:
                    built = built.with_fields(fixed_workload=fixed[name].result)
                    afterwards(name, sessions[name])
                results[name] = built
            except EtprofError as error:
                results[name] = error
    return results


def _add_traced_runs(built: Built, session: Session, as_headline: bool) -> Built:
    (recording,) = session.collect_traces()
    built = add_trace(built, recording)
    if not as_headline:
        return built
    return built.with_fields(timings={"et": recording.trace.totals} | built.measurement.timings)


def describe_run(built: Built, session: Session, scenario: Scenario) -> Built:
    """Add what a first run tells: its memory, its device, and what that cannot measure."""
    peak = session.peak_rss_bytes(scenario)
    if peak is not None:
        built = built.with_facts(peak_rss_bytes=peak)
    machine = session.machine
    if not machine.address:
        return built
    environment = {
        "device": machine.address,
        "device_cpu": machine.processor,
        "device_os": machine.system,
        "device_cores": machine.cores,
        "device_runtime": machine.runtime,
    }
    return built.with_fields(device=machine, environment=environment)


def describe_conditions(before: Conditions, after: Conditions) -> dict[str, Fact]:
    found = {
        "governor": before.governor,
        "start_celsius": before.celsius,
        "end_celsius": after.celsius,
    }
    return {name: value for name, value in found.items() if value is not None}


def time_one_step(session: Session, scenario: Scenario, runs: int) -> list[float]:
    (times,) = session.time(scenario, runs)
    if not times:
        cause = "the runner has no event tracer and logs no times"
        raise EtprofError(f"Timing the program on {session.machine.address}", cause, BUILD_ADVICE)
    return times


def _is_timed(built: Built) -> bool:
    """Times from this machine would mean nothing beside an estimate, or a device's dump."""
    trace = built.measurement.trace
    if built.is_simulated or not built.can_run:
        return False
    return built.artifacts.pte is not None and (trace is None or trace.origin == HOST)


def _is_tracing_free(built: Built, plan: Plan, run_ms: float) -> bool:
    """What the tracer costs on another device is not known."""
    if plan.connection.address:
        return False
    return interleaving.is_tracing_free(built.runnable.program.methods[0], run_ms)


def _recorded_runs(builds: Mapping[str, Built]) -> int:
    """Beside a dump that was made on this machine, as many runs are timed as it has."""
    traces = [built.measurement.trace for built in builds.values() if _is_timed(built)]
    return max((len(trace.totals) for trace in traces if trace), default=0)


def _add_timings(
    built: Built,
    variant: str,
    times: Mapping[Series, list[float]],
    failures: Mapping[Series, EtprofError],
    baselines: Sequence[Baseline],
) -> Built:
    own = (variant, EVERY_VARIANT)
    optional = {
        baseline.series: baseline for baseline in baselines if baseline.series.variant in own
    }
    for series, error in failures.items():
        if series in optional:
            reason = error.cause.splitlines()[0].rstrip(".")
            built = built.with_notes(f"There is no time for {optional[series].title}: {reason}.")
        elif series.variant in own:
            raise error
    for baseline in optional.values():
        built = built.with_facts(**baseline.facts)
    timings = {key.side: tuple(each) for key, each in times.items() if each and key.variant in own}
    return built.with_fields(timings=timings)


def add_trace(built: Built, recording: Recording, suffix: str = ".etdp") -> Built:
    if recording.note:
        built = built.with_notes(recording.note)
    if recording.etdump is None:
        return built.with_fields(trace=recording.trace)
    with built.folder.create(suffix) as path:
        path.write_bytes(recording.etdump)
    dump = built.folder.file(suffix)
    return built.with_files(etdump=dump).with_fields(trace=replace(recording.trace, name=dump.name))
