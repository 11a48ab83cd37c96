"""A layer counts as quantized only if it multiplies integers."""

import pytest
import torch
from models import Lambda, computed, finding, randn
from torch import nn
from torch.nn import functional

import etprof


def fused_attention(q, k, v):
    return functional.scaled_dot_product_attention(q[None], k[None], v[None])[0]


def written_out_attention(q, k, v):
    return torch.bmm(torch.bmm(q, k.transpose(1, 2)).softmax(-1), v)


def product_between_linears(q, k, v):
    """Both operands and the result are quantized, by the Linears on either side."""
    return torch.bmm(q[:, :16], k[:, :16])


def profile_int8(mix, backend):
    linears = {name: nn.Linear(16, 16) for name in "qkvo"}
    model = Lambda(lambda m, x: m.o(mix(m.q(x), m.k(x), m.v(x))), **linears)
    return etprof.profile(model, randn(1, 32, 16), recipe="int8", backend=backend, runs=1)


@pytest.mark.parametrize(
    ("mix", "backend"),
    [(fused_attention, "xnnpack"), (written_out_attention, "portable")],
)
def test_float_attention_between_quantized_linears_is_not_counted_as_quantized(mix, backend):
    profile = profile_int8(mix, backend)
    linear_macs, attention_macs = 4 * 32 * 16 * 16, 2 * 32 * 32 * 16
    share = 100 * linear_macs / (linear_macs + attention_macs)
    assert profile.summary["quantized_macs_pct"] == pytest.approx(share)
    assert "50% of the MACs" in finding(profile, "left-in-float").message


def test_xnnpack_multiplies_even_two_quantized_activations_in_float():
    layers = computed(profile_int8(product_between_linears, "xnnpack"))
    assert layers.loc[":bmm#0", "precision"] == "float32"
    assert layers.loc["o:linear#0", "precision"] == "quantized"


@pytest.mark.slow
def test_an_npu_multiplies_activations_in_integers():
    pytest.importorskip("ethosu.vela")
    profile = profile_int8(written_out_attention, "ethos-u55-128")
    assert profile.summary["quantized_macs_pct"] == 100
