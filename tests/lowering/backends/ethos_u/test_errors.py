import torch
from models import Lambda, batches, computed, finding, randn, spiked
from torch import nn

import etprof

U55 = "ethos-u55-128"


def test_every_layer_on_both_sides_of_the_cpu_has_its_error(split_profile):
    layers = computed(split_profile)
    assert layers.loc["block.conv1:conv2d#0", "fused"] == (
        "block.bn1:batch_norm#0",
        "block.relu:relu#0",
    )
    assert layers["sqnr_db"].between(15, 60).all() and (layers["backend_sqnr_db"] > 50).all()
    assert split_profile.summary["probe_identical"] and "late:conv2d#0" in set(
        split_profile.quantization["layer"]
    )


def test_the_tensors_come_from_the_reference_model_whose_failure_costs_only_the_errors(monkeypatch):
    from etprof.devices.process import WorkerProcess

    call = WorkerProcess.call

    def cut_short(self, stage, advice, name, *arguments):
        if name == "function":
            module, function, graph, inputs = arguments
            arguments = module, function, graph[: len(graph) // 2], inputs
        return call(self, stage, advice, name, *arguments)

    monkeypatch.setattr(WorkerProcess, "call", cut_short)
    profile = etprof.profile(nn.Linear(4, 4), randn(1, 4), backend=U55, runs=1)
    assert any("Running the TOSA reference model failed" in note for note in profile.notes)
    assert profile.outputs.empty and profile.summary["sram_peak_bytes"] > 0


def test_an_outlier_channel_is_found_in_its_block():
    model, x = spiked(2)
    profile = etprof.profile(model, x, backend=U55, calibration=batches(x), samples=[x], runs=1)
    assert (
        finding(profile, "outlier-range")["module"].startswith("2")
        and profile.summary["sqnr_db"] < 20
    )


def test_tune_moves_the_block_with_the_outlier_to_the_cpu():
    model, x = spiked(1)
    tuned = etprof.tune(
        model[:2], x, backend=U55, calibration=batches(x), samples=[x], min_sqnr_db=25, runs=1
    )
    on_cpu = computed(tuned).query("backend == 'portable'")
    assert tuned.summary["target_met"] and set(on_cpu["module"]) - {"1"} == {"1.widen", "1.narrow"}
    assert tuned.summary["et_cycles"] > 0
    # The estimate fell only because it leaves out the layers that moved.
    assert tuned.trials["speedup"].isna().all() and "as fast" not in repr(tuned)


def test_a_branch_on_the_cpu_runs_between_two_partitions():
    def forward(m, x, flag):
        return m.last(torch.cond(flag, lambda t: t + t, lambda t: t * t, (m.first(x),)))

    torch.manual_seed(0)
    model = Lambda(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 8))
    summary = etprof.profile(model, (randn(2, 8), torch.tensor(True)), backend=U55, runs=1).summary
    assert summary["npu_partitions"] == 2 and summary["sqnr_db"] > 25
