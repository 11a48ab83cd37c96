"""Each finding on the real runtime: where it fires, a near miss, and its fix applied."""

from dataclasses import replace

import pytest
import torch
from models import (
    Lambda,
    batches,
    codes,
    computed,
    concatenated,
    convnet_profile,
    finding,
    int8,
    randn,
    spiked,
)
from torch import nn

import etprof


def pasted(found):
    """The recipe that a finding's fix spells out, which must be the one that it carries."""
    start = found["fix"].index("etprof.Recipe(")
    recipe = eval(found["fix"][start : found["fix"].index(")", start) + 1])
    assert recipe == replace(found["recipe"], backend=None)
    return recipe


@pytest.mark.parametrize("recipe", ["fp32", "int8"])
def test_a_healthy_model_has_no_accuracy_finding(recipe):
    speed = {"noisy-timing", "slower-than-pytorch", "conversion-overhead"}
    assert codes(convnet_profile(recipe)) <= speed


@pytest.mark.parametrize(
    ("model", "x", "layer"),
    [
        (
            nn.Sequential(nn.Conv2d(2, 5, 1), nn.Softmax(3), nn.Tanh()),
            randn(1, 2, 4, 7),
            "1:softmax#0",
        ),
        (
            Lambda(
                lambda m, x: m.b.addmm(x, m.w, alpha=2).tanh(),
                w=nn.Parameter(randn(6, 3)),
                b=nn.Parameter(randn(3)),
            ),
            randn(4, 6),
            ":addmm#0",
        ),
    ],
)
def test_backend_mismatch_names_the_layer_that_xnnpack_gets_wrong_and_portable_kernels_cure_it(
    model, x, layer
):
    wrong = etprof.profile(model, x, runs=1)
    assert wrong.findings.query("code == 'backend-mismatch'")["layer"].tolist() == [layer]
    assert wrong.findings["severity"].iloc[0] == "error"
    right = etprof.profile(model, x, recipe=pasted(wrong.findings.iloc[0]), runs=1)
    assert computed(right).query("backend == 'portable'").index.tolist() == [layer]
    assert "backend-mismatch" not in codes(right)
    assert right.summary["sqnr_db"] > 100 > 30 > wrong.summary["sqnr_db"]


def test_shared_observer_names_the_starved_module_the_wide_one_and_the_join():
    starved, rescaled = int8(*concatenated(80)), int8(*concatenated(1))
    found = finding(starved, "shared-observer")
    assert (found["module"], found["severity"]) == ("quiet", "error")
    assert "loud:linear#0" in found["message"] and ":cat#0" in found["message"]
    row = starved.quantization.set_index("layer").loc["quiet:linear#0"]
    assert row["levels_used"] < 8 and "loud:linear#0" in row["shares_with"] and row["levels"] == 256
    assert not {"outlier-range", "clipping"} & codes(starved)
    assert not {"shared-observer", "outlier-range", "clipping"} & codes(rescaled)
    assert rescaled.summary["sqnr_db"] > starved.summary["sqnr_db"] + 15
    cured = int8(*concatenated(80), recipe=pasted(found))
    assert cured.summary["sqnr_db"] > 30 and computed(cured)["precision"].eq("quantized").sum() == 3


@pytest.mark.parametrize("join", [torch.add, torch.sub])
def test_shared_observer_through_a_quantizer_that_shares_the_inputs_of_a_join(join):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e import quantizer as pt2e

    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)

    class Sharing(xnnpack.XNNPACKQuantizer):
        def validate(self, model):
            for node in (node for node in model.graph.nodes if node.name in ("add", "sub")):
                shared = pt2e.SharedQuantizationSpec((node.args[0], node))
                inputs = dict(zip(node.args, (config.input_activation, shared)))
                node.meta["quantization_annotation"] = pt2e.QuantizationAnnotation(
                    inputs, config.output_activation
                )

    def forward(m, x):
        quiet = m.quiet(x).relu()
        return m.read(quiet), join(m.loud(x), quiet)

    torch.manual_seed(0)
    model = Lambda(forward, quiet=nn.Linear(12, 12), loud=nn.Linear(12, 12), read=nn.Linear(12, 4))
    x = randn(50, 12)
    model.loud.weight.data *= 150
    shared, apart = int8(model, x, recipe=Sharing().set_global(config)), int8(model, x)
    found = finding(shared, "shared-observer")
    assert found["module"] == "quiet" and f":{join.__name__}#0" in found["message"]
    assert "shared-observer" not in codes(apart)
    assert apart.outputs["sqnr_db"][0] > shared.outputs["sqnr_db"][0] + 15


def test_outlier_range_names_the_block_and_its_fix_restores_the_output():
    model, x = spiked(2)
    ruined = int8(model, x)
    found = finding(ruined, "outlier-range")
    assert (found["module"], found["severity"]) == ("2.widen", "error")
    assert ruined.summary["sqnr_db"] < 15
    assert "The widest is channel 5." in found["message"] and "2.narrow:linear#0" in found["layers"]
    cured = int8(model, x, recipe=pasted(found))
    assert cured.summary["sqnr_db"] > 25 and not {"outlier-range", "left-in-float"} & codes(cured)
    assert "outlier-range" not in codes(int8(*spiked(2, gain=3)))


def test_clipping_fires_when_samples_exceed_the_calibration_and_not_once_calibrated_on_their_like():
    model, x = nn.Sequential(nn.Linear(16, 16)).eval(), randn(64, 16)
    louder = [4 * batch for batch in batches(x)]
    clipped = int8(model, x, samples=louder[:2])
    assert "clipping" in codes(clipped) and clipped.quantization["clipped_pct"].min() > 10
    found = finding(clipped, "clipping")
    assert found["recipe"] is None and "no recipe for this: the ranges" in found["fix"]
    cured = int8(model, x, calibration=louder[2:], samples=louder[:2])
    assert "clipping" not in codes(cured)
    assert cured.summary["sqnr_db"] > clipped.summary["sqnr_db"] + 15


def test_non_finite_names_the_first_layer_that_overflows_float16():
    model = Lambda(
        lambda m, x: m.shrink(m.grow(x.tanh())),
        grow=Lambda(lambda m, x: x * 900 * 900),
        shrink=Lambda(lambda m, x: x / 9000),
    )
    profile = etprof.profile(model, randn(8), recipe="fp16", runs=1)
    found = finding(profile, "non-finite")
    assert (found["layer"], found["severity"]) == ("grow:mul#1", "error")
    assert profile.summary["sqnr_db"] == -float("inf")
    cured = etprof.profile(model, randn(8), recipe=pasted(found), runs=1)
    assert "non-finite" not in codes(cured) and cured.summary["sqnr_db"] > 50


def test_an_infinity_that_float_has_too_is_no_finding():
    profile = etprof.profile(Lambda(lambda m, x: x.relu().log()), randn(8), runs=1)
    assert not {"non-finite", "backend-mismatch"} & codes(profile)
    assert profile.summary["sqnr_db"] > 100


def test_left_in_float_names_convolutions_under_a_dynamic_recipe():
    profile = convnet_profile("int8-dynamic")
    found = finding(profile, "left-in-float")
    assert found["layer"] == "block.conv1:conv2d#0" and found["recipe"].base == "int8"
    assert profile.summary["quantized_macs_pct"] < 50
    assert convnet_profile(pasted(found).base).summary["quantized_macs_pct"] == 100
    assert any("changed little" in note for note in profile.notes)


def test_fallback_gives_the_partitioners_reason_and_the_layer_loses_to_pytorch():
    def pooled(**options):
        model = nn.Sequential(nn.Conv2d(8, 16, 1), nn.AvgPool2d(7, 2, **options)).eval()
        return etprof.profile(model, randn(1, 8, 64, 64), runs=9)

    refused, taken = pooled(ceil_mode=True), pooled(count_include_pad=False)
    found = finding(refused, "fallback")
    assert found["layer"] == "1:avg_pool2d#0" and "ceil" in found["message"]
    assert found["recipe"] is None and "knows no fix" in found["fix"]
    assert finding(refused, "slower-than-pytorch")["layer"] == "1:avg_pool2d#0"
    assert "fallback" not in codes(taken) and computed(taken)["fallback_ms"].sum() == 0


def test_conversion_overhead_goes_once_the_input_is_channels_last():
    model, x = nn.Sequential(nn.Conv2d(32, 32, 1, groups=32)).eval(), randn(1, 32, 96, 96)
    profile = etprof.profile(model, x, runs=9)
    found = finding(profile, "conversion-overhead")
    assert found["layer"] == "0:conv2d#0"
    cured = etprof.profile(model, x, recipe=pasted(found), runs=9)
    assert "conversion-overhead" not in codes(cured) and "transpose" not in set(cured.layers["op"])


def test_weak_reference_fires_on_an_output_near_zero_and_on_made_up_inputs():
    model = Lambda(lambda m, x: x.sin() * 1e-9)
    assert "weak-reference" in codes(etprof.profile(model, randn(4), runs=1))
    model = Lambda(lambda m, x: x.sin() * 1e-2)
    real = etprof.profile(model, randn(4), runs=1)
    assert "weak-reference" not in codes(real)
    made_up = etprof.profile(real.artifacts.pte, reference=model, runs=1)
    assert "made up" in finding(made_up, "weak-reference")["message"]


def test_the_memory_peak_is_the_one_worked_by_hand():
    """At `cat`, `a` (400 B), `b` (400 B) and its own result (800 B) are live; the input is not."""
    model = Lambda(lambda m, x: torch.cat([(a := x.sin()), a.cos()]).sum())
    profile = etprof.profile(model, randn(100), backend="portable", runs=1)
    peak = profile.memory[profile.memory["at_peak"]]
    assert dict(zip(peak["layer"], peak["bytes"])) == {":sin#0": 400, ":cos#0": 400, ":cat#0": 800}
    assert profile.summary["peak_bytes"] == 1600 <= profile.summary["arena_bytes"]
    assert convnet_profile().memory.query("role == 'output'")["layer"].tolist() == ["head:linear#0"]
