"""A wide channel is followed to the layer that scales it back, whatever lies between."""

from dataclasses import replace

import pytest
import torch
from models import Lambda, batches, codes, finding, randn
from planted import planted
from torch import nn

import etprof
from etprof.analysis.tables import Tables

THOROUGH = [pytest.mark.slow, pytest.mark.thorough]
SEEDS = [*range(3), *(pytest.param(seed, marks=THOROUGH) for seed in range(3, 40))]


def int8(model, data, recipe="int8"):
    return etprof.profile(model, data[0], recipe=recipe, calibration=data, runs=1)


def recipes_for(profile, code):
    """The finding's correction, and the recipe that it would offer had nothing been simulated."""
    untried = Tables(replace(profile.measurement, simulated_recipes=()))
    corrected = finding(profile, code)["recipe"]
    assert (corrected.corrections, corrected.keep_float) == (("equalize",), ())
    return corrected, finding(untried, code)["recipe"]


def healthy_profile(seed):
    """XNNPACK cannot load a few of the networks with a quantized pad. The error has the way out."""
    model, _, data = planted(seed, is_wide=False)
    try:
        return int8(model, data)
    except etprof.EtprofError as error:
        assert ":pad#" in error.layer
        return int8(model, data, error.recipe)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_first_recipe_brings_a_planted_network_within_3_db_of_the_unplanted_one(seed):
    model, between, data = planted(seed)
    healthy = healthy_profile(seed)
    healthy_db, ruined = healthy.summary["sqnr_db"], int8(model, data, healthy.recipe)
    assert ruined.summary["sqnr_db"] < healthy_db - 6, between
    first = ruined.findings.dropna(subset="recipe").iloc[0]
    cured_db = int8(model, data, first["recipe"]).summary["sqnr_db"]
    assert cured_db > healthy_db - 3, between
    assert first["expected_sqnr_db"] == pytest.approx(cured_db, abs=1), between
    assert not {"0", "6"} & set(first["recipe"].keep_float), "the stem and the head are healthy"


def test_a_wide_input_of_a_cat_is_followed_past_a_depthwise_convolution():
    torch.manual_seed(0)
    model = Lambda(
        lambda m, x: m.head(m.mix(m.spread(torch.cat([m.quiet(x), m.loud(x)], 1))).relu()),
        quiet=nn.Conv2d(4, 8, 1),
        loud=nn.Conv2d(4, 8, 1, bias=False),
        spread=nn.Conv2d(16, 16, 3, groups=16, bias=False),
        mix=nn.Conv2d(16, 8, 1),
        head=nn.Conv2d(8, 4, 1, bias=False),
    )
    with torch.no_grad():
        model.loud.weight *= 200
        model.mix.weight[:, 8:] /= 200
    data = batches(randn(1, 4, 12, 12))
    ruined = int8(model, data)
    corrected, in_float = recipes_for(ruined, "shared-observer")
    assert set(in_float.keep_float) == {":cat#0", "spread", "mix"}
    for recipe in (corrected, in_float):
        assert int8(model, data, recipe).summary["sqnr_db"] > 30


def uneven():
    """In blocks 1 and 3 the channels' ranges fall evenly, by 400 times from first to last."""
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(32, 32, 1, bias=False), nn.Conv2d(32, 32, 1, bias=False))
        for _ in range(5)
    ]
    gains = torch.logspace(0, 2.6, 32)[:, None, None]
    with torch.no_grad():
        for number, (first, second) in enumerate(blocks):
            nn.init.orthogonal_(first.weight)
            nn.init.orthogonal_(second.weight)
            if number in (1, 3):
                first.weight *= gains[..., None]
                second.weight /= gains
    return nn.Sequential(*blocks).eval(), batches(randn(1, 32, 8, 8))


@pytest.mark.slow
def test_many_uneven_channels_are_named_with_their_tensors_and_cured():
    model, data = uneven()
    ruined = int8(model, data)
    found = ruined.findings.iloc[0]
    assert found["code"] == "uneven-channels" and "low-accuracy" not in codes(ruined)
    assert set(found["layers"]) == {"1.0:conv2d#0", "3.0:conv2d#0"}
    assert all(layer in found["message"] for layer in found["layers"])
    corrected, in_float = recipes_for(ruined, "uneven-channels")
    assert set(in_float.keep_float) == {"1.0", "1.1", "3.0", "3.1"}
    for recipe in (corrected, in_float):
        assert int8(model, data, recipe).summary["sqnr_db"] > 25 > 15 > ruined.weakest.sqnr_db
