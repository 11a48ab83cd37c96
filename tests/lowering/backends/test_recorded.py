"""The recorded programs and dumps give what their README says."""

import pytest
from models import codes, computed

import etprof

CNN = {"stem", "dw", "pw", "pool", "conv", "gap", "fc"}


@pytest.fixture
def recorded(samples):
    def inspect(name, dump=None, without="", **options):
        folder = samples.parent / "recorded" / name
        if not folder.is_dir():
            pytest.skip("there are no recordings beside ETPROF_SAMPLES")
        files = {"etrecord": folder / "model.etrecord", "pte": folder / "model.pte"}
        files = {kind: path for kind, path in files.items() if kind not in without}
        return etprof.inspect(dump and folder / dump, **files, **options)

    return inspect


@pytest.mark.parametrize("name", ["cnn-int8", "cnn-fp16", "block-8da4w"])
@pytest.mark.parametrize("cpu", ["cortex-a53", "cortex-a76", "sme2"])
def test_every_xnnpack_kernel_is_a_layers_or_overhead(recorded, name, cpu):
    assert set(recorded(name, f"{cpu}.etdp").layers["kind"]) <= {"layer", "overhead", "removed"}


@pytest.mark.parametrize("without", ["", "pte"])
def test_qnn_counts_each_layer_in_cycles(recorded, without):
    profile = recorded("cnn-qnn", "emulator.etdp", without)
    assert profile.kernels["et_cycles"].notna().sum() == 18
    conv = computed(profile).loc["conv:conv2d#0"]
    assert conv["fused"] == (":relu#1",) and conv["et_cycles"] == (66_094 + 63_687) / 2
    assert profile.run_times("conv", unit="cycles").tolist() == [66_094, 63_687]
    assert set(computed(profile)["module"]) >= CNN and profile.summary["attributed_pct"] == 100
    assert profile.layers["et_ms"].sum() == pytest.approx((160.912367 + 144.992756) / 2)


def test_qnns_milliseconds_are_estimates_unless_its_clock_is_given(recorded):
    profile = recorded("cnn-qnn", "emulator.etdp")
    assert computed(profile)["estimated"].all() and "are estimates" in profile.timing_source
    assert "backend='qnn'" not in " ".join(profile.findings["fix"])  # etprof cannot build that
    clocked = recorded("cnn-qnn", "emulator.etdp", clock_hz=1e9)
    assert computed(clocked).loc["conv:conv2d#0", "et_ms"] == pytest.approx(0.0648905)
    assert "estimated" not in clocked.layers


def test_qnns_milliseconds_are_in_proportion_to_its_cycles(recorded):
    layers = recorded("cnn-qnn", "emulator.etdp").layers.query("et_cycles > 0")
    per_cycle = layers["et_ms"] / layers["et_cycles"]
    assert per_cycle.max() == pytest.approx(per_cycle.min())


def test_a_qnn_dump_alone_is_recognized(recorded):
    kernels = recorded("cnn-qnn", "emulator.etdp", "pte etrecord").kernels
    assert set(kernels["backend"]) == {"qnn"} and kernels["et_cycles"].notna().sum() == 18


def test_vgf_is_one_partition_with_its_phases(recorded):
    profile = recorded("cnn-vgf", "emulator.etdp")
    (row,) = profile.layers.query("kind == 'partition'").itertuples()
    assert row.holds == tuple(computed(profile).index) and len(row.holds) == 13
    assert row.et_ms == pytest.approx(0.726307)
    phases = ["VGF_COPY_INPUTS", "VGF_QUEUE_SUBMIT_AND_WAIT_FENCE", "VGF_COPY_OUTPUTS"]
    assert profile.kernels["name"].tolist() == ["rest of DELEGATE_CALL", *phases]
    assert set(computed(profile)["backend"]) == {"VgfBackend"}
    assert (profile.summary["delegated_pct"], profile.summary["attributed_pct"]) == (100, 0)
    for table in (profile.by_module(), profile.by_op(), profile.by_category()):
        assert table["et_ms"].sum() == pytest.approx(0.727309)


@pytest.mark.parametrize("backend", ["vulkan", "coreml"])
@pytest.mark.parametrize("without", ["", "pte"])
def test_each_layer_names_the_delegate_that_took_it(recorded, backend, without):
    layers = computed(recorded(f"cnn-{backend}", without=without))
    assert set(layers["module"]) >= CNN and set(layers["backend"]) == {backend}


@pytest.mark.parametrize("without", ["", "pte"])
def test_cortex_m_operators_are_no_fallback(recorded, without):
    profile = recorded("cnn-cortex-m", without=without)
    layers = computed(profile)
    assert set(layers.loc[layers["module"].isin(CNN), "backend"]) == {"cortex-m"}
    assert layers.loc[":relu6#0", "backend"] == "portable"  # the .pte has an aten::hardtanh
    assert "fallback" not in codes(profile)
