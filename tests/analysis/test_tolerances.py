import math

import numpy as np
import pytest

import etprof
from etprof.analysis.accuracy.metrics import OutputMetrics
from etprof.records.measurement import Measurement, Output

RANDOM = np.random.default_rng(0)
REFERENCE = RANDOM.normal(size=500)
ACTUAL = REFERENCE * (1 + RANDOM.uniform(-0.01, 0.01, 500)) + RANDOM.uniform(-0.001, 0.001, 500)


def judged(atol, rtol, actual=ACTUAL):
    metrics = OutputMetrics({})
    metrics.add(REFERENCE, actual)
    profile = etprof.Profile(
        Measurement("net", outputs=(Output("y", (500,), "float32", metrics.result()),))
    )
    return etprof.tolerances(profile, atol=atol, rtol=rtol).loc["y"]


@pytest.mark.parametrize(("atol", "rtol"), [(1, 1), (1, 0), (0.1, 0.004)])
def test_a_loose_pair_is_tightened_to_one_that_passes_and_fails_once_halved(atol, rtol):
    row = judged(atol, rtol)
    assert row.can_tighten and row.atol < atol and row.rtol <= rtol
    assert np.allclose(ACTUAL, REFERENCE, row.rtol, row.atol)
    assert not np.allclose(ACTUAL, REFERENCE, row.rtol / 2, row.atol / 2)
    assert not judged(row.atol, row.rtol).can_tighten


def test_a_pair_that_fails_gets_one_that_passes():
    row = judged(1e-5, 1e-5)
    assert not row.can_tighten and "may fail" in row.advice
    assert np.allclose(ACTUAL, REFERENCE, row.rtol, row.atol)


def test_an_exact_output_needs_no_tolerance_and_a_nan_has_none():
    assert judged(1e-3, 1e-3, REFERENCE)[["can_tighten", "atol", "rtol"]].tolist() == [True, 0, 0]
    assert math.isnan(judged(1, 1, np.where(REFERENCE > 0, np.nan, REFERENCE)).atol)


def test_bad_arguments_are_refused():
    with pytest.raises(etprof.EtprofError, match="atol is -1"):
        judged(-1, 0)
    with pytest.raises(etprof.EtprofError, match="no error measurements"):
        etprof.tolerances(etprof.Profile(Measurement("net")), atol=1, rtol=1)
