"""Cortex-M: real lowerings, ExecuTorch's reference kernels, and dumps built from the schema."""

import base64

import pytest
import torch
from lowering.backends import subjects, written
from models import Lambda, batches, codes, computed, finding, randn, spiked
from torch import nn

import etprof
from etprof.upstream import toolchain

needs_extra = pytest.mark.skipif(not toolchain.version("tosa-tools"), reason="no ethos-u extra")
pytestmark = [subjects.needs_1_6, needs_extra]


def small_cnn():
    """`acosh` has no integer kernel. The output of `wide` is the largest tensor."""
    torch.manual_seed(0)
    model = Lambda(
        lambda m, x: m.narrow(m.wide(x).relu()).abs().add(1).acosh(),
        wide=nn.Conv2d(3, 64, 3, padding=1),
        narrow=nn.Conv2d(64, 2, 1),
    )
    return model, randn(1, 3, 16, 16)


@pytest.fixture(scope="module")
def profile():
    model, x = small_cnn()
    options = {"calibration": batches(x, 2), "samples": [x], "clock_hz": 100e6, "runs": 1}
    return etprof.profile(model, x, backend="cortex-m", sram_budget=10_000, **options)


def test_the_output_error_is_that_of_the_reference_kernels_called_by_hand(profile):
    from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
    from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
    from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
    from executorch.exir import to_edge
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    model, x = small_cnn()
    image = x.contiguous(memory_format=torch.channels_last)
    module = torch.export.export(model, (image,)).module(check_guards=False)
    prepared = prepare_pt2e(module, CortexMQuantizer())
    for batch in batches(x, 2):
        prepared(batch)
    quantized = torch.export.export(convert_pt2e(prepared), (image,))
    edge = to_edge(quantized, compile_config=cortex_m_edge_compile_config())
    actual = edge.transform(CortexMPassManager()).exported_program().module()(image).double()
    expected = model(x).detach().double()
    sqnr = 10 * torch.log10(expected.square().sum() / (expected - actual).square().sum())
    assert profile.summary["sqnr_db"] == pytest.approx(sqnr.item(), abs=1e-4)
    assert profile.summary["probe_identical"] and computed(profile)["sqnr_db"].notna().all()


def test_operators_left_on_portable_kernels_are_named_with_the_reason(profile):
    layers = computed(profile)
    assert set(layers.loc[layers["op"] == "conv2d", "backend"]) == {"cortex-m"}
    assert layers.loc[":acosh#0", "backend"] == "portable"
    assert "is in float" in layers.loc[":acosh#0", "refusal"]
    fallen = profile.findings.query("code == 'fallback'")
    assert set(fallen["layer"]) == set(layers.index[layers["backend"] == "portable"])
    steps = [each for each in profile.program.methods[0].instructions if "aten::" in each.name]
    assert profile.summary["portable_operators"] == len(steps)


def test_flash_and_ram_are_the_programs_own(profile):
    from executorch.exir._serialize._program import deserialize_pte_binary

    data = profile.artifacts.pte.read_bytes()
    planned = deserialize_pte_binary(data).program.execution_plan[0].non_const_buffer_sizes
    assert profile.summary["flash_bytes"] == len(data)
    assert profile.summary["ram_bytes"] == sum(planned)
    assert "the output of wide:conv2d#0 (16 KiB)" in finding(profile, "sram-over-budget")["message"]


def test_a_boards_console_log_gives_cycles_at_the_profiles_clock(profile, tmp_path):
    steps = written.steps_of(profile.artifacts.pte)
    dump = written.write(tmp_path / "dump", [written.run_of(steps, None)])
    log, text = tmp_path / "console.log", base64.b64encode(dump.read_bytes()).decode()
    log.write_text(f'I [executorch] done\r\necho "{text}" | base64 -d >etdump.bin\r\n')
    timed = profile.with_etdump(log)
    assert timed.summary["et_cycles"] == len(steps) * written.OPERATOR
    assert computed(timed).loc["wide:conv2d#0", "et_ms"] == pytest.approx(0.5)
    portable = profile.summary["portable_operators"]
    assert timed.summary["delegated_pct"] == pytest.approx(100 * (1 - portable / len(steps)))

    without_pte = etprof.inspect(log, profile.artifacts.etrecord, time_unit="cycles")
    assert without_pte.kernels["backend"].tolist() == timed.kernels["backend"].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("block", [0, 2])
def test_an_outlier_channel_is_found_in_its_block_and_cured(block):
    model, x = spiked(block)
    profile = etprof.profile(model, x, backend="cortex-m4", runs=1)
    found = finding(profile, "outlier-range")
    assert found["module"].startswith(f"{block}.") and "backend-mismatch" not in codes(profile)
    cured = etprof.profile(model, x, recipe=found["recipe"], runs=1)
    assert cured.summary["sqnr_db"] > profile.summary["sqnr_db"] + 10


@pytest.mark.slow
@pytest.mark.parametrize("quantized_io", [False, True])
def test_the_cpu_operators_of_an_ethos_u_can_use_it(quantized_io):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 8), nn.Linear(8, 4)), randn(8, 16)
    options = {"cpu": "cortex-m55", "quantized_io": quantized_io}
    recipe = etprof.Recipe(keep_portable=["1"], options=options)
    profile = etprof.profile(model, x, recipe=recipe, backend="ethos-u55-128", runs=1)
    assert computed(profile)["backend"].tolist() == ["ethos-u", "cortex-m", "ethos-u"]
    assert "portable" not in set(profile.kernels["backend"])
    assert (computed(profile)["sqnr_db"] > 25).all()
