"""How well a set of timed runs pins down their median."""

import math
from collections.abc import Sequence

import numpy as np

FEWEST_RUNS = 5  # the spread of fewer runs than this says little
FEW_RUNS_NOISE = 0.25  # so this share of their time is assumed in its place
BETWEEN_PROCESSES = 0.02  # two processes that run the same program differ by about this share
_NOTCH = 1.57  # times IQR / sqrt(n), this is the 95% interval of a median, as in a box plot
_RUNS_IN_A_TURN = 3  # runs in one turn of the timing loop are disturbed together


def margin(runs: Sequence[float] | np.ndarray) -> float:
    """Half the width of the 95% interval of the runs' median. It is NaN if they are too few."""
    values = np.asarray(runs, float)
    values = values[~np.isnan(values)]
    if values.size < FEWEST_RUNS:
        return math.nan
    low, high = np.percentile(values, [25, 75])
    return float(_NOTCH * (high - low) / math.sqrt(values.size / _RUNS_IN_A_TURN))
