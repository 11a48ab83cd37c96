"""A finding offers channels_last only if that program runs, is as accurate, and is faster."""

from dataclasses import replace

import pytest
import torch
from models import Lambda, finding, randn
from torch import nn

import etprof
from etprof.analysis.findings import speed
from etprof.search.benchmark import Outcome
from etprof.search.cures import layout_check


@pytest.fixture(autouse=True)
def any_transpose_counts(monkeypatch):
    """So that the finding fires whatever this machine's timing is."""
    monkeypatch.setattr(speed, "_CONVERSION_PCT", 1e-9)
    monkeypatch.setattr(speed, "WORTH_PCT", 1e-9)


def depthwise(then=lambda x: x):
    """Its transposes take far longer than its one multiplication for each value."""
    torch.manual_seed(0)
    model = Lambda(lambda m, x: then(m.conv(x)), conv=nn.Conv2d(32, 32, 1, groups=32))
    return model.eval(), randn(1, 32, 96, 96)


def transposes(profile):
    found = profile.findings
    return found[found["message"].str.startswith("Layout transposes")].iloc[0]


def test_a_layout_that_gains_is_offered_with_its_gain_and_a_saved_profile_keeps_that(tmp_path):
    model, x = depthwise()
    profile = etprof.profile(model, x, runs=3)
    found = finding(profile, "conversion-overhead")
    assert found["recipe"].options == {"channels_last": True}
    assert f"{profile.measurement.layout_check.speedup:.2f}× as fast" in found["fix"]
    assert etprof.profile(model, x, recipe=found["recipe"], runs=1).summary["sqnr_db"] > 80
    loaded = etprof.load(profile.save(tmp_path / "saved.json"))
    assert transposes(loaded)["fix"] == found["fix"]


@pytest.mark.parametrize(
    "then",
    [lambda x: x.cumsum(2), lambda x: x.softmax(1), lambda x: nn.functional.group_norm(x, 4)],
    ids=["cumsum", "softmax", "group_norm"],
)
def test_a_layout_that_a_portable_kernel_refuses_is_not_offered(then):
    found = transposes(etprof.profile(*depthwise(then), runs=3))
    assert found["recipe"] is None and "did not build or run" in found["fix"]


def test_a_layout_that_fails_on_a_later_tensor_with_one_channel_is_not_offered():
    model = nn.Sequential(nn.Conv2d(4, 16, 1), nn.Conv2d(16, 1, 1)).eval()
    found = transposes(etprof.profile(model, randn(1, 4, 96, 96), runs=3))
    assert found["recipe"] is None and "did not build or run" in found["fix"]


@pytest.mark.parametrize("errors", [True, False])
def test_a_layout_that_gives_wrong_values_is_not_offered(errors):
    """The portable `flip` reads a channels_last tensor as if it were contiguous."""
    found = transposes(etprof.profile(*depthwise(lambda x: x.flip(3)), runs=3, errors=errors))
    assert found["recipe"] is None and "the SQNR went from" in found["fix"]


def test_a_layout_that_gains_nothing_is_not_offered(monkeypatch):
    monkeypatch.setattr(layout_check, "benchmark", lambda *_: Outcome(1.0, 1.01, False))
    found = transposes(etprof.profile(*depthwise(), runs=3))
    assert found["recipe"] is None and "not measurably faster" in found["fix"]


def test_each_variant_of_a_comparison_is_tried():
    comparison = etprof.compare(*depthwise(lambda x: x.flip(3)), recipes=["fp32", "int8"], runs=3)
    for name in ("fp32", "int8"):
        found = transposes(comparison[name])
        assert found["recipe"] is None and "etprof tried" in found["fix"]


def test_zeros_cannot_show_that_the_layout_is_right():
    model, x = depthwise(lambda x: x.flip(3))
    found = transposes(etprof.profile(model, torch.zeros_like(x), runs=3))
    assert found["recipe"] is None and "not tried" in found["fix"]


def test_a_profile_that_was_saved_without_a_trial_has_no_recipe():
    measurement = etprof.profile(*depthwise(), runs=3).measurement
    found = transposes(etprof.Profile(replace(measurement, layout_check=None)))
    assert found["recipe"] is None and "not tried" in found["fix"]


def test_it_is_not_mentioned_without_a_4d_input():
    profile = etprof.profile(nn.Sequential(nn.Conv1d(16, 16, 1)), randn(2, 16, 4096), runs=3)
    assert profile.measurement.layout_check is None
    assert "channels_last" not in transposes(profile)["fix"]


def test_an_output_that_was_poor_already_does_not_hide_one_that_the_layout_ruins():
    def with_noise(x):
        return x.flip(3), 100 * torch.rand(64)

    found = transposes(etprof.profile(*depthwise(with_noise), runs=3))
    assert found["recipe"] is None and "the SQNR went from" in found["fix"]


def test_a_few_samples_cannot_show_that_the_layout_is_right_for_a_model_with_state():
    def forward(m, x):
        m.total.add_(x.mean())
        return m.conv(x) + m.total

    model, x = depthwise()
    model = Lambda(forward, conv=model.conv, total=torch.zeros(1)).eval()
    found = transposes(etprof.profile(model, x, runs=3))
    assert found["recipe"] is None and "not tried" in found["fix"]
    assert "knows no setting" not in found["fix"]
