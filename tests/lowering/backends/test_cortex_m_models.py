"""Small CNNs as people write them, built for a Cortex-M."""

import math

import pytest
import torch
from lowering.backends import subjects
from models import Lambda, computed, randn
from torch import nn

import etprof
from etprof.upstream import toolchain

needs_extra = pytest.mark.skipif(not toolchain.version("tosa-tools"), reason="no ethos-u extra")
pytestmark = [subjects.needs_1_6, needs_extra]


def build(model):
    return etprof.profile(model, randn(1, 3, 8, 8), backend="cortex-m", runs=1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_view_after_a_convolution_builds_and_keeps_the_order_of_its_values():
    members = {"conv": nn.Conv2d(3, 4, 3), "fc": nn.Linear(4 * 6 * 6, 8)}
    profile = build(Lambda(lambda m, x: m.fc(m.conv(x).view(x.size(0), -1)), **members))
    backends = computed(profile)["backend"]
    assert backends["conv:conv2d#0"] == backends["fc:linear#0"] == "cortex-m"
    assert profile.summary["sqnr_db"] > 25


def test_a_write_through_such_a_view_is_refused_rather_than_lost():
    def forward(m, x):
        image = m.conv(x)
        image.view(1, -1).add_(1)
        return image

    with pytest.raises(etprof.EtprofError, match="writes in place to a view"):
        build(Lambda(forward, conv=nn.Conv2d(3, 4, 3)))


def test_dilated_convolutions_and_a_hardswish_have_their_errors():
    depthwise = nn.Conv2d(4, 4, 3, groups=4, dilation=2, padding=2)
    profile = build(nn.Sequential(nn.Conv2d(3, 4, 3, dilation=2), depthwise, nn.Hardswish()))
    layers = computed(profile)
    assert set(layers["backend"]) == {"cortex-m"}
    assert (layers.loc[["0:conv2d#0", "2:hardswish#0"], "sqnr_db"] > 30).all()


def test_flash_and_ram_stand_where_a_reference_kernel_fails():
    """After a pool, ExecuTorch leaves the hardswish on int8 values, which no kernel takes."""
    profile = build(nn.Sequential(nn.Conv2d(3, 4, 1), nn.MaxPool2d(2), nn.Hardswish()))
    assert profile.summary["flash_bytes"] == profile.artifacts.pte.stat().st_size
    assert profile.summary["ram_bytes"] >= 3 * 8 * 8 * 4 and math.isnan(profile.summary["sqnr_db"])
    assert any("no error figures" in note and "hardswish" in note for note in profile.notes)
