"""A rewrite keeps the model's function. These run the new graph in PyTorch, which is quick."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Lambda, randn
from torch import nn
from torch.nn import functional

from etprof.capture import rewrites

attend = functional.scaled_dot_product_attention


def rewritten(model, args, *names):
    with torch.no_grad():
        module = torch.export.export(model, args).module(check_guards=False)
        changed = set(rewrites.survey(module).values())
        rewrites.apply(module, names)
    return module, changed


def check(name, function, *args, applies=True, **members):
    model = Lambda(function, **members)
    module, changed = rewritten(model, args, name)
    assert (name in changed) == applies
    for _ in range(2):  # a second run shows a constant that was written to
        torch.testing.assert_close(module(*args), model(*args))
    return module


def operators(module):
    return {str(node.target) for node in module.graph.nodes if node.op == "call_function"}


@settings(max_examples=25)
@given(
    batch=st.sampled_from([(), (2,), (2, 1)]),
    groups=st.integers(1, 2),
    rows=st.integers(1, 4),
    columns=st.integers(1, 4),
    mask=st.sampled_from([None, "causal", "bool", "float"]),
    scale=st.sampled_from([None, 0.3]),
)
def test_plain_attention(batch, groups, rows, columns, mask, scale):
    query = randn(*batch, 2 * groups, rows, 8)
    key, value = randn(*batch, 2, columns, 8, seed=2), randn(*batch, 2, columns, 3, seed=3)
    allowed = (randn(rows, columns) > 0).index_fill(1, torch.tensor(0), True)
    masks = {"bool": allowed, "float": randn(rows, columns).masked_fill(~allowed, -torch.inf)}
    options = {"is_causal": mask == "causal", "scale": scale, "enable_gqa": groups > 1}
    args = (query, key, value, masks[mask]) if mask in masks else (query, key, value)
    check("plain-attention", lambda m, *args: attend(*args, **options), *args)


def test_a_wholly_masked_row_gives_the_mean_of_the_values_and_that_is_said():
    x, mask = randn(1, 3, 4), torch.tensor([[True], [False], [True]]).expand(3, 3).contiguous()
    model = Lambda(lambda m, x, mask: attend(x, x, x, mask))
    notes = rewrites.notes(rewritten(model, (x, mask))[0], ["plain-attention", "pooled-mean"])
    assert "wholly masked" in notes[0] and "found nothing to change" in notes[1]
    module, _ = rewritten(model, (x, mask), "plain-attention")
    torch.testing.assert_close(module(x, mask)[0, 1], x[0].mean(0))
    assert not model(x, mask)[0, 1].any()


@settings(max_examples=15)
@given(axes=st.sets(st.integers(0, 3), min_size=1), keep=st.booleans(), negative=st.booleans())
def test_pooled_mean(axes, keep, negative):
    dims = [axis - 4 * negative for axis in axes]
    is_taken = axes == {2, 3} and keep
    check("pooled-mean", lambda m, x: x.mean(dims, keep), randn(2, 3, 4, 5), applies=not is_taken)


@pytest.mark.parametrize(
    ("name", "function", "applies"),
    [
        ("last-axis-softmax", lambda m, x: x.softmax(-3), True),
        ("last-axis-softmax", lambda m, x: x.softmax(3), False),
        ("batched-matmul", lambda m, x: x @ x.mT, True),
        ("batched-matmul", lambda m, x: x @ x[:1].mT, False),
        ("broadcast-upsample", lambda m, x: functional.interpolate(x, scale_factor=(2, 3)), True),
        ("broadcast-upsample", lambda m, x: functional.interpolate(x, size=(4, 10)), True),
        ("broadcast-upsample", lambda m, x: functional.interpolate(x, scale_factor=2.1), False),
        ("multiplied-power", lambda m, x: x**3 + x**2.0, True),
        ("multiplied-power", lambda m, x: x**2 + x.abs() ** 2.5, False),
        ("plain-views", lambda m, x: (x[:, -1], x[None].squeeze(0), x.expand(1, 2, 3, 4, 5)), True),
        ("plain-views", lambda m, x: (*x.chunk(2, -1), *x.unbind(-3), *x.split([1, 3], 2)), True),
        ("plain-views", lambda m, x: ((y := x + 1)[0].mul_(2), y), False),
    ],
)
def test_other_forms(name, function, applies):
    check(name, function, randn(2, 3, 4, 5), applies=applies)


def test_folding_leaves_only_what_an_input_reaches():
    def forward(m, x):
        left, right = m.table.exp().chunk(2)
        return x * left + (right + torch.arange(3)).double().float()

    module = check("fold-constants", forward, randn(3), table=nn.Parameter(randn(2, 3)))
    assert operators(module) == {"aten.mul.Tensor", "aten.add.Tensor"}


def fill(m, x):
    canvas = torch.zeros(2, 3)
    canvas[0] += x
    return canvas.sum(0)


@pytest.mark.parametrize(
    "function",
    [fill, lambda m, x: x + torch.ones(1000, 1000, 3), lambda m, x: (x + 1, torch.ones(3))],
    ids=["written to", "far larger than its source", "returned"],
)
def test_what_is_not_folded(function):
    check("fold-constants", function, randn(3), applies=False)


@pytest.mark.parametrize(
    "function",
    [lambda m, x: x + torch.rand(3), lambda m, x: m.count.exp() + m.count.add_(1) * x],
    ids=["random", "state"],
)
def test_what_changes_from_run_to_run_is_no_constant(function):
    model = Lambda(function, count=torch.zeros(3))
    module, changed = rewritten(model, (randn(3),), "fold-constants")
    assert not changed and not torch.equal(module(randn(3)), module(randn(3)))


def test_every_rewrite_is_in_the_docs():
    from test_docs import ROOT

    page = (ROOT / "docs/cures.md").read_text()
    assert [name for name in rewrites.REWRITES if f"| `{name}` |" not in page] == []
