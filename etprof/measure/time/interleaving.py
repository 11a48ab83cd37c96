"""Interleaves several timers, so that drift in the machine's speed affects all alike."""

import time
from collections.abc import Callable, Hashable, Mapping
from statistics import median
from typing import TypeVar

from etprof.analysis import intervals
from etprof.delegates import readers_of
from etprof.errors import EtprofError
from etprof.records.program import Method

DEFAULT_RUNS, MAX_RUNS = 50, 100_000
_MAX_THREADS = 1024
_BUDGET_MS = 2000  # how long one timer may take in all, if the user did not pass runs=
_MOST_TURNS = 200
# Timing may stop once each median's 95% margin is within this share. That is a standard error of
# 0.8%, and less than an idle virtual machine was measured to drift in a minute.
_KNOWN_SHARE = 0.015
# A steady moment says little about the machine, so timing never stops sooner than this.
_FEWEST_TURNS, _SHORTEST_S = 3, 0.5
_SETTLE_S = 0.02  # a pause between timers, since thread pools spin after their last task
_RUNTIME_SETTLE_S = 0.002  # the runtime's pool was measured to spin 0.1 ms, and PyTorch's 10 ms
_EVENT_MS = 0.005  # ten times what the tracer was measured to take for one event
_NEGLIGIBLE_SHARE = 0.01

Key = TypeVar("Key", bound=Hashable)
Run = list[list[float]]  # one run of a scenario: for each phase, the milliseconds of each call
# A timer warms up, makes that many runs, and returns their times. One that keeps its results
# elsewhere, such as PyTorch's profiler, returns None.
Timer = Callable[[int], list[Run] | None]


def check_counts(runs: int | None, threads: int | None) -> None:
    for name, value, most in (("runs", runs, MAX_RUNS), ("threads", threads, _MAX_THREADS)):
        if value is not None and (type(value) is not int or not 1 <= value <= most):
            advice = f"a whole number from 1 to {most:,}"
            raise EtprofError("Reading the arguments", f"{name} is {value!r}", advice)


def default_runs(slowest_ms: float) -> int:
    affordable = int(_BUDGET_MS / max(slowest_ms, 1e-6))
    return max(intervals.FEWEST_RUNS, min(DEFAULT_RUNS, affordable))


def is_tracing_free(method: Method, run_ms: float) -> bool:
    """Whether the method logs so few events that tracing does not slow a run of `run_ms`."""
    if method.branches or not all(reader.traces_cheaply for reader in readers_of(method)):
        return False
    events = sum(2 + len(instruction.nodes) for instruction in method.instructions)
    return events * _EVENT_MS <= _NEGLIGIBLE_SHARE * run_ms


def then_settle(timer: Timer, is_pytorch: bool) -> Timer:
    """Pause after each turn of a multi-threaded timer, until its threads have stopped spinning."""

    def time_and_pause(count: int) -> list[Run] | None:
        runs = timer(count)
        time.sleep(_SETTLE_S if is_pytorch else _RUNTIME_SETTLE_S)
        return runs

    return time_and_pause


def take_turns(
    timers: Mapping[Key, Timer],
    runs: int,
    threads: int,
    at_once: bool = False,
    may_stop: bool = False,
) -> tuple[dict[Key, list[Run]], dict[Key, EtprofError]]:
    """Call the timers in rotation, a few runs at a time, and return their times and their errors.

    A timer that fails drops out, and the others go on. `at_once` makes all runs in a single turn.
    With `may_stop`, `runs` is only the limit, and all timers stop once every median is known.
    """
    times: dict[Key, list[Run]] = {key: [] for key in timers}
    failures: dict[Key, EtprofError] = {}
    # Each turn may need a warm-up run, so turns should not be too short. A turn has five runs,
    # or as few as three if that is needed to reach ten turns.
    turns = 1 if at_once else max(1, min(10, runs // 3), min(_MOST_TURNS, runs // 5))
    started = time.monotonic()
    for turn in range(turns):
        has_seen_enough = turn >= _FEWEST_TURNS and time.monotonic() - started >= _SHORTEST_S
        if may_stop and has_seen_enough and all(map(_are_medians_known, times.values())):
            break
        count = len(range(turn, runs, turns))
        for key in list(times):
            if threads > 1:
                time.sleep(_SETTLE_S)
            try:
                times[key] += timers[key](count) or []
            except EtprofError as error:
                failures[key] = error
                del times[key]
    return times, failures


def _are_medians_known(runs: list[Run]) -> bool:
    """Whether the median time of every phase is known well enough."""
    for phase in zip(*runs):
        totals = [sum(calls) for calls in phase]
        if not intervals.margin(totals) <= _KNOWN_SHARE * median(totals):
            return False
    return True
