"""The gate on real profiles: the fixed workload, and outputs that hold NaN."""

import math
from dataclasses import replace

import pytest
import torch
from check_runs import changed
from torch import nn

import etprof


class TwoHeads(nn.Module):
    """`scale` multiplies the first head's outputs, and `mask` is added to the second's."""

    def __init__(self, scale=(1, 1, 1, 1), mask=(0, 0, 0, 0)):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = nn.Linear(8, 4), nn.Linear(8, 4)
        self.register_buffer("scale", torch.tensor(scale).float())
        self.register_buffer("mask", torch.tensor(mask).float())

    def forward(self, x):
        return self.a(x) * self.scale, self.b(x) + self.mask


X = torch.linspace(-1, 1, 32).reshape(4, 8)


def profile_of(model):
    return etprof.profile(model.eval(), X, backend="portable", runs=6)


@pytest.fixture(scope="module")
def healthy():
    return profile_of(TwoHeads())


def test_the_fixed_workload_is_saved_and_is_the_same_for_every_model(healthy, tmp_path):
    saved = etprof.load(healthy.save(tmp_path / "saved.json")).measurement.fixed_workload
    assert saved == healthy.measurement.fixed_workload
    assert len(saved.durations) >= 6 and min(saved.durations) > 0
    other = profile_of(nn.Linear(8, 64))
    assert other.measurement.fixed_workload.name == saved.name
    assert "for a fixed workload" in str(etprof.check(other, healthy, max_slowdown=10))


def test_a_pool_with_a_larger_window_fails_and_is_named():
    """The window's area grows 25-fold, so that no load on the machine can hide it."""
    x = torch.randn(1, 4, 24, 24)
    old, new = (
        etprof.profile(nn.MaxPool2d(k, 1, k // 2), x, backend="portable", runs=30, errors=False)
        for k in (3, 15)
    )
    verdict = etprof.check(new, old, max_slowdown=10)
    assert not verdict and "max_pool2d" in verdict.layers["layer"][0]


@pytest.mark.parametrize("scale", [(math.nan,) * 4, (1, 1, 1, math.nan)], ids=["all", "partly"])
def test_nan_on_both_sides_is_an_error_and_fails_every_check(healthy, scale):
    broken = profile_of(TwoHeads(scale))
    errors = broken.findings.query("severity == 'error'")
    assert errors["code"].tolist() == ["non-finite"] and "'0' contains NaN" in errors["message"][0]
    text = " ".join(str(broken).split())
    assert "contains NaN in both the float model and the program" in text and "matches" not in text
    for baseline in (healthy, broken):
        for limit in ({"max_sqnr_drop": 1}, {"max_size_growth": 100}):
            assert str(etprof.check(broken, baseline, **limit)).startswith("FAILED")
    assert not etprof.check(broken, broken, max_sqnr_drop=1).table["passed"].any()
    assert etprof.check(healthy, broken, max_sqnr_drop=1)


@pytest.mark.slow
@pytest.mark.parametrize("search", [etprof.tune, etprof.optimize])
def test_no_target_is_met_with_nan_on_both_sides(search):
    class Root(nn.Linear):
        def forward(self, x):
            return super().forward(x), (x + 0.5).log()

    best = search(Root(8, 4).eval(), X, min_sqnr_db=10, runs=3)
    assert best.outputs["shared_nan"].tolist() == [0, 8]
    assert not best.summary["target_met"]


def test_an_infinite_mask_that_both_sides_share_passes(healthy):
    masked = profile_of(TwoHeads(mask=(0, 0, -math.inf, -math.inf)))
    assert "error" not in set(masked.findings["severity"])
    assert etprof.check(masked, healthy, max_sqnr_drop=1)


def test_an_output_with_no_finite_value_left_is_a_drop(healthy):
    """This is also how the first release saved an output that was all NaN."""
    first, second = healthy.measurement.outputs
    lost = changed(healthy, outputs=(replace(first, metrics={"sqnr_db": math.nan}), second))
    assert not etprof.check(lost, healthy, max_sqnr_drop=1)
