"""Times the model in PyTorch: whole runs with a clock, and each operator with `torch.profiler`."""

import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as hooks

from etprof.analysis.attribution import pytorch_ops
from etprof.devices import warm_up
from etprof.measure.phase import Phase
from etprof.measure.time.interleaving import Run
from etprof.model import graph
from etprof.model.export import Subject
from etprof.model.inputs import Batch
from etprof.records.graph import Call
from etprof.records.measurement import EagerOp
from etprof.upstream import private, quiet

# Only this share of the runs is profiled, since reading the events can cost more than the runs.
_PROFILED_SHARE = 0.4
# The profiler's C++ library announces every start and stop, as "USDT:date time 7:7 File.cpp:39] ".
# The pattern is not anchored, because the message may follow the progress bar on the same line.
_PROFILER_LOG = rb"[A-Z]+:\S+ \S+ \d+:\d+ \w+\.cpp:\d+\] "
_RUN = "etprof run"
_MODULE = "etprof module "

Calls = list[list[Callable[[], Any]]]  # one run: for each phase, a function for each of its calls


class _OpenModule(NamedTuple):
    name: str
    end_ns: int


class _Operator(NamedTuple):
    module: str
    name: str
    start_ms: float
    duration_ms: float


@dataclass(frozen=True)
class PyTorchSide:
    """How PyTorch runs a scenario: whole runs for the times, and each phase under the profiler."""

    timer: Callable[[int], list[Run]]
    profilers: Mapping[str, "Profiler"]  # by phase. A phase with none has no per-layer times.

    def profile(self, count: int) -> None:
        for each in self.profilers.values():
            each.record(count)


def prepare(subjects: Sequence[Subject], phases: Sequence[Phase]) -> PyTorchSide:
    """Each phase has one subject: the module that its method was exported from."""

    def prepare_run() -> Calls:
        return [
            [_call(subject, subject.model, batch) for batch in phase.calls]
            for subject, phase in zip(subjects, phases)
        ]

    def reset() -> None:
        for subject in subjects:
            subject.reset()

    def prepare_phase(number: int) -> Callable[[], Any]:
        """Make all the calls before the one to profile, so that it starts from their state."""
        subject, phase = subjects[number], phases[number]
        for call in itertools.chain(*prepare_run()[:number]):
            call()
        *earlier, profiled = phase.to_typical_call or phase.calls
        for batch in earlier:
            _call(subject, subject.model, batch)()
        return partial(_forward, subject, profiled.copy())

    # Operators can be paired with layers only within a single call.
    profilers = {
        phase.name: Profiler(subjects[number].model, partial(prepare_phase, number), reset)
        for number, phase in enumerate(phases)
        if phase.to_typical_call or len(phase.calls) == 1
    }
    return PyTorchSide(timer_of_calls(prepare_run, reset), profilers)


def timer(subject: Subject, model: Callable[..., Any]) -> Callable[[int], list[Run]]:
    """Times a stand-in for the subject, such as its compiled form, on the subject's example."""
    return timer_of_calls(lambda: [[_call(subject, model, subject.example)]], subject.reset)


def timer_of_calls(
    prepare_run: Callable[[], Calls], reset: Callable[[], None] = lambda: None
) -> Callable[[int], list[Run]]:
    """`prepare_run` gives the calls of one run, and `reset` follows the run. Neither is timed."""
    shortest_ms = 0.0

    def time_run(calls: Calls) -> Run:
        run = [[_time_call(call) for call in phase] for phase in calls]
        reset()
        return run

    def time_runs(count: int) -> list[Run]:
        nonlocal shortest_ms
        if warm_up.runs_needed(shortest_ms):
            time_run([phase[:1] for phase in prepare_run()])  # one call of each phase is enough
        runs = [time_run(prepare_run()) for _ in range(count)]
        shortest_ms = min(map(min, runs[-1]))
        return runs

    return time_runs


def _time_call(call: Callable[[], Any]) -> float:
    start = time.perf_counter_ns()
    call()
    return (time.perf_counter_ns() - start) / 1e6


def _call(subject: Subject, model: Callable[..., Any], batch: Batch) -> Callable[[], Any]:
    if subject.writes_inputs:
        batch = batch.copy()
    return partial(model, *batch.args, **batch.kwargs)


def _forward(subject: Subject, batch: Batch) -> None:
    if not subject.is_graph:
        subject.model(*batch.args, **batch.kwargs)
        return

    # An exported graph has no modules to hook, so mark each node with its module's name.
    def around(node: torch.fx.Node) -> Any:
        return private.record_function(_MODULE + graph.module_of(node))

    subject.run_graph(batch, lambda _, value: value, around)


class Profiler:
    """Collects profiled runs of the user's own model, a few at a time.

    `prepare` gives a function that makes one run, and `reset` follows each. Neither is recorded.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        prepare: Callable[[], Callable[[], Any]],
        reset: Callable[[], None] = lambda: None,
    ) -> None:
        self._prepare, self._reset = prepare, reset
        self._runs: list[list[_Operator]] = []
        self._timed_runs = 0
        self._names: dict[int, str] = {}  # each module's first name, by its id
        self._aliases: dict[str, str] = {}  # each module's first name, by each of its names
        for name, module in model.named_modules(remove_duplicate=False):
            self._aliases[name] = self._names.setdefault(id(module), name)

    def record(self, count: int) -> None:
        """Record one turn of runs under torch.profiler, after warming up.

        These runs are interleaved with the timed ones, but do not count: profiling slows a run.
        """
        last_run = self._runs[-1] if self._runs else []
        last_ms = sum(op.duration_ms for op in last_run)
        warm_ups = warm_up.runs_needed(last_ms, are_caches_warm=True)  # timed runs came just before
        self._timed_runs += count
        wanted = math.ceil(self._timed_runs * _PROFILED_SHARE)
        profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
        with quiet.native_lines(_PROFILER_LOG), self._module_ranges(), profile:
            for _ in range(warm_ups + max(wanted - len(self._runs), 1)):
                run = self._prepare()
                with private.record_function(_RUN):
                    run()
                self._reset()
        self._runs += _outermost_operators(profile.profiler.kineto_results.events())[warm_ups:]
        profile.profiler = None  # a reference cycle in `profile` would keep the events alive

    @contextmanager
    def _module_ranges(self) -> Iterator[None]:
        """Mark each module's call in the profile.

        The hooks are global, since one on a `TransformerEncoderLayer` itself turns off the fast
        path that users time. The public `record_function` would take longer at each call.
        """
        ranges = []

        def enter(module: torch.nn.Module, _: Any) -> None:
            if id(module) in self._names:
                ranges.append(private.record_function(_MODULE + self._names[id(module)]))
                ranges[-1].__enter__()

        def leave(module: torch.nn.Module, *_: Any) -> None:
            if id(module) in self._names:
                ranges.pop().__exit__(None, None, None)

        with (
            hooks.register_module_forward_pre_hook(enter),
            hooks.register_module_forward_hook(leave),
        ):
            yield

    def operators(self, calls: Sequence[Call]) -> tuple[EagerOp, ...]:
        """Each operator's times, over the runs that took the most common path through the model."""
        by_path = defaultdict(list)
        for run in self._runs:
            by_path[tuple((op.module, op.name) for op in run)].append(run)
        path, runs = max(by_path.items(), key=lambda item: len(item[1]))
        modules = {call.id: call.module for call in calls}
        found = []
        for call, repeats in zip(pytorch_ops.match(path, calls, self._aliases), zip(*runs)):
            first = repeats[0]
            durations = tuple(op.duration_ms for op in repeats)
            start = statistics.median(op.start_ms for op in repeats)
            module = modules.get(call, first.module)
            found.append(EagerOp(first.name, module, call, durations, start))
        return tuple(found)


def _outermost_operators(events: Sequence[Any]) -> list[list[_Operator]]:
    """For each run, the operators that no other operator called.

    It reads raw events: building the profiler's tree of Python objects takes longer than the runs.
    """
    # Outer ranges come before those inside them.
    ordered = sorted((event.start_ns(), -event.duration_ns(), event.name()) for event in events)
    runs: list[list[_Operator]] = []
    modules: list[_OpenModule] = []  # outermost first
    run_start = run_end = busy_until = 0
    for start, minus_duration, name in ordered:
        end = start - minus_duration
        while modules and modules[-1].end_ns <= start:
            modules.pop()
        if name == _RUN:
            runs.append([])
            run_start, run_end = start, end
        elif name.startswith(_MODULE):
            modules.append(_OpenModule(name.removeprefix(_MODULE), end))
        elif busy_until <= start < run_end and _is_operator(name):
            module = modules[-1].name if modules else ""
            runs[-1].append(_Operator(module, name, (start - run_start) / 1e6, (end - start) / 1e6))
            busy_until = end
    return runs


def _is_operator(name: str) -> bool:
    """An operator's name has a namespace, as in "aten::add". The profiler's own do not count."""
    return "::" in name and not name.startswith("profiler::")
