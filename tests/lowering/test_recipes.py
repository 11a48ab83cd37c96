"""Finer recipes, and the recipes that findings carry, on the real runtime."""

import pytest
import torch
from models import Lambda, batches, codes, computed, concatenated, finding, randn
from torch import nn
from torch.nn import functional

import etprof
from etprof import Recipe


def attention(m, x):
    return functional.scaled_dot_product_attention(x, x, x)


def resized(m, x):
    return x + functional.interpolate(m.table, size=(64, 64), mode="bicubic")


def after_conv(function):
    torch.manual_seed(0)
    members = {"conv": nn.Conv2d(8, 8, 1), "table": nn.Parameter(randn(1, 8, 9, 9))}
    return Lambda(lambda m, x: function(m, m.conv(x)), **members), randn(1, 8, 64, 64)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("function", "code", "rewrite"),
    [
        (attention, "fallback", "plain-attention"),
        (resized, "constant-work", "fold-constants"),
        slow(attention, "slower-than-pytorch", "plain-attention"),
        slow(lambda m, x: x.softmax(1), "fallback", "last-axis-softmax"),
        slow(lambda m, x: x.mean(1), "fallback", "pooled-mean"),
        slow(lambda m, x: x @ x, "fallback", "batched-matmul"),
        slow(lambda m, x: functional.interpolate(x, (128, 128)), "fallback", "broadcast-upsample"),
        slow(lambda m, x: x**3, "fallback", "multiplied-power"),
        slow(lambda m, x: x.reshape(-1, 2)[:, 0].sin(), "fallback", "plain-views"),
    ],
)
def test_a_findings_rewrite_moves_the_work_into_the_delegate(function, code, rewrite):
    model, x = after_conv(function)
    before = etprof.profile(model, x, runs=9, errors=False)
    found = finding(before, code)
    assert found["recipe"].rewrites == (rewrite,) and found["recipe"].code in found["fix"]
    after = etprof.profile(model, x, recipe=found["recipe"], runs=9)
    assert after.summary["sqnr_db"] > 100 and list(after.calls) == list(before.calls)
    outside = [
        each.layers.set_index("layer")["fallback_ms"][found["layer"]] for each in (before, after)
    ]
    assert outside[0] > 0 and not outside[1] > 0


def test_a_rewrite_is_not_advised_where_it_would_change_nothing():
    model, x = after_conv(lambda m, x: functional.interpolate(x, scale_factor=2.5))
    found = finding(etprof.profile(model, x, runs=5, errors=False), "fallback")
    assert found["recipe"] is None and "knows no fix" in found["fix"]


@pytest.mark.slow
@pytest.mark.parametrize("base", ["fp32", "fp16", "int8", "8da4w"])
def test_masked_attention_is_rewritten_at_every_length_and_precision(base):
    def forward(m, x, mask):
        heads = m.linear(x).unflatten(-1, (2, 16)).transpose(1, 2)
        causal = functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return functional.scaled_dot_product_attention(causal, heads, heads, mask[:, None, None])

    def sample(length):
        return randn(1, length, 32), torch.arange(length)[None] < 3

    torch.manual_seed(0)
    length = {1: torch.export.Dim("length", min=2, max=16)}
    profile = etprof.profile(
        Lambda(forward, linear=nn.Linear(32, 32)),
        sample(8),
        recipe=Recipe(base, rewrites=["plain-attention", "fold-constants", "plain-views"]),
        dynamic_shapes=((length, length),),
        calibration=[sample(5), sample(16)],
        runs=1,
    )
    assert profile.summary["sqnr_db"] > {"fp32": 100, "fp16": 45}.get(base, 15)
    # The one mask is searched for wholly masked rows, and the scores of neither attention are.
    names = profile.kernels["name"]
    assert names.str.contains("any").sum() == 1 and not names.str.contains("logical_not").any()


def test_a_comparison_says_when_only_some_variants_fold_a_constant():
    recipes = {"plain": "fp32", "folded": Recipe(rewrites="fold-constants")}
    comparison = etprof.compare(*after_conv(resized), recipes=recipes, runs=3, errors=False)
    assert "differ in folding: 'plain'" in comparison.notes[0]
    alike = etprof.Comparison({"a": comparison["plain"], "b": comparison["plain"]})
    assert not any("folding" in note for note in alike.notes)


def test_a_program_with_no_delegate_carries_the_recipe_that_has_one():
    model, x = after_conv(lambda m, x: x)
    found = finding(etprof.profile(model, x, backend="portable", runs=1, errors=False), "fallback")
    after = etprof.profile(model, x, recipe=found["recipe"], runs=1, errors=False)
    assert after.summary["delegated_pct"] == 100


def lookup(width=64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(2000, width), nn.Linear(width, 8)).eval(), torch.arange(
        0, 2000, 50
    )


def test_a_float_embedding_is_found_and_its_recipe_shrinks_the_file():
    before = etprof.profile(*lookup(), recipe="int8-dynamic", runs=1, errors=False)
    found = finding(before, "float-weights")
    after = etprof.profile(*lookup(), recipe=found["recipe"], runs=1)
    assert found["layer"] == "0:embedding#0" and "float-weights" not in codes(after)
    assert after.summary["pte_bytes"] < 0.3 * before.summary["pte_bytes"]
    assert computed(after).loc["0:embedding#0", "sqnr_db"] > 40


@pytest.mark.slow
@pytest.mark.parametrize(("width", "share", "lowest_db"), [(64, 0.17, 18), (48, 0.29, 40)])
def test_four_bits_are_packed_where_the_groups_fit(width, share, lowest_db):
    recipe = Recipe("fp32", options={"embedding_bits": 4})
    profile = etprof.profile(*lookup(width), recipe=recipe, runs=1)
    assert profile.summary["pte_bytes"] < share * 2000 * width * 4
    assert profile.summary["sqnr_db"] > lowest_db


def test_static_dynamic_and_float_layers_mix_and_the_recipe_is_saved(tmp_path):
    model, x = concatenated(1)
    recipe = Recipe("int8", dynamic=["mix"], keep_float=["loud:linear#0", ":cat#0"])
    profile = etprof.profile(model, x, recipe=recipe, calibration=batches(x), runs=1)
    kernels = profile.kernels[profile.kernels["name"].str.startswith("Fully")]
    kinds = {row.module: row.name.split(", ")[1].split(")")[0] for row in kernels.itertuples()}
    assert kinds["quiet"] == "QS8" and kinds["loud"].endswith("F32")
    assert kinds["mix"].startswith(("QD", "QP")) and profile.summary["sqnr_db"] > 30
    assert etprof.load(profile.save(tmp_path / "a.json")).recipe == profile.recipe
    assert etprof.inspect(etrecord=profile.artifacts.etrecord).recipe.dynamic == ("mix",)


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        (Recipe(rewrites=["plain_attention"]), "one of plain-attention"),
        (Recipe("int8", keep_float=[":cat#1"]), "no such layer\nTry: one of :cat#0"),
        (Recipe(keep_portable=["mixx"]), "keep_portable names 'mixx'"),
        (Recipe("int8", dynamic=[nn.ReLU()]), "dynamic has a ReLU"),
        (Recipe(options={"embedding_bits": 3}), "8 or 4"),
    ],
)
def test_a_mistaken_recipe_is_refused_with_its_cause(recipe, words):
    with pytest.raises(etprof.EtprofError, match=words):
        etprof.profile(*concatenated(1), recipe=recipe)
