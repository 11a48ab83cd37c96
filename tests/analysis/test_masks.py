"""A mask is no signal, and nothing else is taken for one."""

import math

import numpy as np
import pytest

from etprof.analysis.accuracy.metrics import Noise, OutputMetrics

SCORES = np.random.default_rng(0).normal(size=(8, 8))
HIDDEN = np.triu(np.ones((8, 8)), 1)
LOWEST = float(np.finfo(np.float32).min)


def sqnr_db(reference, actual, **options):
    noise = Noise()
    noise.add(reference, actual, **options)
    return noise.sqnr_db


@pytest.mark.parametrize("depth", [LOWEST, -1e30, -1e9, -65504, -1e4])
def test_an_error_of_one_percent_reads_40_db_under_any_mask(depth):
    mask = depth * HIDDEN
    assert sqnr_db(SCORES + mask, 1.01 * SCORES + mask) == pytest.approx(40)
    mask[:, -1] += depth  # padding, on top of the causal mask
    assert sqnr_db(SCORES + mask, 1.01 * SCORES + mask) == pytest.approx(40)


def test_a_shallow_mask_counts_only_before_a_softmax():
    reference, actual = SCORES - 100 * HIDDEN, 1.01 * SCORES - 100 * HIDDEN
    assert sqnr_db(reference, actual, before_softmax=True) == pytest.approx(40)
    assert sqnr_db(reference, actual) > 70


def test_a_mask_may_become_infinite_but_may_not_be_lost():
    reference = SCORES - 1e9 * HIDDEN
    assert sqnr_db(reference, np.where(HIDDEN, -math.inf, SCORES)) == math.inf
    assert sqnr_db(reference, SCORES) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    "values",
    [1e5 * SCORES, SCORES - 2e4, np.array([-2e4, 3.0]), np.array([-2e4, -2.9e4, 0, 0])],
    ids=["wide", "offset", "one large value", "two depths"],
)
def test_large_values_that_are_no_mask_count(values):
    assert sqnr_db(values, np.where(values < -5e3, 1.1 * values, values)) < 26


def test_the_suggested_tolerance_covers_the_masked_places_too():
    reference, actual = SCORES - 1e4 * HIDDEN, SCORES - 1.01e4 * HIDDEN
    metrics = OutputMetrics({})
    metrics.add(reference, actual)
    found = metrics.result()
    assert found["sqnr_db"] == math.inf and found["max_abs_error"] == pytest.approx(100)
    np.testing.assert_allclose(actual, reference, rtol=found["rtol"], atol=found["atol"])
