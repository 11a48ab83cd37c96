"""The SQNR of an output for each sample, since the total over all samples can hide a bad one."""

import math
from collections.abc import Iterable

import numpy as np

from etprof.analysis.accuracy.metrics import (
    FEW_VALUES,
    NEAR_ZERO,
    Noise,
    count_shared_nan,
    decibels,
)

_OUTLIER_DB = 6  # a sample this far below the overall SQNR has twice the relative error


class SampleNoise:
    def __init__(self) -> None:
        self._samples: list[Noise] = []

    def add(self, reference: np.ndarray, actual: np.ndarray) -> None:
        self._samples.append(Noise())
        self._samples[-1].add(reference, actual)
        self._samples[-1].non_finite += count_shared_nan(reference, actual)

    def result(self) -> tuple[float, ...]:
        """Return each sample's SQNR.

        A sample's output can be near zero by chance, if it has only a few values, or by design,
        like the first output of a delay line. Its error is then compared with the output's typical
        size.
        """
        values = sum(each.count for each in self._samples)
        usual_power = sum(each.signal for each in self._samples) / (values or 1)
        found = []
        for each in self._samples:
            is_near_zero = each.count < FEW_VALUES or each.signal < NEAR_ZERO**2 * each.count
            if is_near_zero and each.count and not each.non_finite:
                found.append(decibels(max(each.signal, usual_power * each.count), each.noise))
            else:
                found.append(each.sqnr_db)
        return tuple(found)


def held_to_target(whole_db: float, by_sample: Iterable[float], in_order: bool) -> float:
    """Return the SQNR that a search compares with its target.

    This is the SQNR over all samples, unless one sample is far worse. A model with state
    (`in_order`) is always judged by its worst call.
    """
    worst_db = min((each for each in by_sample if not math.isnan(each)), default=math.inf)
    allowance_db = 0 if in_order else _OUTLIER_DB
    return worst_db if worst_db < whole_db - allowance_db else whole_db
