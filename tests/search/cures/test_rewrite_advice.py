"""A speed finding offers the rewrite that frees its layer, and has tried it."""

import functools

import pytest
import torch
from models import Lambda, randn
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

import etprof

TRIED = "took this layer when it was tried"


def fallback_at(profile, op):
    findings = profile.findings.query("code == 'fallback'")
    return findings[findings["message"].str.contains(op)].iloc[0]


def quickly(model, *args, **options):
    return etprof.profile(model, args, runs=3, errors=False, **options)


def time_outside(profile, layer):
    return profile.layers.set_index("layer")["fallback_ms"].fillna(0)[layer]


def normalized():
    layers = weight_norm(nn.Conv1d(16, 32, 7)), nn.ReLU(), weight_norm(nn.Conv1d(32, 32, 7))
    return nn.Sequential(*layers).eval(), randn(1, 16, 100)


def tied_head():
    def forward(m, ids):
        return m.table(ids).relu() @ m.table.weight.t()

    return Lambda(forward, table=nn.Embedding(2048, 128)), torch.arange(64)[None]


def other_values():
    def forward(m, x):
        return m.attention(x, x + 1, x * 2, need_weights=False)[0]

    return Lambda(forward, attention=nn.MultiheadAttention(256, 2)), randn(8, 1, 256)


def reflected():
    return nn.Sequential(nn.ReflectionPad2d(2), nn.Conv2d(8, 1, 1)).eval(), randn(1, 8, 96, 96)


def pooled_audio():
    return nn.Sequential(nn.Conv1d(8, 32, 1), nn.MaxPool1d(2)).eval(), randn(1, 8, 2000)


def idle_ceil_mode():
    pool = nn.AvgPool2d(2, ceil_mode=True)
    return nn.Sequential(nn.Conv2d(8, 8, 1), pool).eval(), randn(1, 8, 64, 64)


@functools.cache
def profile_of(case):
    return quickly(*case())


@pytest.mark.parametrize(
    ("case", "op", "rewrite"),
    [
        (normalized, "conv1d", "fold-constants"),
        (tied_head, "matmul", "fold-constants"),
        (reflected, "pad", "sliced-padding"),
        (pooled_audio, "max_pool1d", "pool-as-2d"),
        pytest.param(other_values, "linear", "fold-constants", marks=pytest.mark.slow),
        pytest.param(idle_ceil_mode, "avg_pool2d", "padded-pool", marks=pytest.mark.slow),
    ],
)
def test_the_rewrite_that_is_offered_frees_the_layer(case, op, rewrite):
    found = fallback_at(profile_of(case), op)
    assert found["recipe"].rewrites == (rewrite,) and TRIED in found["fix"]
    after = quickly(*case(), recipe=found["recipe"])
    assert time_outside(profile_of(case), found["layer"]) > 0
    assert time_outside(after, found["layer"]) == 0

    grows = case is tied_head  # by a transposed copy of its table, which is 1 MiB
    assert ("1.00 MiB more" in found["fix"]) == grows
    assert any("1.00 MiB more" in note for note in after.notes) == grows
    assert (after.program.bytes > profile_of(case).program.bytes + 2**19) == grows


def test_optimize_folds_weights_for_the_layers_that_it_frees():
    assert "fold-constants" in etprof.optimize(*normalized(), runs=3).recipe.rewrites


@pytest.mark.slow
def test_optimize_says_when_folding_makes_the_file_larger():
    assert "1.00 MiB more" in " ".join(str(etprof.optimize(*tied_head(), runs=3)).split())


def test_a_saved_profile_keeps_what_was_tried(tmp_path):
    profile_of(tied_head).save(tmp_path / "tied.etprof")
    fix = fallback_at(etprof.load(tmp_path / "tied.etprof"), "matmul")["fix"]
    assert TRIED in fix and "1.00 MiB more" in fix


def test_a_rewrite_that_leaves_the_layer_outside_is_not_offered():
    """XNNPACK has no 3-D convolution, whatever its weights."""
    layers = weight_norm(nn.Conv3d(4, 4, 3)), nn.Flatten(2), nn.Linear(216, 4)
    found = fallback_at(quickly(nn.Sequential(*layers).eval(), randn(1, 4, 8, 8, 8)), "conv3d")
    assert found["recipe"] is None and "tried the rewrite fold-constants" in found["fix"]


def test_a_cube_of_dynamic_size_is_delegated():
    model, x = Lambda(lambda m, x: m.linear(x) ** 3, linear=nn.Linear(8, 512)), randn(1, 64, 8)
    shapes = (({1: torch.export.Dim("length", min=2, max=128)},),)
    found = fallback_at(quickly(model, x, dynamic_shapes=shapes), "pow")
    assert found["recipe"].rewrites == ("multiplied-power",) and TRIED in found["fix"]
    after = quickly(model, x, dynamic_shapes=shapes, recipe=found["recipe"])
    assert time_outside(after, found["layer"]) == 0


def fused_attention(x):
    return functional.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize(
    ("function", "rewrite"),
    [
        (lambda x: functional.interpolate(x, scale_factor=2), "broadcast-upsample"),
        (lambda x: functional.pad(x, [1] * 4, "reflect"), "sliced-padding"),
        pytest.param(fused_attention, "plain-attention", marks=pytest.mark.slow),
    ],
)
def test_a_bare_program_names_the_rewrite_and_asks_for_the_model(function, rewrite):
    model = Lambda(lambda m, x: function(m.conv(x)), conv=nn.Conv2d(1, 8, 1))
    built = quickly(model, randn(1, 1, 64, 64))
    fix = fallback_at(etprof.profile(built.artifacts.pte, runs=3), "")["fix"]
    assert rewrite in fix and "needs the model" in fix


def written_out_attention(x):
    return (x @ x.mT).softmax(-1) @ x


@pytest.mark.parametrize(
    ("attention", "rewrite"),
    [
        (fused_attention, "plain-attention"),
        pytest.param(written_out_attention, "batched-matmul", marks=pytest.mark.slow),
    ],
)
def test_attention_under_int8_is_not_told_to_become_a_linear(attention, rewrite):
    model = Lambda(lambda m, x: attention(m.linear(x)), linear=nn.Linear(16, 16))
    findings = quickly(model, randn(1, 2, 64, 16), recipe="int8-dynamic").findings
    found = findings.query("code == 'left-in-float'").iloc[0]
    assert "no weights to quantize" in found["fix"] and "nn.Linear" not in found["fix"]
    assert found["recipe"].rewrites == (rewrite,)


def test_a_rewrite_is_offered_where_nothing_is_delegated():
    def forward(m, x):
        return functional.conv1d(x, m.weight.flip(0))

    model = Lambda(forward, weight=nn.Parameter(randn(32, 16, 3)))
    found = fallback_at(quickly(model, randn(1, 16, 100)), "Nothing is delegated")
    assert found["recipe"].rewrites == ("fold-constants",) and TRIED in found["fix"]
