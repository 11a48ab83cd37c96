import dataclasses

import numpy as np
import pytest
import torch
from models import Lambda, batches, randn, spiked
from torch import nn

import etprof
from etprof.lowering import rewrites
from etprof.search import benchmark
from etprof.search.layer_formats import proposals


def attending():
    def forward(m, x, mask):
        x = m.linear(x)
        return nn.functional.scaled_dot_product_attention(x, x, x, mask)

    torch.manual_seed(0)
    return Lambda(forward, linear=nn.Linear(8, 8)), (randn(4, 256, 8), randn(256, 256) > -1)


@pytest.fixture(scope="module")
def best(tmp_path_factory):
    return etprof.optimize(*attending(), runs=5, out=tmp_path_factory.mktemp("out"))


def test_it_finds_the_rewrite_and_its_recipe_builds_the_same_program(best):
    assert best.recipe.base == "fp32" and "plain-attention" in best.recipe.rewrites
    assert best.summary["target_met"] and best.summary["sqnr_db"] > 100
    assert best.trials["change"].tolist()[:2] == ["starting point", "plain-attention"]
    (chosen,) = best.trials.query("chosen").itertuples()
    assert chosen.kept and chosen.et_ms == best.summary["et_ms"]
    assert chosen.pte_bytes == best.artifacts.pte.stat().st_size
    assert list(best.artifacts.pte.parent.glob("*.pte")) == [best.artifacts.pte]
    again = etprof.generate_etrecord(*attending(), recipe=eval(best.recipe.code))
    assert again.pte.read_bytes() == best.artifacts.pte.read_bytes()


def test_each_trial_keeps_the_recipe_that_builds_it(best, tmp_path):
    recipes = etprof.load(best.save(tmp_path / "best.json")).trials["recipe"]
    assert [each.rewrites for each in recipes[:2]] == [(), ("plain-attention",)]


def test_every_view_leads_with_before_and_after_and_the_recipe(best, tmp_path):
    loaded = etprof.load(best.save(tmp_path / "best.json"))
    page = loaded.to_html(tmp_path / "best.html").read_text()
    for shown in (repr(loaded), loaded._repr_html_(), page):
        places = [shown.index(words) for words in ("Before", "Kept.", "recipe = ", "The costliest")]
        assert places == sorted(places)


@pytest.mark.slow
def test_a_rewrite_that_is_wrong_on_one_sample_is_left(monkeypatch):
    """The rewrite is made to ignore its mask, which hides nothing in the example."""
    exact = rewrites.REWRITES["plain-attention"]

    def change_without_mask(nodes):
        for node in nodes:
            node.args = node.args[:3]
        exact.change(nodes)

    broken = dataclasses.replace(exact, change=change_without_mask)
    monkeypatch.setitem(rewrites.REWRITES, "plain-attention", broken)
    model, (x, mask) = attending()
    example = x, torch.ones_like(mask)
    best = etprof.optimize(model, example, samples=[example, (x, mask)], runs=3)
    row = best.trials.set_index("change").loc["plain-attention"]
    assert not row["kept"] and row["sqnr_db"] < 40 and not best.recipe.rewrites
    assert "little to gain" in repr(best)


@pytest.mark.slow
def test_a_lower_target_tries_each_format_and_a_correction_before_float():
    model, x = spiked(1)
    best = etprof.optimize(model, x, calibration=batches(x), min_sqnr_db=22, runs=3)
    tried = best.trials.set_index("change")["sqnr_db"]
    assert {"dynamic int8, with equalize", "static int8, with equalize", "fp16"} <= set(tried.index)
    assert tried.min() >= 22 and not any(best.trials["keep_float"])
    assert any("did not see" in note for note in best.notes)


@pytest.mark.slow
def test_a_gain_that_does_not_hold_leaves_the_starting_program(every_change_wins, monkeypatch):
    """The benchmark is rigged for a program that is far slower: it has no delegate."""

    def try_portable(search, cost):
        search.try_recipe("portable", search.recipe.adding(keep_portable=""))

    monkeypatch.setattr(proposals, "try_formats", try_portable)
    best = etprof.optimize(nn.Linear(512, 512), randn(64, 512), min_sqnr_db=20, runs=5)
    assert not best.recipe.keep_portable and best.trials["kept"].tolist() == [True, False]


@pytest.mark.parametrize(("gain", "fewest", "most"), [(1, 0, 10), (0.9, 0, 0), (1.15, 970, 1000)])
def test_the_benchmark_tells_a_gain_from_noise(gain, fewest, most):
    """Of 1,000 benchmarks in which each round's ratio has a spread of 7%."""
    random, wins = np.random.default_rng(0), 0
    for _ in range(1000):
        ratios = []
        while not benchmark.is_decided(ratios):
            ratios.append(gain * random.lognormal(0, 0.07))
        wins += benchmark.is_gain(ratios)
    assert fewest <= wins <= most


@pytest.mark.parametrize("target", [None, "high", float("nan")])
def test_a_target_that_is_no_number_is_refused(target):
    with pytest.raises(etprof.EtprofError, match="min_sqnr_db"):
        etprof.optimize(nn.Linear(2, 2), randn(2), min_sqnr_db=target)
