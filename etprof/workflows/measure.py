"""Measures programs against one float model: times in turns, then errors one program at a time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from etprof.analysis.metrics import Metric
from etprof.capture import eager, recipes, timing, toolchain
from etprof.capture.backends.backend import Runner
from etprof.capture.devices.runtime import Runtime
from etprof.capture.export import Subject
from etprof.capture.inputs import Batch, Data, to_numpy
from etprof.errors import EtprofError, stage
from etprof.formats import etdump
from etprof.records.measurement import HOST, Measurement
from etprof.records.recipe import Recipe
from etprof.results.profile import Profile
from etprof.workflows import errors
from etprof.workflows.target import Target


@dataclass
class Settings:
    example: Batch
    threads: int
    runs: int | None
    progress: toolchain.Progress
    samples: Iterable[Batch] = ()
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    baselines: dict[str, timing.Timer] = field(
        default_factory=dict
    )  # timed in turn with the rest, into `timings`


def named_metrics(
    metrics: Mapping[str, Metric] | Sequence[Metric] | Metric | None,
) -> dict[str, Metric]:
    with stage(
        "Reading the arguments",
        "give metrics= a mapping from names to functions of (reference, actual)",
    ):
        listed = [metrics] if callable(metrics) else metrics or ()
        named = (
            dict(listed)
            if isinstance(listed, Mapping)
            else {each.__name__: each for each in listed}
        )
        if not all(map(callable, named.values())):
            raise TypeError("a metric is not a function")
    return named


def choose_data(
    subject: Subject,
    settings: Settings,
    calibration: Any,
    samples: Any,
    passes: int = 1,
    dynamic: bool = False,
) -> Iterable[Batch]:
    """Set the samples in `settings`, and return the calibration data. Each will be read `passes` times."""
    ranges = None if calibration is None else subject.data("calibration", calibration, dynamic)
    if samples is not None:
        settings.samples = (
            ranges
            if samples is calibration and ranges
            else subject.data("samples", samples, dynamic)
        )
    elif ranges:
        settings.samples = ranges.first()
        count = len(settings.samples)
        settings.notes.append(
            f"Errors were measured on the first {count} calibration batch{'es' * (count > 1)}. "
            "Pass samples= for other data."
        )
    else:
        settings.samples = [subject.example]
        settings.notes.append(
            "Errors were measured on the example input alone. Pass samples= for more data."
        )
    for data in (ranges, settings.samples):
        if isinstance(data, Data) and (passes > 1 or ranges is settings.samples):
            data.make_repeatable()
    return ranges or [subject.example]


def calibration_notes(recipe: Recipe, calibration: Iterable[Batch]) -> tuple[str, ...]:
    if not recipes.calibrates(recipe):
        return ()
    if not isinstance(calibration, Data):
        return (
            "Quantization ranges were calibrated on the example input alone. Pass calibration= with real data.",
        )
    return (
        f"{calibration.dropped} calibration rows did not fill a batch, and were left out.",
    ) * bool(calibration.dropped)


def measure(
    subject: Subject | None, targets: Mapping[str, Target], settings: Settings
) -> dict[str, Profile | EtprofError]:
    """A profile of each target, or why there is none."""
    results: dict[str, Profile | EtprofError] = {}

    def each(step: Callable[[str, Target], None]) -> None:
        for name, target in targets.items():
            if name not in results:
                try:
                    step(name, target)
                except EtprofError as error:
                    results[name] = error

    inputs = [to_numpy(leaf) for leaf in settings.example.flat()]
    runners: dict[str, Runner] = {}
    timers: dict[tuple[str, str], timing.Timer] = {}
    first_ms = [0.0]
    with ExitStack() as stack:

        def start(name: str, target: Target) -> None:
            if not target.runs:
                return
            try:
                runners[name] = started = stack.enter_context(target.runner(settings.threads))
            except EtprofError as error:
                if not target.measurement.trace:
                    raise
                settings.notes.append(
                    f"There are no errors, because {error.cause}. Pass debug_buffer= to add them."
                )
                return
            trace = target.measurement.trace
            if isinstance(started, Runtime) and (trace is None or trace.origin == HOST):
                first_ms.extend(started.time(inputs, 1))
                timers[name, "et"] = partial(started.time, inputs)
            if isinstance(started, Runtime) and trace is None:
                timers[name, "traced"] = partial(started.time, inputs, traced=True)

        settings.progress("Timing")
        each(start)
        profiler = eager.Profiler(subject) if subject and len(results) < len(targets) else None
        if subject and profiler:
            timers |= {("", "torch"): eager.timer(subject)} | {
                ("", k): t for k, t in settings.baselines.items()
            }
            first_ms += timers["", "torch"](1)
            timers["", "profiled"] = profiler.record
        times = timing.in_turns(
            timers, settings.runs or timing.default_runs(max(first_ms)), settings.threads
        )

        def finish(name: str, target: Target) -> None:
            own = {
                side: each
                for (owner, side), each in times.items()
                if owner == name or side not in ("et", "traced")
            }
            if failed := next(
                (each for each in own.values() if isinstance(each, EtprofError)), None
            ):
                raise failed
            timings = {
                side: tuple(each) for side, each in own.items() if isinstance(each, list) and each
            }
            if timings.pop("traced", None):
                _read_trace(target, runners[name])
            elif target.build:
                target.measurement = target.build.blueprint.backend.estimate(
                    target.build.manager, target.measurement
                )
            operators = profiler.operators(target.measurement.calls) if profiler else ()
            target.measurement = replace(target.measurement, timings=timings, eager=operators)

        each(finish)

    # The timed workers have gone by now, so they do not hold their weights beside a probe's.
    def compare(name: str, target: Target) -> None:
        if subject and name in runners:
            settings.progress("Measuring errors")
            errors.measure(subject, target, settings.samples, settings.metrics, settings.threads)
        results[name] = Profile(_annotated(target.measurement, subject, settings), target.artifacts)

    each(compare)
    return {name: results[name] for name in targets}


def only(results: Mapping[str, Profile | EtprofError]) -> Profile:
    (result,) = results.values()
    if isinstance(result, EtprofError):
        raise result
    return result


def _read_trace(target: Target, runner: Runner) -> None:
    assert isinstance(runner, Runtime)
    with target.folder.create(".etdp") as path:
        runner.dump(path)
    dump = target.folder.file(".etdp")
    target.artifacts = replace(target.artifacts, etdump=dump)
    target.measurement = replace(target.measurement, trace=etdump.read(dump, origin=HOST))


def _annotated(
    measurement: Measurement, subject: Subject | None, settings: Settings
) -> Measurement:
    notes = [*(subject.notes if subject else ()), *measurement.notes, *settings.notes]
    if dropped := getattr(settings.samples, "dropped", 0):
        notes.append(f"{dropped} sample rows did not fill a batch, and were left out.")
    return replace(
        measurement, notes=tuple(notes), environment=toolchain.environment(settings.threads)
    )
