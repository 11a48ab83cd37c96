"""The one timing loop. It interleaves the runs of programs, of PyTorch and of any baselines."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

from etprof.devices.hardware import Conditions
from etprof.devices.session import Scenario, Session
from etprof.errors import EtprofError
from etprof.lowering.built_program import Built, Plan
from etprof.measure.phase import Phase
from etprof.measure.time import interleaving, pytorch_timing
from etprof.measure.time.fixed_workload import FixedWorkloadTimer
from etprof.measure.time.interleaving import Run, Timer
from etprof.measure.time.pytorch_timing import PyTorchSide
from etprof.measure.time.runtime_timing import RuntimeSide, time_runs
from etprof.model.workload import Workload
from etprof.records.measurement import HOST, Fact, Samples

EVERY_VARIANT = ""


class Series(NamedTuple):
    """The name of a timer."""

    variant: str
    # Its key in `Measurement.timings`, such as "et" or "torch". Three kinds of timer keep their own
    # records instead: "traced" (the runtime's tracer), "profiled" (PyTorch's profiler) and "fixed".
    side: str


@dataclass(frozen=True)
class Baseline:
    """Something else to time for comparison. If it fails, only its own column is lost."""

    series: Series
    title: str
    timer: Timer
    facts: dict[str, Fact] = field(default_factory=dict)


class Setting(NamedTuple):
    """What a variant is timed on, and with how many threads."""

    phases: Sequence[Phase]
    threads: int
    pytorch: PyTorchSide | None


class Timed(NamedTuple):
    """What timing found out about one build."""

    phases: list[Built]
    runs: dict[str, list[Run]]  # the time of every call, by side: "et" or "torch"


def add_times(
    workload: Workload,
    builds: Mapping[str, Built],
    plan: Plan,
    baselines: Sequence[Baseline] = (),
    afterwards: Callable[[str, RuntimeSide], None] | None = None,
) -> dict[str, Built | EtprofError]:
    """`time_phases` for a plain profile, whose one phase is one call with the example."""
    phases = [Phase("", "", [workload.example])]
    pytorch = pytorch_timing.prepare([workload.subject], phases) if workload.subject else None
    results = time_phases(builds, phases, plan, pytorch, baselines, afterwards)
    return {
        name: result.phases[0] if isinstance(result, Timed) else result
        for name, result in results.items()
    }


def time_phases(
    builds: Mapping[str, Built],
    phases: Sequence[Phase],
    plan: Plan,
    pytorch: PyTorchSide | None,
    baselines: Sequence[Baseline] = (),
    afterwards: Callable[[str, RuntimeSide], None] | None = None,
    own_settings: Mapping[str, Setting] | None = None,
) -> dict[str, Timed | EtprofError]:
    """For each build, the times of its phases, or the error that prevented them.

    `afterwards` is called with each build that was timed, while its program is still loaded.
    A variant in `own_settings` takes its phases, threads and PyTorch side from there.
    """
    plan.progress("Timing")
    own_settings = own_settings or {}
    shared = Setting(phases, plan.threads, pytorch)
    settings = {name: own_settings.get(name, shared) for name in builds}
    results: dict[str, Timed | EtprofError] = {}
    sides: dict[str, RuntimeSide] = {}
    timers: dict[Series, Timer] = {}
    with ExitStack() as stack:
        for name, built in builds.items():
            if not _can_be_timed(built):
                continue
            try:
                own_plan = replace(plan, threads=settings[name].threads)
                sides[name] = RuntimeSide(built, settings[name].phases, own_plan, stack)
                timers |= {Series(name, key): each for key, each in sides[name].timers.items()}
            except EtprofError as error:
                if not built.measurement.trace:  # with an ETDump's times, no run is needed
                    results[name] = error
        remaining = {name: built for name, built in builds.items() if name not in results}
        if not remaining:
            return results
        # A device's times are never compared with PyTorch's on this machine. So if there is only
        # one timer on the device, there is nothing to interleave it with.
        at_once = bool(plan.connection.address) and len(timers) == 1 and not baselines

        eager = {EVERY_VARIANT: pytorch} if pytorch else {}
        for name, setting in own_settings.items():
            if setting.pytorch and name in remaining:
                eager[name] = setting.pytorch
        asked_runs = plan.runs or _runs_in_dumps(builds)
        runs = asked_runs or _choose_runs(sides.values(), eager.values())
        # A device gets all of its runs, since it is the later ones that show it heating up.
        may_stop = not asked_runs and not plan.connection.address
        for name, side in eager.items():
            timers[Series(name, "torch")] = side.timer
            timers[Series(name, "profiled")] = side.profile  # the timed runs have warmed it up
        timers |= {baseline.series: baseline.timer for baseline in baselines}
        _pause_after_thread_pools(timers, own_settings)
        # The fixed workload does not depend on the model, so one is enough for each thread count.
        fixed: dict[int, FixedWorkloadTimer] = {}
        for name in sides:
            if settings[name].threads not in fixed:
                timer = FixedWorkloadTimer(sides[name].session, runs)
                timers[Series(name, "fixed")] = fixed[settings[name].threads] = timer
        before = plan.connection.read_conditions()
        shared_threads = 1 if own_settings else plan.threads
        times, failures = interleaving.take_turns(timers, runs, shared_threads, at_once, may_stop)
        conditions = _describe_conditions(before, plan.connection.read_conditions())

        for name, built in remaining.items():
            own = {key.side: each for key, each in times.items() if each and _is_about(key, name)}
            own.pop("traced", None)  # the ETDump has these times
            setting = settings[name]
            try:
                parts = []
                for number, phase in enumerate(setting.phases):
                    part = _add_baselines(built.for_method(phase.method), name, failures, baselines)
                    part = part.with_fields(timings=_phase_times(own, phase, number))
                    if name in sides:
                        part = sides[name].describe(part, number)
                        part = part.with_fields(fixed_workload=fixed[setting.threads].result)
                    if _can_be_timed(built):
                        environment = part.measurement.environment | conditions
                        part = part.with_fields(environment=environment)
                    if setting.pytorch and phase.name in setting.pytorch.profilers:
                        profiler = setting.pytorch.profilers[phase.name]
                        part = part.with_fields(eager=profiler.operators(part.measurement.calls))
                    parts.append(part)
                if afterwards and name in sides:
                    afterwards(name, sides[name])
                results[name] = Timed(parts, own)
            except EtprofError as error:
                results[name] = error
    return {name: results[name] for name in builds}


def time_one_step(session: Session, scenario: Scenario, runs: int) -> list[float]:
    """The milliseconds of each run, for a scenario of a single call."""
    return [run_ms for (run_ms,) in time_runs(session, scenario, runs)]


def _can_be_timed(built: Built) -> bool:
    """Times from this machine would mean nothing beside an estimate or a device's ETDump."""
    trace = built.measurement.trace
    if built.is_simulated or not built.can_run:
        return False
    return built.artifacts.pte is not None and (trace is None or trace.origin == HOST)


def _runs_in_dumps(builds: Mapping[str, Built]) -> int:
    """If an ETDump from this machine was given, time as many runs as it has. Otherwise 0."""
    traces = [built.measurement.trace for built in builds.values() if _can_be_timed(built)]
    return max((len(trace.totals) for trace in traces if trace), default=0)


def _pause_after_thread_pools(timers: dict[Series, Timer], settings: Mapping[str, Setting]) -> None:
    """Pause only where the next timer uses another thread pool, since many pauses add up."""
    threaded = [name for name, setting in settings.items() if setting.threads > 1]
    for name in threaded:
        series = Series(name, "traced" if Series(name, "traced") in timers else "et")
        if series in timers:
            timers[series] = interleaving.then_settle(timers[series], is_pytorch=False)
    # Each variant's runtime has a pool of its own, but PyTorch has one for all variants.
    profiled = [series for series in timers if series.side == "profiled"]
    if threaded and profiled:
        timers[profiled[-1]] = interleaving.then_settle(timers[profiled[-1]], is_pytorch=True)


def _choose_runs(sides: Iterable[RuntimeSide], eager: Iterable[PyTorchSide]) -> int:
    """The slowest side sets the number of runs. The run that finds its speed is not counted."""
    first_ms = [side.first_run_ms for side in sides]
    for pytorch in eager:
        first_ms += [sum(map(sum, run)) for run in pytorch.timer(1)]
    return interleaving.default_runs(max(first_ms, default=0.0))


def _is_about(series: Series, variant: str) -> bool:
    return series.variant in (variant, EVERY_VARIANT)


def _phase_times(sides: Mapping[str, list[Run]], phase: Phase, number: int) -> dict[str, Samples]:
    """By side, the phase's milliseconds in each run."""
    combine = fmean if phase.to_typical_call else sum
    return {side: tuple(combine(run[number]) for run in runs) for side, runs in sides.items()}


def _add_baselines(
    built: Built,
    variant: str,
    failures: Mapping[Series, EtprofError],
    baselines: Sequence[Baseline],
) -> Built:
    """Add the baselines' facts, and a note on each that failed. Any other failure is raised."""
    own = {each.series: each for each in baselines if _is_about(each.series, variant)}
    for series, error in failures.items():
        if series in own:
            reason = error.cause.splitlines()[0].rstrip(".")
            built = built.with_notes(f"There is no time for {own[series].title}: {reason}.")
        elif _is_about(series, variant):
            raise error
    for baseline in own.values():
        built = built.with_facts(**baseline.facts)
    return built


def _describe_conditions(before: Conditions, after: Conditions) -> dict[str, Fact]:
    found = {
        "governor": before.governor,
        "start_celsius": before.celsius,
        "end_celsius": after.celsius,
    }
    return {name: value for name, value in found.items() if value is not None}
