"""Public files that other people made."""

import numpy as np
import pytest
import torch
from models import Lambda

import etprof
from etprof import EtprofError
from etprof.delegates import programs
from etprof.devices import local
from etprof.devices.session import Runnable


def outputs(path, inputs, ptd=None, method=None):
    runnable = Runnable(path, programs.read(path, method), ptd)
    with local.ThisMachine().open(runnable, threads=1) as session:
        return session.outputs([runnable.call(inputs)])[0]


def ones(path, method=None):
    return [
        np.ones(value.shape, value.dtype) for value in programs.read(path, method).methods[0].inputs
    ]


def test_a_dump_alone_agrees_with_the_stock_inspector(samples):
    profile = etprof.inspect(samples / "tutorial.etdp")
    events = [event for block in profile.inspector.event_blocks for event in block.events]
    theirs = [
        np.median(event.perf_data.raw) for event in events if event.name.startswith("native_call")
    ]
    ours = profile.kernels[profile.kernels["name"].str.startswith("native_call")]
    assert len(theirs) > 3 and ours["et_ms"].tolist() == pytest.approx(theirs)


def test_an_etrecord_with_no_handle_map_is_called_too_old(samples):
    with pytest.raises(EtprofError, match=r"(?s)too old.*generate_etrecord"):
        etprof.inspect(etrecord=samples / "etrecord-2023.bin")


def test_bundled_cases_run_and_report_their_error(samples):
    row = etprof.profile(samples / "bundled_program.bpte", runs=1).outputs.iloc[0]
    assert (row["samples"], row["dtype"], row["max_abs_error"], row["mean_rel_error"]) == (
        10,
        "int32",
        0,
        0,
    )


def test_a_program_for_another_target_is_described_and_names_what_is_missing(samples):
    path = samples / "keyword-spotting-cortex-m.pte"
    described = etprof.inspect(pte=path)
    assert (
        described.kernels["name"].str.startswith("cortex_m::").any()
        and described.kernels["et_ms"].isna().all()
    )
    with pytest.raises(EtprofError, match="lacks cortex_m::"):
        etprof.profile(path)


def test_an_ethos_u_program_is_described(samples):
    described = etprof.inspect(pte=samples / "mobilenet-v2-ethos-u55.pte")
    sizes = [described.summary[name] for name in ("weight_bytes", "scratch_bytes", "arena_bytes")]
    assert sizes == [3_349_920, 1_509_584, 752_640]
    assert described.kernels["backend"].tolist().count("ethos-u") == 1


def test_a_retired_format_is_named(samples):
    with pytest.raises(EtprofError, match="no longer loads"):
        etprof.profile(samples / "retired-format.pte")


def test_external_weights(samples):
    path, weights = samples / "external-weights.pte", samples / "external-weights.ptd"
    assert (outputs(path, ones(path), weights)[0] == 5).all()
    assert etprof.profile(path, ptd=weights, runs=1).summary["et_ms"] > 0
    with pytest.raises(EtprofError, match="ptd="):
        etprof.profile(path)


@pytest.mark.parametrize("method", ["forward", "double"])
def test_either_method_runs(samples, method):
    path = samples / "multi.pte"
    assert outputs(path, ones(path, method), method=method)[0].tolist() == [2, 2]
    assert etprof.profile(path, method=method, runs=1).program.methods[0].name == method


def test_a_dynamic_input_runs_up_to_its_bound(samples):
    path = samples / "dynamic.pte"
    assert [outputs(path, [np.ones(size, "float32")])[0].size for size in (3, 8)] == [3, 8]
    with pytest.raises(EtprofError, match=r"up to \[8\]"):
        etprof.profile(path, torch.ones(9))


def test_a_quantized_program(samples):
    path = samples / "quantized.pte"
    result = outputs(path, ones(path))[0]
    assert result.ravel()[:2] == pytest.approx([0.6482, -0.2778], abs=1e-4)
    reference = Lambda(lambda m, x: torch.from_numpy(result) + 0 * x.sum())
    assert etprof.profile(path, tuple(ones(path)), reference=reference, runs=1).outputs[
        "max_abs_error"
    ].tolist() == [0]


def test_the_sqnr_gate_says_when_the_two_sides_had_other_samples():
    model, x = torch.nn.Linear(8, 8, bias=False).eval(), torch.randn(4, 8)

    def measure(*samples):
        return etprof.profile(model, x, recipe="int8-dynamic", samples=list(samples), runs=1)

    def notes(new, baseline):
        return " ".join(etprof.check(new, baseline, max_sqnr_drop=1).notes)

    baseline = measure(x)
    assert "samples" not in notes(measure(x), baseline)
    assert "(1 in the baseline, 2 now)" in notes(measure(x, x), baseline)
    assert "the model or the samples changed" in notes(measure(2 * x), baseline)
