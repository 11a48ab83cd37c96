"""A rewrite keeps the model's function. These run the new graph in PyTorch, which is quick."""

from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Lambda, randn
from torch import nn
from torch.nn import functional

from etprof.lowering import rewrites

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


LOWEST = torch.finfo(torch.float32).min


@pytest.mark.parametrize(
    "row",
    [[-torch.inf] * 3, [LOWEST] * 3, [LOWEST, -torch.inf, LOWEST], [LOWEST, LOWEST / 2, LOWEST]],
    ids=["-inf", "lowest", "both", "two finite levels"],
)
def test_plain_attention_is_exact_on_a_row_with_every_key_masked(row):
    mask = torch.tensor([[0, 0, -torch.inf], row, [0, 1, 0]])
    check("plain-attention", lambda m, x, mask: attend(x, x, x, mask), randn(1, 3, 4), mask)


def test_a_row_of_false_gives_zeros():
    x, mask = randn(1, 3, 4), torch.tensor([[True], [False], [True]]).expand(3, 3).contiguous()
    module = check("plain-attention", lambda m, x, mask: attend(x, x, x, mask), x, mask)
    assert not module(x, mask)[0, 1].any()


def test_float16_attention_keeps_scores_that_float16_cannot_hold():
    x = (200 * randn(1, 3, 8)).half()
    mask = torch.full((3, 3), torch.finfo(torch.float16).min).half().triu()
    check("plain-attention", lambda m, x, mask: attend(x, x, x, mask), x, mask)


def test_a_softmax_keeps_its_dtype():
    check("last-axis-softmax", lambda m, x: x.softmax(0, dtype=torch.float32), randn(3, 4).half())


@pytest.mark.parametrize(("factor", "applies"), [(3, True), (40, True), (41, False), (47, False)])
def test_upsampling_is_left_alone_where_pytorch_does_not_repeat_each_pixel(factor, applies):
    def upsample(m, x):
        return functional.interpolate(x, scale_factor=factor)

    check("broadcast-upsample", upsample, randn(1, 2, 5, 3), applies=applies)


def upsample_channels_last(x):
    return functional.interpolate(x.permute(0, 3, 1, 2), scale_factor=2)


def write_to_a_reshaped_copy(m, x):
    y = upsample_channels_last(x)
    y.reshape(-1).add_(1)
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: upsample_channels_last(x).permute(0, 2, 3, 1).view(-1),
        lambda m, x: upsample_channels_last(x).as_strided((5, 2), (3, 1)),
        write_to_a_reshaped_copy,
    ],
    ids=["view", "as_strided", "write"],
)
def test_a_layout_that_the_model_depends_on_is_kept(function):
    check("broadcast-upsample", function, randn(1, 3, 4, 5))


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


def under(context):
    def write(m, x):
        with context():
            m.state.add_(x.mean())

    return write


def write_to_a_view_from_a_subgraph(m, x):
    with torch.autocast("cpu", enabled=False):
        row = m.state[0]
    row.add_(x.mean())


WRITES = {
    "no_grad": under(torch.no_grad),
    "autocast": under(lambda: torch.autocast("cpu", enabled=False)),
    "view from a subgraph": write_to_a_view_from_a_subgraph,
    "second name": lambda m, x: m.same.add_(x.mean()),
    "buffer that is a view": lambda m, x: m.part.add_(x.mean()),
    "part of a split": lambda m, x: m.state.chunk(2)[1].add_(x.mean()),
    "unmarked view": lambda m, x: torch.broadcast_tensors(x[0, 0], m.state)[1].add_(x.mean()),
    "out": lambda m, x: torch.add(m.state, x.mean(), out=m.state),
    "foreach": lambda m, x: torch._foreach_add_([x.clone(), m.state], 0.5),
}
READS = {
    "fold-constants": lambda m, x: x * m.state.exp().sum(),
    "unshared-weights": lambda m, x: functional.conv1d(functional.conv1d(x, m.state), m.state),
}


def with_state(read, write):
    def forward(m, x):
        y = read(m, x)
        write(m, x)
        return y

    state = randn(4, 4, 1)
    return Lambda(forward, state=state, same=state, part=state[1:])


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("name", READS)
def test_a_weight_that_is_written_to_is_not_frozen(name, write):
    model, x = with_state(READS[name], WRITES[write]), randn(1, 4, 1) + 1
    module = torch.export.export(with_state(READS[name], WRITES[write]), (x,)).module()
    rewrites.apply(module, [name])
    for _ in range(3):
        torch.testing.assert_close(module(x), model(x))


def test_a_weight_that_a_subgraph_only_reads_is_still_folded():
    def forward(m, x):
        with torch.autocast("cpu", enabled=False):
            m.state.add_(m.table)
        return x * m.table.exp()

    module = check("fold-constants", forward, randn(3), state=randn(3), table=randn(3))
    assert "aten.exp.default" not in operators(module)


def test_every_rewrite_is_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/cures.md").read_text()
    assert [name for name in rewrites.REWRITES if f"| `{name}` |" not in page] == []
