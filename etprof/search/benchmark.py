"""Times two programs in turns, for just as long as it takes to tell which is faster."""

import math
from dataclasses import dataclass
from statistics import median

from etprof.lowering.built_program import Built, Plan
from etprof.measure.time import timing_loop
from etprof.model.inputs import Batch
from etprof.model.workload import arrays_of

LEAST_GAIN = 1.03  # two loads of one program differ by less
_CLEAR_GAIN = 1.25
_FEWEST_TURNS, _MOST_TURNS = 3, 14
_MOST_LOSSES = 2  # of 14 turns, equal programs lose so few less than once in a hundred races
_TURN_MS, _MOST_RUNS = 40, 50


@dataclass(frozen=True)
class Outcome:
    et_ms: float  # the challenger's
    speedup: float  # the median over the turns
    is_faster: bool  # beyond noise


def benchmark(best: Built, challenger: Built, example: Batch, plan: Plan) -> Outcome:
    builds, inputs = (best, challenger), arrays_of(example)
    # A session skips the warm-up of a slow model only if it is given the same scenario again.
    scenarios = [[built.runnable.call(inputs)] for built in builds]
    with (
        plan.connection.open(best.runnable, plan.threads) as first,
        plan.connection.open(challenger.runnable, plan.threads) as second,
    ):

        def time_one(side: int, runs: int) -> float:
            return max(
                median(timing_loop.time_one_step((first, second)[side], scenarios[side], runs)),
                1e-6,
            )

        ratios: list[float] = []
        times, runs = [], 1
        while not is_decided(ratios):
            order = (0, 1) if len(ratios) % 2 else (1, 0)
            turn = {side: time_one(side, runs) for side in order}
            times.append(turn[1])
            ratios.append(turn[0] / turn[1])
            runs = min(math.ceil(_TURN_MS / max(turn.values())), _MOST_RUNS)
    return Outcome(median(times), median(ratios), is_gain(ratios))


def is_decided(ratios: list[float]) -> bool:
    """`ratios` are the challenger's speed-ups, one for each turn so far."""
    if len(ratios) < _FEWEST_TURNS:
        return False
    is_lost = _losses(ratios) > _MOST_LOSSES
    return is_lost or min(ratios) > _CLEAR_GAIN or len(ratios) == _MOST_TURNS


def is_gain(ratios: list[float]) -> bool:
    return _losses(ratios) <= _MOST_LOSSES and median(ratios) >= LEAST_GAIN


def _losses(ratios: list[float]) -> int:
    return sum(ratio <= 1 for ratio in ratios)
