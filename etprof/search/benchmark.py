"""Times two programs in interleaved rounds, stopping as soon as it is clear which is faster."""

import math
from dataclasses import dataclass
from statistics import median

from etprof.lowering.built_program import Built, Plan
from etprof.measure.time import timing_loop
from etprof.model.inputs import Batch
from etprof.model.workload import arrays_of

LEAST_GAIN = 1.03  # a smaller speed-up is noise: two loads of one program can differ by nearly this
_CLEAR_GAIN = 1.25
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 14
# A challenger may be slower in this many rounds. One that is really no faster does that well over
# 14 rounds less than 1% of the time.
_MOST_LOSSES = 2
_ROUND_MS, _MOST_RUNS = 40, 50


@dataclass(frozen=True)
class Outcome:
    et_ms: float  # the challenger's median time
    speedup: float  # the median over the rounds
    is_faster: bool  # whether the speed-up is larger than noise


def benchmark(best: Built, challenger: Built, example: Batch, plan: Plan) -> Outcome:
    # A session skips the warm-up of a slow model only if it is given the same scenario again.
    scenarios = [[built.runnable.call(arrays_of(example))] for built in (best, challenger)]
    with (
        plan.connection.open(best.runnable, plan.threads) as first,
        plan.connection.open(challenger.runnable, plan.threads) as second,
    ):

        def time_one(side: int, runs: int) -> float:
            times_ms = timing_loop.time_one_step((first, second)[side], scenarios[side], runs)
            return max(median(times_ms), 1e-6)

        ratios: list[float] = []
        times, runs = [], 1
        while not is_decided(ratios):
            order = (0, 1) if len(ratios) % 2 else (1, 0)
            round_ms = {side: time_one(side, runs) for side in order}
            times.append(round_ms[1])
            ratios.append(round_ms[0] / round_ms[1])
            runs = min(math.ceil(_ROUND_MS / max(round_ms.values())), _MOST_RUNS)
    return Outcome(median(times), median(ratios), is_gain(ratios))


def is_decided(ratios: list[float]) -> bool:
    """Return whether to stop, given the challenger's speed-up in each round so far."""
    if len(ratios) < _FEWEST_ROUNDS:
        return False
    is_lost = _losses(ratios) > _MOST_LOSSES
    return is_lost or min(ratios) > _CLEAR_GAIN or len(ratios) == _MOST_ROUNDS


def is_gain(ratios: list[float]) -> bool:
    return _losses(ratios) <= _MOST_LOSSES and median(ratios) >= LEAST_GAIN


def _losses(ratios: list[float]) -> int:
    return sum(ratio <= 1 for ratio in ratios)
