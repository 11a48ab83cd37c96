"""Advice, followed on the real runtime. test_findings.py and cures/ have the rest."""

import re

import pytest
import torch
from models import Lambda, batches, codes, finding, randn, spiked
from torch import nn

import etprof

pytestmark = pytest.mark.slow


def test_a_bfloat16_model_is_delegated_in_float32():
    model, x = nn.Sequential(nn.Linear(8, 8)).bfloat16(), randn(2, 8)
    found = finding(etprof.profile(model, x.bfloat16(), runs=1), "fallback")
    assert "model.float()" in found["fix"]
    assert "fallback" not in codes(etprof.profile(model.float(), x, runs=1))


def test_a_linear_too_narrow_for_8da4w_is_quantized_by_the_recipe_that_is_named():
    model, x = nn.Sequential(nn.Linear(20, 32), nn.Linear(32, 8)).eval(), randn(2, 20)
    found = finding(etprof.profile(model, x, recipe="8da4w", runs=1), "left-in-float")
    assert found["recipe"].base == "int8-dynamic"
    assert etprof.profile(model, x, recipe=found["recipe"]).summary["quantized_macs_pct"] == 100


def test_a_product_with_a_fixed_weight_is_quantized_once_it_is_a_linear():
    linear, x = nn.Linear(64, 64, bias=False), randn(8, 64)
    product = Lambda(lambda m, x: x @ m.weight, weight=linear.weight.detach().T.contiguous())
    before = etprof.profile(product, x, recipe="int8", runs=1)
    assert "write it as an nn.Linear" in finding(before, "left-in-float").fix
    after = etprof.profile(linear, x, recipe="int8", runs=1)
    assert after.summary["quantized_macs_pct"] == 100


def test_random_numbers_that_are_passed_in_are_the_same_on_both_sides():
    x = randn(8, 64)
    drawn = etprof.profile(Lambda(lambda m, x: x * torch.rand(8, 64)), x, runs=1)
    assert "Pass them in as an input" in finding(drawn, "low-accuracy").fix
    given = etprof.profile(Lambda(lambda m, x, noise: x * noise), (x, torch.rand(8, 64)), runs=1)
    assert given.summary["sqnr_db"] > 100


def test_convolutions_with_no_reshape_between_them_need_fewer_transposes():
    def transposes(between):
        convs = {name: nn.Conv2d(16, 16, 1) for name in "ab"}
        model = Lambda(lambda m, x: m.b(between(m.a(x))), **convs)
        profile = etprof.profile(model, randn(1, 16, 64, 64), runs=1, errors=False)
        return profile.kernels["name"].str.startswith("Transpose").sum()

    assert transposes(torch.relu) == 2 < transposes(lambda x: x.flatten(2).relu().view(x.shape))


def test_eight_bit_weights_mend_what_four_bits_lose():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(8))).eval()
    x = randn(8, 64)
    found = finding(etprof.profile(model, x, recipe="8da4w", runs=1), "low-accuracy")
    assert etprof.profile(model, x, recipe=found["recipe"], runs=1).summary["sqnr_db"] > 30


def test_the_call_to_tune_runs_as_printed():
    model, args = spiked(2)
    data = batches(args)
    ruined = etprof.profile(model, args, recipe="int8-dynamic", calibration=data, runs=1)
    fix = finding(ruined, "low-accuracy")["fix"]
    call = re.search(r"etprof\.tune\(.*\)", fix)[0]
    tuned = eval(call, {"etprof": etprof, "model": model, "args": args, "data": data})
    assert tuned.summary["sqnr_db"] >= 25


def test_a_statically_quantized_mask_is_named_and_dynamic_scales_leave_it_alone():
    torch.manual_seed(0)
    mask, x = torch.full((8, 8), -1e9).triu(1), randn(1, 8, 64)
    model = Lambda(
        lambda m, x: (m.score(x) + m.mask).softmax(-1), score=nn.Linear(64, 8), mask=mask
    )
    ruined = etprof.profile(model, x, recipe="int8", calibration=batches(x), runs=1)
    (found,) = ruined.findings.query("severity == 'error'").itertuples()
    assert (found.code, found.layer) == ("quantized-mask", ":add#0")
    assert etprof.profile(model, x, recipe=found.recipe, runs=1).summary["sqnr_db"] > 40


def test_layers_that_cancel_in_float16_are_mended_in_float32():
    model = nn.Sequential(Lambda(lambda m, x: x + 3000), Lambda(lambda m, x: x - 3000)).eval()
    found = finding(etprof.profile(model, randn(64), recipe="fp16", runs=1), "low-accuracy")
    cured = etprof.profile(model, randn(64), recipe=found["recipe"], runs=1)
    assert cured.recipe.base == "fp16" and cured.summary["sqnr_db"] > 50


def photos(count):
    """Crops of the photograph that matplotlib ships, normalized as for ImageNet."""
    from matplotlib import cbook, image

    pixels = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg"))) / 255
    pixels = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    halved = pixels[::2, ::2].permute(2, 0, 1)[None]
    return [halved[..., 10 * n :, 5 * n :][..., :224, :224].contiguous() for n in range(count)]


@pytest.mark.thorough
def test_dinov2_is_ruined_by_static_int8_and_the_next_step_mends_it():
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small", num_hidden_layers=4)
    x, *data = photos(5)
    ruined = etprof.profile(model, x, recipe="int8", calibration=data, samples=[x], runs=1)
    first = ruined.findings.iloc[0]
    assert (first["code"], first["severity"]) == ("low-accuracy", "error")
    cured = etprof.profile(model, x, recipe=first["recipe"], runs=1)
    assert cured.summary["sqnr_db"] > 20 and "error" not in set(cured.findings["severity"])
