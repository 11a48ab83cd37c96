import math
from dataclasses import replace

import handmade
import numpy as np
import pytest

from etprof import Profile
from etprof.analysis import intervals


@pytest.mark.parametrize("turns", [4, 10, 17])
def test_the_margin_covers_the_true_median_although_a_turns_runs_move_together(turns):
    random, covered = np.random.default_rng(0), []
    for _ in range(500):
        runs = 10 + 0.1 * (random.normal(size=(turns, 1)) + random.normal(size=(turns, 3))).ravel()
        covered.append(abs(np.median(runs) - 10) <= intervals.margin(runs))
    assert 0.88 < np.mean(covered) < 1


def test_under_five_runs_give_no_margin():
    assert math.isnan(intervals.margin([1, 2, 3, 4, math.nan]))


def test_the_headline_times_come_with_their_margins():
    runs = (9.0, 10.0, 11.0) * 4  # the quartiles are 9 and 11, so the margin is 1.57 * 2 / sqrt(4)
    timings = {"et": runs, "torch": tuple(each + 10 for each in runs)}
    profile = Profile(replace(handmade.chain(), timings=timings))
    assert profile.summary["et_margin_ms"] == pytest.approx(1.57)
    assert "takes 10.0 ms ±16%" in str(profile) and "(20.0 ms ±7.8%)" in str(profile)
    assert "±" not in str(Profile(handmade.CASES["estimate"]()))
