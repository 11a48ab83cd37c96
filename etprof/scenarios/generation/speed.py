"""The stage that times one prompt and its answer: on the runtime and in PyTorch, in turns."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from etprof.analysis import words
from etprof.devices.session import Recording, Session
from etprof.lowering.built_program import Built, Plan
from etprof.measure.time import interleaving, pytorch_timing, timing_loop
from etprof.measure.time.fixed_workload import FixedWorkloadTimer
from etprof.records.generation import Tokens
from etprof.records.measurement import Samples
from etprof.scenarios.generation.float_model import FloatModel
from etprof.scenarios.generation.program import LanguageProgram, has_modules_of

Runs = list[list[float]]  # for each run, each new token's milliseconds


@dataclass(frozen=True)
class Timed:
    prefill: Built
    decode: Built
    token_times: dict[str, tuple[Samples, ...]]


class _RuntimeSide:
    """The layer table of decode is of the middle step, whose time is close to the mean."""

    def __init__(
        self, session: Session, program: LanguageProgram, prompt: Tokens, fed: Tokens
    ) -> None:
        self._session, convention = session, program.convention
        prefill = convention.steps(prompt, 0)
        decode = [convention.step([token], len(prompt) + n) for n, token in enumerate(fed)]
        self.prefill_steps, self.scenario = len(prefill), prefill + decode
        # The step before the middle one is run too, so that it does not follow a change of size.
        skipped = max(len(fed) // 2 - 1, 0)
        filling = convention.steps(fed[:skipped], len(prompt))
        self._traced = prefill + filling + decode[skipped : len(fed) // 2 + 1]
        self.runs: Runs = []

    def time(self, count: int) -> None:
        for run in zip(*self._session.time(self.scenario, count)):
            self.runs.append([sum(run[: self.prefill_steps]), *run[self.prefill_steps :]])

    def trace(self, count: int) -> None:
        self._session.trace(self._traced, count)

    def recordings(self) -> tuple[Recording, Recording]:
        recordings = self._session.collect_traces()
        return _summed(recordings[: self.prefill_steps]), recordings[-1]


def _summed(steps: Sequence[Recording]) -> Recording:
    """A prefill of several steps as one run. They have the same events, and no one dump."""
    if len(steps) == 1:
        return steps[0]
    traces = [each.trace for each in steps]
    events = tuple(
        replace(parts[0], durations=_add([part.durations for part in parts]), start=np.nan)
        for parts in zip(*(trace.events for trace in traces), strict=True)
    )
    trace = replace(traces[0], events=events, totals=_add([each.totals for each in traces]))
    note = (
        f"The program takes the prompt in {len(steps)} steps, so the times of prefill are sums "
        "over those."
    )
    return Recording(trace, note=note)


def _add(series: Sequence[Samples]) -> Samples:
    return tuple(np.sum(series, axis=0).tolist())


class _TorchSide:
    def __init__(self, floating: FloatModel, prompt: Tokens, fed: Tokens) -> None:
        self._floating, self._steps = floating, [prompt, *([token] for token in fed)]
        self.runs: Runs = []
        middle = len(fed) // 2
        _, filled = floating.step(prompt + fed[:middle])

        def prepare_decode() -> Callable[[], Any]:
            return partial(floating.step, [fed[middle]], copy.deepcopy(filled))

        self.prefill = pytorch_timing.Profiler(
            floating.module, lambda: partial(floating.step, prompt)
        )
        self.decode = pytorch_timing.Profiler(floating.module, prepare_decode)

    def time(self, count: int) -> None:
        self._run(self._steps[:2])  # the warm-up
        self.runs += [self._run(self._steps) for _ in range(count)]

    def _run(self, steps: Sequence[Sequence[int]]) -> list[float]:
        times, cache = [], None
        for tokens in steps:
            start = time.perf_counter_ns()
            _, cache = self._floating.step(tokens, cache)
            times.append((time.perf_counter_ns() - start) / 1e6)
        return times


def time_phases(
    program: LanguageProgram, floating: FloatModel | None, prompt: Tokens, fed: Tokens, plan: Plan
) -> Timed:
    """`fed` are the tokens of the decode steps."""
    with plan.connection.open(program.built.runnable, plan.threads) as session:
        runtime = _RuntimeSide(session, program, prompt, fed)
        timers: dict[str, interleaving.Timer] = {"et": runtime.time, "traced": runtime.trace}
        sides: dict[str, _RuntimeSide | _TorchSide] = {"et": runtime}
        profilers = []
        if floating:
            sides["torch"] = pytorch = _TorchSide(floating, prompt, fed)
            timers["torch"] = pytorch.time
            if has_modules_of(program.built.measurement, floating):
                profilers = [pytorch.prefill, pytorch.decode]
                timers |= {"prefill": pytorch.prefill.record, "decode": pytorch.decode.record}

        first_ms = []
        for side in sides.values():
            side.time(1)
            first_ms.append(sum(side.runs.pop()))
        program = replace(
            program, built=timing_loop.describe_run(program.built, session, runtime.scenario)
        )
        before = plan.connection.read_conditions()
        runs = plan.runs or interleaving.default_runs(max(first_ms))
        timers["fixed"] = fixed = FixedWorkloadTimer(session, runs)
        _, failures = interleaving.take_turns(timers, runs, plan.threads)
        for error in failures.values():
            raise error
        conditions = timing_loop.describe_conditions(before, plan.connection.read_conditions())
        recordings = runtime.recordings()

    environment = program.built.measurement.environment | conditions
    built = program.built.with_fields(environment=environment, fixed_workload=fixed.result)
    program = replace(program, built=built)
    prefill = timing_loop.add_trace(program.sized(len(prompt)), recordings[0], ".prefill.etdp")
    decode = timing_loop.add_trace(program.sized(1), recordings[1], ".decode.etdp")
    times = {name: np.array(side.runs) for name, side in sides.items()}
    prefill = prefill.with_fields(timings={n: tuple(t[:, 0].tolist()) for n, t in times.items()})
    decode = decode.with_fields(
        timings={name: tuple(each[:, 1:].mean(1).tolist()) for name, each in times.items()}
    ).with_notes(
        f"A step's time is the mean over {words.count(len(fed), 'step')}. The layers are those of "
        f"the middle step, at position {len(prompt) + len(fed) // 2}."
    )
    if profilers:
        prefill = prefill.with_fields(eager=profilers[0].operators(prefill.measurement.calls))
        decode = decode.with_fields(eager=profilers[1].operators(decode.measurement.calls))
    elif floating and decode.measurement.calls:
        note = "The layers have no PyTorch times, since the reference names its modules otherwise."
        prefill, decode = prefill.with_notes(note), decode.with_notes(note)
    by_token = {name: tuple(map(tuple, each.T.tolist())) for name, each in times.items()}
    return Timed(prefill, decode, by_token)
