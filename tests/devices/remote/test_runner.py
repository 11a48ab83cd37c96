"""A native runner with upstream's flags, over ssh and through a stand-in for adb."""

import shutil

import numpy as np
import pytest
import torch
from models import Lambda, batches, computed, convnet, convnet_profile, randn
from torch import nn

import etprof

ERRORS = ["fused", "sqnr_db", "local_sqnr_db", "backend_sqnr_db"]


@pytest.mark.parametrize(("address", "recipe"), [("ssh://board", "fp32"), ("adb://PHONE", "int8")])
def test_the_whole_table_comes_from_the_runner(address, recipe, runner):
    model, x = convnet()
    device = etprof.Device(address, runner=runner)
    there = etprof.profile(model, x, recipe=recipe, calibration=batches(x), runs=7, device=device)
    assert computed(there)[ERRORS].equals(computed(convnet_profile(recipe))[ERRORS])
    summary = there.summary
    assert (summary["device"], summary["runs"], summary["attributed_pct"]) == (address, 7, 100)
    assert summary["load_ms"] > 0 and summary["peak_rss_bytes"] > 0 and np.isnan(summary["speedup"])
    assert summary["et_ms"] == summary["traced_ms"] and "with tracing on" in there.timing_source
    events = [event for block in there.inspector.event_blocks for event in block.events]
    assert [len(each.perf_data.raw) for each in events if each.name == "Method::execute"] == [7]


def test_layouts_scalars_and_integers_survive_as_raw_bytes(runner):
    def forward(m, image, gain, index):
        return m.conv(image) * gain, index + 1, image > 0

    recipe = etprof.Recipe(options={"channels_last": True})
    args = randn(1, 3, 5, 7), 2.5, torch.arange(3)
    model, device = Lambda(forward, conv=nn.Conv2d(3, 4, 3)), etprof.Device("adb", runner=runner)
    profile = etprof.profile(model, args, recipe=recipe, runs=1, device=device)
    assert len(profile.outputs) == 3 and profile.summary["sqnr_db"] > 100


def test_variants_take_turns_and_their_runs_are_joined(runner):
    device = etprof.Device("adb", runner=runner)
    result = etprof.compare(nn.Linear(64, 64), randn(8, 64), runs=6, errors=False, device=device)
    assert result.table["runs"].tolist() == [6, 6] and result.table["speedup_vs_fp32"].notna().all()
    assert "The .etdp file holds only the last 3 runs." in result.notes


def test_a_runner_that_is_already_on_the_device_is_used_there(board, runner):
    shutil.copy(runner, board.folder / "my runner")
    device = etprof.Device("ssh://board", runner="~/my runner")
    assert etprof.profile(convnet_profile().artifacts, runs=1, device=device).summary["et_ms"] > 0


def test_a_runner_without_a_tracer_loses_only_the_times_by_layer(build_runner):
    device = etprof.Device("adb", runner=build_runner("untraced", has_tracer=False))
    profile = etprof.profile(*convnet(), runs=5, device=device)
    assert profile.summary["et_ms"] > 0 and profile.summary["runs"] == 5
    assert profile.layers["et_ms"].isna().all() and profile.summary["sqnr_db"] > 100
    assert computed(profile)["sqnr_db"].min() > 100 and np.isnan(profile.summary["speedup"])
    assert "adb" in profile.timing_source and any(
        "no event tracer" in each for each in profile.notes
    )

    tracer = etprof.doctor(device)[-1]
    assert (tracer.name, tracer.status) == ("tracer", "FAILED") and "EVENT_TRACER=ON" in tracer.fix


def test_a_runner_without_the_backend_says_so(build_runner):
    device = etprof.Device("adb", runner=build_runner("portable-only", backends=()))
    with pytest.raises(etprof.EtprofError, match=r"(?s)SIGABRT.*XnnpackBackend is not registered"):
        etprof.profile(convnet_profile().artifacts, device=device)
