"""Vulkan runs a cast between float types as a blit, whose event names no operator."""

import pytest
import torch
from lowering.backends import subjects, written
from models import Lambda, computed, randn
from torch import nn

import etprof


def three_casts():
    """A cast from integers, which has a shader; then blits of 256 and of 64 elements."""
    model = Lambda(
        lambda m, x: m.widen(m.pool(m.narrow(m.to_float(x).exp()))).sin(),
        to_float=Lambda(lambda _, x: x.float()),
        narrow=Lambda(lambda _, x: x.half()),
        pool=nn.AvgPool2d(2),
        widen=Lambda(lambda _, x: x.float()),
    )
    return model, randn(1, 4, 8, 8).to(torch.int32)


@pytest.fixture(scope="module")
def lowered():
    return etprof.profile(*three_casts(), backend="vulkan", runs=1)


def check_times(profile, run):
    nanoseconds = computed(profile).groupby("module")["et_ms"].sum() * 1e6
    assert nanoseconds["to_float"] == pytest.approx(written.SMALL)
    assert nanoseconds["narrow"] == pytest.approx(256 * written.NS_PER_CAST_ELEMENT)
    assert nanoseconds["widen"] == pytest.approx(64 * written.NS_PER_CAST_ELEMENT)
    assert profile.layers["et_ms"].sum() == pytest.approx(written.run_ms(run))


@pytest.mark.parametrize("node_ids", [True, False])
def test_each_cast_gets_its_own_time(lowered, node_ids, tmp_path):
    run = written.vulkan_run(lowered.artifacts.pte, node_ids=node_ids)
    check_times(lowered.with_etdump(written.write(tmp_path / "dump", [run])), run)


def test_casts_get_their_times_in_a_users_own_lowering(tmp_path):
    files = subjects.stock_files(*three_casts(), "vulkan", tmp_path)
    run = written.vulkan_run(files["pte"])
    check_times(etprof.inspect(written.write(tmp_path / "dump", [run]), **files), run)


def test_a_dump_alone_lists_its_blits(lowered, tmp_path):
    run = written.vulkan_run(lowered.artifacts.pte)
    kernels = etprof.inspect(written.write(tmp_path / "dump", [run])).kernels.set_index("name")
    nanoseconds = kernels.loc["Blit_Float_to_Half", "et_ms"] * 1e6
    assert nanoseconds == pytest.approx(256 * written.NS_PER_CAST_ELEMENT)
