"""Advice fits the layer or the failure that it is about, and following it helps."""

import pytest
import torch
from models import Lambda, codes, finding, randn
from torch import nn

import etprof


def quickly(model, x, **options):
    return etprof.profile(model, x, runs=1, errors=False, **options)


def test_a_float16_overflow_is_kept_in_float32_until_it_is_scaled_back():
    def rms_norm(m, x):
        wide = x * 400
        return (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).tanh()

    model, x = Lambda(rms_norm), randn(8, 32)
    found = finding(etprof.profile(model, x, recipe="fp16", runs=1), "non-finite")
    assert set(found["recipe"].keep_float) == {":pow#0", ":mean#0", ":add#0", ":rsqrt#0"}
    cured = etprof.profile(model, x, recipe=found["recipe"], runs=1)
    assert "non-finite" not in codes(cured) and cured.summary["sqnr_db"] > 50
    assert cured.summary["sqnr_db"] == pytest.approx(found["expected_sqnr_db"], abs=3)


def test_an_einsum_that_stays_in_float_counts_towards_the_macs():
    def forward(m, x):
        return torch.einsum("btd,de->bte", m.linear(x), m.weight)

    model = Lambda(forward, linear=nn.Linear(8, 8), weight=nn.Parameter(randn(8, 24)))
    profile = quickly(model, randn(2, 5, 8), recipe="int8-dynamic")
    assert profile.layers.set_index("layer")["macs"][":einsum#0"] == 2 * 5 * 8 * 24
    assert profile.summary["quantized_macs_pct"] == pytest.approx(25)
    assert finding(profile, "left-in-float")["layer"] == ":einsum#0"


def test_a_transposed_convolution_is_quantized_by_the_recipe_that_is_named():
    model, x = nn.Sequential(nn.ConvTranspose1d(8, 8, 4, 2)), randn(1, 8, 32)
    found = finding(quickly(model, x, recipe="int8-dynamic"), "left-in-float")
    assert quickly(model, x, recipe=found["recipe"]).summary["quantized_macs_pct"] == 100


@pytest.mark.slow
def test_a_recurrent_layer_is_quantized_once_its_step_is_written_with_linears():
    def unrolled(m, x):
        state = torch.zeros(1, 32)
        for step in x.unbind(0):
            state = (m.from_input(step) + m.from_state(state)).tanh()
        return state

    torch.manual_seed(0)
    x = randn(3, 1, 16)
    before = quickly(nn.RNN(16, 32), x, recipe="int8-dynamic")
    assert "nn.Linear layers for the gates" in finding(before, "left-in-float")["fix"]
    model = Lambda(unrolled, from_input=nn.Linear(16, 32), from_state=nn.Linear(32, 32))
    after = etprof.profile(model, x, recipe="int8-dynamic", runs=1).summary
    assert after["quantized_macs_pct"] == 100 and after["sqnr_db"] > 30


def test_a_size_that_comes_from_a_value_is_not_blamed_on_the_backend():
    x = randn(8).abs()
    with pytest.raises(etprof.EtprofError, match="Lowering failed") as failure:
        quickly(Lambda(lambda m, x: x[: int(x.sum().item())]), x)
    assert "select with a mask" in failure.value.advice and "backend" not in failure.value.advice
    masked = Lambda(lambda m, x: torch.where(torch.arange(8) < x.sum().floor(), x, 0))
    assert etprof.profile(masked, x, runs=1).summary["sqnr_db"] > 100


def test_a_missing_aten_kernel_is_not_called_a_custom_operator():
    ids = torch.arange(8).view(2, 4)
    with pytest.raises(etprof.EtprofError, match="lacks aten::_embedding_bag") as failure:
        quickly(nn.EmbeddingBag(8, 4), ids)
    assert "with other operators" in failure.value.advice and "custom" not in failure.value.advice
