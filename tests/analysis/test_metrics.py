import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from etprof.analysis.accuracy.metrics import OutputMetrics
from etprof.measure.error.output_errors import Outputs


def metrics(*samples, custom=None, is_scores=False):
    sums = OutputMetrics(custom or {}, is_scores)
    for reference, actual, *label in samples:
        sums.add(np.array(reference, float), np.array(actual, float), *map(np.array, label))
    return sums.result()


def test_a_metric_that_writes_to_its_arguments_changes_no_other_figure():
    def gap(reference, actual):
        actual -= reference
        return np.abs(actual).max()

    found = metrics(([[1, 5]], [[2, 5]]), custom={"gap": gap, "again": gap}, is_scores=True)
    assert found["gap"] == found["again"] == 1 and found["top1_agreement"] == 1


def test_every_metric_on_two_samples_worked_by_hand():
    """d is (1, -2) and then (-1, 0); the first reference of the second sample is zero."""
    found = metrics(
        ([4, -2], [3, 0]), ([0, 5], [1, 5]), custom={"first": lambda reference, actual: actual[0]}
    )
    expected = {
        "sqnr_db": 10 * math.log10(45 / 6),
        "cosine": 37 / math.sqrt(45 * 35),
        "mse": 6 / 4,
        "mean_abs_error": 1,
        "max_abs_error": 2,
        "max_error": 1,
        "max_percentage_error": 100,
        "mean_rel_error": (1 / 4 + 1 + 1 + 0) / 4,
        "max_rel_error": 1,
        "worst_sample": 0,
        "worst_sqnr_db": 10 * math.log10(20 / 5),
        "samples": 2,
        "first": 2,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_signed_maxima_stay_negative():
    found = metrics(([1, 2], [2, 5]))
    assert (found["max_error"], found["max_percentage_error"], found["max_abs_error"]) == (
        -1,
        -100,
        3,
    )


def test_zeros():
    assert metrics(([0, 0], [0, 0]))["sqnr_db"] == math.inf
    found = metrics(([0, 0], [0, 1]))
    assert found["sqnr_db"] == -math.inf
    assert math.isnan(found["cosine"])
    assert found["max_percentage_error"] == 0


def test_a_nan_on_one_side_is_not_averaged_away():
    found = metrics(([1, 2], [1, 2]), ([1, 2], [1, math.nan]))
    assert (found["sqnr_db"], found["non_finite"], found["worst_sample"]) == (-math.inf, 1, 1)
    assert math.isnan(found["mse"])


def test_a_nan_on_both_sides_is_no_match_and_a_shared_infinity_is():
    found = metrics(([1, 2], [1, 2]), ([math.nan, 10], [math.nan, 10]))
    assert (found["sqnr_db"], found["shared_nan"], found["worst_sample"]) == (-math.inf, 1, 1)
    assert math.isnan(found["atol"])
    found = metrics(([-math.inf, math.inf, 10], [-math.inf, math.inf, 9]))
    assert (found["sqnr_db"], found["shared_nan"]) == (pytest.approx(20), 0)


def test_logits_of_every_position_have_top1_agreement():
    logits = np.eye(4).reshape(1, 4, 4)
    assert metrics((logits, logits[:, [0, 1, 2, 0]]), is_scores=True)["top1_agreement"] == 0.75


def test_classifier_agreement_and_accuracy():
    scores = np.array([[6, 5, 4, 3, 2, 1]] * 4)
    found = metrics((scores, [*scores[:3], scores[0][::-1]], [0, 4, 5, 5]), is_scores=True)
    assert (found["top1_agreement"], found["top1_accuracy"], found["top5_accuracy"]) == (
        0.75,
        0.5,
        0.75,
    )
    assert (found["float_top1_accuracy"], found["float_top5_accuracy"]) == (0.25, 0.5)


def test_each_of_several_outputs_has_its_own_row():
    outputs = Outputs({})
    outputs.add(
        [("a", torch.ones(2)), ("none", None), ("b", torch.tensor([10]))],
        [np.ones(2), None, np.array([9])],
    )
    assert [(each.name, each.metrics["sqnr_db"]) for each in outputs.result()] == [
        ("a", math.inf),
        ("b", pytest.approx(20)),
    ]


@given(st.integers(0, 10_000), st.integers(1, 4), st.sampled_from([1e-6, 1, 1e4]), st.booleans())
def test_suggested_tolerances_pass_and_fail_once_halved(seed, count, scale, zero_first):
    random = np.random.default_rng(seed)
    references = random.normal(size=(count, 20)) * scale * random.integers(0, 2, (count, 20))
    references[0] *= not zero_first
    actuals = references + random.normal(size=references.shape) * scale * 0.01
    found = metrics(*zip(references, actuals))
    torch.testing.assert_close(actuals, references, atol=found["atol"], rtol=found["rtol"])
    with pytest.raises(AssertionError):
        torch.testing.assert_close(
            actuals, references, atol=found["atol"] / 2, rtol=found["rtol"] / 2
        )
