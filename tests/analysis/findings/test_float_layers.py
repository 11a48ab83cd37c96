"""The recipe for a layer that stayed in float quantizes it, and none is offered if none can."""

import pytest
import torch
from models import Lambda, batches, finding, randn
from torch import nn
from torch.nn import functional

import etprof


def left_in_float(model, x, recipe="int8-dynamic"):
    profile = etprof.profile(model.eval(), x, recipe=recipe, runs=1, errors=False)
    return finding(profile, "left-in-float")


def followed(model, x):
    found = left_in_float(model, x)
    assert "not tried" in found["fix"]
    return etprof.profile(model, x, recipe=found["recipe"], calibration=batches(x, 4), runs=1)


def test_a_convolution_beside_masked_attention_gets_fixed_scales_alone():
    def forward(m, x):
        y = m.linear(m.conv(x).transpose(1, 2))
        return (y @ y.transpose(1, 2) / 4 + m.mask).softmax(-1) @ y

    torch.manual_seed(0)
    block = nn.Sequential(nn.Conv1d(64, 16, 3), nn.BatchNorm1d(16), nn.ReLU())
    mask = torch.full((8, 8), -1e4).triu(1)
    model = Lambda(forward, conv=block, linear=nn.Linear(16, 16), mask=mask)
    after = followed(model, randn(1, 64, 10))
    assert after.recipe.base == "int8-dynamic" and after.summary["sqnr_db"] > 30
    assert after.summary["quantized_macs_pct"] > 90


def test_a_convolution_that_is_called_twice_gets_weights_for_each_call():
    block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8))
    model = Lambda(lambda m, x: m.block(m.block(x)), block=block)
    assert followed(model, randn(1, 8, 8, 8)).summary["quantized_macs_pct"] == 100


def test_a_convolution_with_computed_weights_gets_both_cures_at_once():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3)))
    assert followed(model, randn(1, 8, 32)).summary["quantized_macs_pct"] == 100


def test_no_recipe_is_offered_for_a_grouped_transposed_convolution():
    model, x = nn.Sequential(nn.ConvTranspose2d(8, 8, 3, groups=2)), randn(1, 8, 8, 8)
    found = left_in_float(model, x)
    assert found["recipe"] is None and "with groups" in found["fix"]
    assert etprof.profile(model, x, recipe="int8", runs=1).summary["quantized_macs_pct"] == 0


def computed_from_the_input(m, x):
    return functional.linear(x, m.linear(x))


def written_to(m, x):
    m.matrix.add_(x[0])
    return functional.linear(m.linear(x), m.matrix)


@pytest.mark.parametrize("forward", [computed_from_the_input, written_to])
def test_no_recipe_is_offered_for_weights_that_change(forward):
    model = Lambda(forward, linear=nn.Linear(32, 32), matrix=randn(32, 32))
    found = left_in_float(model, randn(32, 32), "8da4w")
    assert found["recipe"] is None and "change from run to run" in found["fix"]


def tied(read):
    table = nn.Embedding(2000, 64)
    head = nn.Linear(64, 2000, bias=False)
    head.weight = table.weight
    return Lambda(read, table=table, head=head, linear=nn.Linear(64, 64)).eval(), torch.arange(8)


@pytest.mark.parametrize(
    ("read", "shrinks"),
    [
        (lambda m, ids: m.head(m.table(ids)), True),
        (lambda m, ids: m.linear(m.table(ids)) + (m.head.weight * ids[1]).mean(0), False),
    ],
)
def test_a_shared_table_is_quantized_only_if_that_shrinks_the_file(read, shrinks):
    smaller = etprof.Recipe("int8-dynamic", options={"embedding_bits": 8})
    before, after = (
        etprof.profile(*tied(read), recipe=recipe, runs=1, errors=False)
        for recipe in ("int8-dynamic", smaller)
    )
    assert (after.summary["pte_bytes"] < before.summary["pte_bytes"]) == shrinks
    assert (finding(before, "float-weights")["recipe"] is not None) == shrinks


@pytest.mark.parametrize(("width", "base"), [(30, "int8-dynamic"), (32, "8da4w")])
def test_a_linear_with_computed_weights_stays_in_int4_if_its_width_allows(width, base):
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(width, 8)))
    x = randn(4, width)
    after = etprof.profile(model, x, recipe=left_in_float(model, x, "8da4w")["recipe"], runs=1)
    assert after.recipe.base == base and after.summary["quantized_macs_pct"] == 100


def test_folding_is_not_offered_for_a_product_that_no_quantizer_takes():
    found = left_in_float(Lambda(lambda m, x: x @ m.w.T, w=randn(32, 32)), randn(4, 32))
    assert found["recipe"] is None and "write it as an nn.Linear" in found["fix"]


def test_repeated_convolutions_are_named_by_one_pattern():
    def forward(m, x):
        y = m.stem(x).transpose(1, 2)
        return (y @ y.transpose(1, 2)).softmax(-1) @ y

    stem = nn.Sequential(*(nn.Conv1d(32, 32, 3) for _ in range(4)))
    after = followed(Lambda(forward, stem=stem), randn(1, 32, 16))
    assert after.recipe.formats == {"stem.[0-3]": "int8"}
    assert after.summary["quantized_macs_pct"] > 90
