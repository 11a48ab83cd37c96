"""The real aarch64 wheel, under QEMU and behind sshd. That Python has no torch and no etprof."""

from pathlib import Path

import pytest
import torch
from models import Lambda, codes, computed, convnet, randn
from torch import nn

import etprof

BOARD = Path(__file__).parents[3] / ".tools" / "arm64"
CPUS = ["Cortex-A53", "Cortex-A76"]


def device(cpu):
    return etprof.Device("ssh://board", python=BOARD / cpu.lower())


def transformer_block():
    def forward(m, x):
        y = m.norm(x)
        x = x + m.o((m.q(y) @ m.k(y).transpose(1, 2) / 8).softmax(-1) @ m.v(y))
        return x + m.down(nn.functional.silu(m.gate(x)) * m.up(x))

    torch.manual_seed(0)
    linears = {name: nn.Linear(64, 64) for name in ("q", "k", "v", "o", "up", "gate", "down")}
    return Lambda(forward, norm=nn.LayerNorm(64), **linears), randn(1, 8, 64)


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize(
    ("make", "recipe", "least_db"),
    [
        (convnet, "fp32", 100),
        (convnet, "fp16", 35),
        (convnet, "int8", 15),
        (transformer_block, "8da4w", 15),
    ],
)
def test_every_layer_has_its_time_and_its_error(make, recipe, least_db, cpu):
    model, x = make()
    profile = etprof.profile(model, x, recipe=recipe, runs=3, device=device(cpu))
    assert profile.summary["attributed_pct"] >= 98 and profile.summary["probe_identical"]
    assert (computed(profile)["sqnr_db"] > least_db).all() and "backend-mismatch" not in codes(
        profile
    )
    assert profile.environment["device_cpu"] == cpu and profile.summary["emulated"]
    assert cpu in profile.timing_source and "emulat" in profile.timing_source
    if recipe == "fp16":  # the A53 has no half-precision arithmetic, so these are Arm's own kernels
        convolutions = profile.kernels.loc[profile.kernels["name"].str.match("Conv.l"), "name"]
        assert convolutions.str.contains("F16").all() == (cpu == "Cortex-A76")


@pytest.mark.parametrize("hot", range(4))
def test_the_branch_with_nine_times_the_work_is_the_slowest(hot):
    def forward(m, x):
        a, b, c, d = (conv(x).relu() for conv in m.branch)
        return (a + b) * (c + d)

    sizes = [9 if index == hot else 3 for index in range(4)]
    branch = nn.ModuleList(nn.Conv2d(32, 32, size, padding=size // 2) for size in sizes)
    options = {"runs": 3, "errors": False, "device": device(CPUS[hot % 2])}
    profile = etprof.profile(Lambda(forward, branch=branch), randn(1, 32, 14, 14), **options)
    assert computed(profile)["et_ms"].idxmax() == f"branch.{hot}:conv2d#0"
    assert profile.outputs.empty and profile.layers["sqnr_db"].isna().all()
