"""Times several things in turns, so that a machine whose speed drifts slows them all alike."""

import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

from etprof.errors import EtprofError

DEFAULT_RUNS, FEWEST_RUNS, MAX_RUNS = 50, 5, 100_000
_BUDGET_MS = 2000  # for one timer, when the user leaves the number of runs open
_MOST_TURNS = 200
_SETTLE_S = 0.02  # thread pools spin for a while after their last task

Key = TypeVar("Key", bound=Hashable)
Timer = Callable[[int], list[float]]  # warms up, then gives the milliseconds of that many runs


def check(runs: int | None, threads: int | None) -> int:
    """The number of threads to use."""
    for name, value, most in (("runs", runs, MAX_RUNS), ("threads", threads, 1024)):
        if value is not None and (
            isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= most
        ):
            raise EtprofError(
                "Reading the arguments",
                f"{name} is {value!r}",
                f"a whole number from 1 to {most:,}",
            )
    return threads or 1


def default_runs(slowest_ms: float) -> int:
    return max(FEWEST_RUNS, min(DEFAULT_RUNS, int(_BUDGET_MS / max(slowest_ms, 1e-6))))


def in_turns(
    timers: Mapping[Key, Timer], runs: int, threads: int
) -> dict[Key, list[float] | EtprofError]:
    """A timer that fails drops out, and costs the others nothing."""
    results: dict[Key, list[float] | EtprofError] = {key: [] for key in timers}
    # Five runs a turn, or as few as three where that would give under ten turns. Each turn costs a warm-up.
    turns = max(1, min(10, runs // 3), min(_MOST_TURNS, runs // 5))
    for turn in range(turns):
        for key, timer in timers.items():
            if isinstance(times := results[key], list):
                time.sleep(_SETTLE_S * (threads > 1))
                try:
                    times += timer(len(range(turn, runs, turns)))
                except EtprofError as error:
                    results[key] = error
    return results
