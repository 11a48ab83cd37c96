import csv
import math
import tempfile
from pathlib import Path

import pytest
import torch
from models import Lambda, codes, computed, finding, randn, uneven_branches
from torch import nn

import etprof

U55, U85 = "ethos-u55-128", "ethos-u85-256"
BUDGET = 2 * 2**20


def stock(model, x, npu, folder):
    """The .pte, Vela's summary and the TOSA file of a lowering with Arm's tools alone."""
    from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
    from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
    from executorch.exir.backend.utils import get_delegated_payload
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    spec = EthosUCompileSpec(npu).dump_intermediate_artifacts_to(str(folder))
    quantizer = EthosUQuantizer(spec).set_global(get_symmetric_quantization_config())
    with torch.no_grad():
        prepared = prepare_pt2e(
            torch.export.export(model, (x,)).module(check_guards=False), quantizer
        )
        prepared(x)
        lowered = to_edge_transform_and_lower(
            torch.export.export(convert_pt2e(prepared), (x,)),
            partitioner=[EthosUPartitioner(spec)],
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        )
    ((_, _, blob),) = get_delegated_payload(lowered.exported_program().graph_module).values()
    (summary,) = csv.DictReader(next(folder.rglob("*_summary_*.csv")).read_text().splitlines())
    return blob, summary, folder / "out.tosa"


@pytest.mark.parametrize(("npu", "wide"), [(U55, 0), (U85, 2)])
def test_the_figures_are_those_of_a_stock_lowering_and_the_widest_branch_costs_most(
    npu, wide, tmp_path
):
    from executorch.backends.arm.util.arm_model_evaluator import FileCompressionEvaluator

    model, x = uneven_branches(wide)
    profile = etprof.profile(model, x, backend=npu, runs=1)
    blob, vela, graph = stock(model, x, npu, tmp_path)
    summary, layers = profile.summary, computed(profile)

    assert blob in profile.artifacts.pte.read_bytes()
    assert profile.kernels["et_cycles"].sum() == summary["et_cycles"] == float(vela["cycles_total"])
    assert summary["et_ms"] == pytest.approx(1e3 * float(vela["inference_time"]))
    assert summary["sram_peak_bytes"] == 1024 * float(vela["sram_memory_used"])
    assert (summary["memory_mode"], summary["system_config"]) == (
        vela["memory_mode"],
        vela["system_config"],
    )
    assert summary["attributed_pct"] == 100
    ratio = FileCompressionEvaluator("", str(graph)).evaluate()["compression_ratio"]
    assert summary["compression_ratio"] == pytest.approx(
        ratio, rel=0.02
    )  # a zip file holds the path too

    assert layers["et_cycles"].idxmax() == f"paths.{wide}:conv2d#0"
    hot = layers.loc[f"paths.{wide}:conv2d#0"]
    assert hot["mac_utilization_pct"] == pytest.approx(
        100 * hot["macs"] / hot["et_cycles"] / int(npu.split("-")[2])
    )
    assert hot["bound"] == "compute"
    # The transposes at both ends are labelled with one conv, whose cycles they must not swell.
    narrow = layers.loc[[f"paths.{each}:conv2d#0" for each in {0, 1, 2} - {wide}], "et_cycles"]
    assert narrow.max() < 1.05 * narrow.min()
    assert profile.layers.query("op == 'transpose'")["near"].iloc[-1] == ":mul#0"


def test_an_unsupported_operator_makes_two_partitions_each_with_its_own_cycles(
    split, split_profile
):
    model, _ = split
    kernels = split_profile.kernels.query("backend == 'ethos-u'")
    first, second = (rows for _, rows in kernels.groupby("instruction"))
    assert {"early", "block.conv1", "gate"} <= set(first["module"]) and set(second["module"]) == {
        "",
        "late",
    }

    alone = etprof.profile(model.late, torch.rand(1, 16, 16, 16), backend=U55, runs=1)
    assert second["et_cycles"].sum() == pytest.approx(alone.summary["et_cycles"], rel=0.01)
    assert (
        first["et_cycles"].sum() + second["et_cycles"].sum()
        == split_profile.measurement.trace.totals[0]
    )
    assert (
        split_profile.summary["npu_partitions"] == 2
        and split_profile.summary["attributed_pct"] == 100
    )


def test_the_time_of_an_operator_on_the_cpu_is_unknown_and_its_reason_is_given(split_profile):
    row, summary = computed(split_profile).loc[":cumprod#0"], split_profile.summary
    assert (
        row["backend"] == "portable" and math.isnan(row["et_cycles"]) and math.isnan(row["et_ms"])
    )
    assert "The partitioner's reason" in finding(split_profile, "fallback")["message"]
    assert summary["cpu_operators"] == 5 and math.isnan(summary["delegated_pct"])
    assert "NPU's alone" in split_profile.timing_source


def test_times_are_estimates_at_the_given_clock_with_no_speed_up(split_profile):
    summary = split_profile.summary
    assert summary["estimated"] and summary["torch_ms"] > 0 and math.isnan(summary["speedup"])
    assert summary["et_ms"] == pytest.approx(summary["et_cycles"] / 100e3)


def test_a_saved_profile_keeps_its_figures(split_profile, tmp_path):
    loaded = etprof.load(split_profile.save(tmp_path / "npu.json"))
    assert loaded.layers.equals(split_profile.layers) and loaded.findings.equals(
        split_profile.findings
    )
    assert loaded.summary["sram_peak_bytes"] == split_profile.summary["sram_peak_bytes"]


def bulge(width):
    """Only `widen` and `narrow` hold the wide tensor, and `widen` has the larger one beside it."""
    torch.manual_seed(0)
    members = {
        "stem": nn.Conv2d(3, 32, 1),
        "widen": nn.Conv2d(32, width, 1),
        "narrow": nn.Conv2d(width, 16, 1),
    }
    return Lambda(lambda m, x: m.narrow(m.widen(m.stem(x))), **members), randn(1, 3, 128, 128)


def test_a_model_over_its_sram_budget_is_told_where_and_the_suggested_flag_makes_it_fit():
    flags = {"vela_flags": [f"--arena-cache-size={BUDGET}"]}
    recipes = {"plain": "int8", "capped": etprof.Recipe(options=flags)}
    both = etprof.compare(*bulge(128), recipes=recipes, backend=U55, sram_budget=BUDGET, runs=1)
    found, over = (
        finding(both["plain"], "sram-over-budget"),
        both["plain"].summary["sram_peak_bytes"] - BUDGET,
    )
    assert (found["layer"], found["module"], found["severity"]) == (
        "widen:conv2d#0",
        "widen",
        "error",
    )
    assert f"{over / 1024:,.0f} KiB over" in found["message"]
    assert (
        "the output of widen:conv2d#0 (2,048 KiB), the output of stem:conv2d#0 (512 KiB)"
        in found["message"]
    )
    assert str(flags) in found["fix"] and "sram-over-budget" not in codes(both["capped"])


def test_a_narrower_model_is_within_the_budget():
    profile = etprof.profile(*bulge(64), backend=U55, sram_budget=BUDGET, runs=1)
    assert BUDGET / 2 < profile.summary[
        "sram_peak_bytes"
    ] < BUDGET and "sram-over-budget" not in codes(profile)


@pytest.fixture(scope="module")
def variants():
    torch.manual_seed(0)
    lean = {"quantized_io": True, "channels_last": True}
    recipes = {
        "small": etprof.Recipe(backend="ethos-u55-32"),
        "large": etprof.Recipe(backend=U55),
        "lean": etprof.Recipe(backend=U55, options=lean),
        "dedicated": etprof.Recipe(
            backend="ethos-u65-256", options={"memory_mode": "Dedicated_Sram_256KB"}
        ),
    }
    return etprof.compare(nn.Conv2d(16, 32, 3), randn(1, 16, 20, 24), recipes=recipes, runs=1)


def test_npu_sizes_and_memory_modes_compare(variants):
    table = variants.table
    assert table.loc["small", "et_cycles"] > 2 * table.loc["large", "et_cycles"]
    assert table.loc["dedicated", "memory_mode"] == "Dedicated_Sram_256KB"
    large, dedicated = variants["large"].summary, variants["dedicated"].summary
    assert large["ram_bytes"] == large["arena_bytes"] + large["sram_peak_bytes"]
    assert (
        dedicated["ram_bytes"]
        == dedicated["arena_bytes"] + dedicated["scratch_bytes"] + dedicated["sram_peak_bytes"]
    )


def test_quantization_at_the_ends_is_reported_and_its_fix_empties_the_cpu(variants):
    plain, lean = variants["large"], variants["lean"]
    assert (
        f"{16 * 20 * 24 + 32 * 18 * 22:,} input and output"
        in finding(plain, "cpu-io-quantization")["message"]
    )
    advised = finding(plain, "cpu-io-quantization")["recipe"].options
    assert advised["quantized_io"] and advised.items() <= lean.recipe.options.items()
    assert "cpu-io-quantization" not in codes(lean) and lean.summary["cpu_operators"] == 0
    assert [each.dtype for each in lean.program.methods[0].inputs] == ["int8"]
    assert lean.summary["sqnr_db"] == pytest.approx(plain.summary["sqnr_db"])
    assert "transpose" in set(plain.layers["op"]) - set(lean.layers["op"])


def test_a_configuration_of_ones_own_sets_the_clock(tmp_path, monkeypatch):
    from ethosu.vela.architecture_features import CONFIG_FILES_PATH

    config = tmp_path / "my board.ini"
    own = (
        "[System_Config.Mine]\n"
        "inherit=System_Config.Ethos_U55_High_End_Embedded\n"
        "core_clock=123e6  # measured\n"
    )
    stock = Path(CONFIG_FILES_PATH, "Arm/vela.ini").read_text()
    config.write_text(f"{stock}\n; 8 ns ≈ one cycle\n{own}", encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    options = {"vela_config": "~" / config.relative_to(tmp_path), "system_config": "Mine"}
    recipe = etprof.Recipe("int8-per-tensor", U55, options=options)
    x, labels = randn(2, 4), torch.tensor([0, 1])
    profile = etprof.profile(nn.Linear(4, 4), x, recipe=recipe, samples=[(x, labels)], runs=1)
    assert (profile.summary["system_config"], profile.summary["clock_hz"]) == ("Mine", 123e6)
    assert profile.outputs.filter(like="top1").notna().to_numpy().any()


def test_a_vela_failure_carries_its_words_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    recipe = etprof.Recipe(options={"vela_flags": ["--optimise=Roomy"]})
    with pytest.raises(etprof.EtprofError, match=r"(?s)Compiling with Vela failed.*Roomy"):
        etprof.profile(nn.Linear(4, 4), randn(1, 4), backend=U55, recipe=recipe)
    assert not [
        each for each in Path(tmp_path).iterdir() if not each.name.startswith("torchinductor")
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"recipe": "fp32"}, "cannot run fp32"),
        ({"recipe": "int8-dynamic"}, "cannot run int8-dynamic"),
        ({"backend": "ethos-u55-512"}, "ethos-u55-256"),
        ({"backend": "ethos"}, "ethos-u55-128"),
        ({"sram_budget": "2MB"}, "a number of bytes"),
        ({"clock_hz": 0}, "a positive number"),
        ({"recipe": etprof.Recipe(options={"vela_flags": "--optimise=Size"})}, "a list"),
    ],
)
def test_what_an_npu_cannot_do_is_refused(arguments, message):
    with pytest.raises(etprof.EtprofError, match=message):
        etprof.profile(nn.Linear(4, 4), randn(1, 4), **{"backend": U55} | arguments)


def test_without_the_extra_the_error_gives_the_install_command(monkeypatch):
    version = etprof.upstream.toolchain.version
    monkeypatch.setattr(
        etprof.upstream.toolchain, "version", lambda name: None if "vela" in name else version(name)
    )
    with pytest.raises(etprof.EtprofError, match=r'pip install "executorch\[ethos-u\]"'):
        etprof.profile(nn.Linear(4, 4), randn(1, 4), backend=U55)


def test_state_does_not_count_as_an_input_that_the_cpu_quantizes():
    def forward(m, x):
        y = m.conv(x) + m.last
        m.last.copy_(y)
        return y

    model = Lambda(forward, conv=nn.Conv2d(3, 4, 1), last=randn(1, 4, 8, 8)).eval()
    x = randn(1, 3, 8, 8)
    found = finding(etprof.profile(model, x, backend=U55), "cpu-io-quantization")
    assert f"converts {3 * 64 + 4 * 64} input and output" in found["message"]
    assert "cpu-io-quantization" not in codes(etprof.profile(model, x, recipe=found["recipe"]))
