import copy
from unittest import mock

import models
import pytest
import torch
from torch import nn

import etprof
from etprof.measure.time import baselines, pytorch_timing

PYTORCH_INT8 = ["quantized_eager_ms", "quantized_eager_speedup", "torch_quantized_macs_pct"]


def mixed():
    """The convolution has 8 * 16 * 4 MACs, and the Linears 8 * 16 * 16 and 8 * 16 * 12."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv1d(4, 8, 1), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 12)
    ), models.randn(1, 4, 16)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    model, x = mixed()
    before, out = copy.deepcopy(model), tmp_path_factory.mktemp("files")
    recipes = {
        "int8": "int8",
        "unknown": "int9",
        "fp32": "fp32",
        "unbuildable": etprof.Recipe("int8", keep_float="nowhere"),
        "dynamic": etprof.Recipe("int8-dynamic", keep_float="3"),
    }
    with (
        mock.patch.object(torch.export, "export", wraps=torch.export.export) as export,
        mock.patch.object(pytorch_timing, "prepare", wraps=pytorch_timing.prepare) as timer,
    ):
        comparison = etprof.compare(
            model, x, recipes=recipes, calibration=iter(models.batches(x)), runs=6, out=out
        )
    exports = [call for call in export.call_args_list if call.args[0] is model]
    return (
        comparison,
        model,
        before,
        out,
        exports,
        timer.call_args_list,
    )


def test_the_float_model_is_exported_and_timed_once(made):
    comparison, *_, exports, timers = made
    assert len(exports) == len(timers) == 1
    (samples,) = {
        comparison[name].measurement.timings["torch"] for name in ("int8", "fp32", "dynamic")
    }
    assert len(samples) == 6


def test_a_variant_that_fails_keeps_its_row_and_costs_the_others_nothing(made):
    table = made[0].table
    assert list(table.index) == ["int8", "unknown", "fp32", "unbuildable", "dynamic"]
    assert (
        "no recipe 'int9'" in table.loc["unknown", "error"]
        and "nowhere" in table.loc["unbuildable", "error"]
    )
    good = table[table["error"] == ""]
    assert len(good) == 3 and good[
        ["speedup", "speedup_vs_fp32", "size_vs_fp32", "sqnr_db"]
    ].notna().all(axis=None)
    assert len(list(made[3].glob("*.pte"))) == 3


def test_a_variant_is_the_program_that_profile_builds(made):
    model, x = mixed()
    alone = etprof.profile(model, x, recipe="int8", calibration=models.batches(x), runs=3)
    assert made[0]["int8"].summary["sqnr_db"] == alone.summary["sqnr_db"]
    assert made[0]["int8"].layers["sqnr_db"].equals(alone.layers["sqnr_db"])
    assert made[0]["int8"].notes == alone.notes


def test_only_dynamic_int8_has_a_quantized_baseline_in_pytorch(made):
    table = made[0].table
    assert table.loc["dynamic", PYTORCH_INT8].notna().all()
    assert table.loc["dynamic", "torch_quantized_macs_pct"] == 100 * 16 / (4 + 16 + 12)
    assert (
        table.drop("dynamic")[PYTORCH_INT8].isna().all(axis=None)
        and table["compiled_ms"].isna().all()
    )


def test_the_model_is_as_it_was(made):
    _, model, before, *_ = made
    assert model.training and repr(model) == repr(before)
    for now, was in zip(model.parameters(), before.parameters(), strict=True):
        assert type(now) is nn.Parameter and torch.equal(now, was)


def test_fp32_is_built_for_reference_and_a_failed_baseline_costs_only_its_column(monkeypatch):
    monkeypatch.setattr(
        baselines, "compile_model", mock.Mock(side_effect=RuntimeError("no compiler"))
    )
    model, x = nn.Conv2d(8, 32, 3), models.randn(1, 8, 6, 6)
    last = etprof.Recipe("fp16", options={"channels_last": True})
    comparison = etprof.compare(
        model, x, recipes=["int8-dynamic", last], runs=3, torch_compile=True
    )
    table = comparison.table
    assert (
        (table["size_vs_fp32"] < 1).all()
        and table["speedup_vs_fp32"].notna().all()
        and table["sqnr_db"].min() > 30
    )
    assert table[["compiled_ms", "quantized_eager_ms"]].isna().all(axis=None)
    assert "There is no time for torch.compile: RuntimeError: no compiler." in comparison.notes
    assert [comparison[name].program.methods[0].inputs[0].dim_order[1] for name in comparison] == [
        1,
        2,
    ]


def test_an_npu_estimate_stands_beside_the_host_without_a_speed_up():
    pytest.importorskip("ethosu.vela")
    recipes = ["fp32", etprof.Recipe("int8", "ethos-u55-128")]
    model, x = nn.Conv2d(3, 8, 3), models.randn(1, 3, 8, 8)
    table = etprof.compare(model, x, recipes=recipes, backend="xnnpack", clock_hz=1e8, runs=3).table
    row = table.loc["int8 on ethos-u55-128"]
    assert (
        row["estimated"]
        and row["et_ms"] == pytest.approx(row["et_cycles"] / 1e5)
        and row["compression_ratio"] > 0
    )
    assert row.filter(like="speedup").isna().all() and table.loc["fp32", "speedup"] > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"recipes": []}, "no recipes"),
        ({"recipes": ["int9", "int7"]}, "no variant succeeded"),
        ({"recipes": "int9"}, "no recipe 'int9'"),
        ({"sram_budget": 1000}, "no variant's backend takes sram_budget"),
    ],
)
def test_bad_arguments_are_refused(arguments, cause):
    with pytest.raises(etprof.EtprofError, match=cause):
        etprof.compare(*mixed(), **arguments)


@pytest.mark.slow
@pytest.mark.thorough
def test_compiled_is_set_against_compiled():
    model, x = mixed()
    attributes = set(vars(model))
    comparison = etprof.compare(
        model, x, recipes=["fp32", "int8-dynamic"], runs=3, torch_compile=True
    )
    table = comparison.table
    assert table["speedup_vs_compiled"].notna().all(), comparison.notes
    assert table["quantized_compiled_speedup"].notna().tolist() == [False, True], comparison.notes
    assert set(vars(model)) == attributes
