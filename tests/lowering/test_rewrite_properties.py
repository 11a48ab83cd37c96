"""Rewrites on random graphs: the .pte, on the stock runtime, against the model, call after call.

A graph is a convolution, the operators that one rewrite changes, and a random other step. It may
keep state, take a mask, be in float16 or have a dynamic size. No input is the example.
"""

import copy
import random

import pytest
import torch
from models import Lambda
from torch import nn
from torch.nn import functional

from etprof import Recipe
from etprof.lowering import recipes, rewrites, to_executorch
from etprof.model import export, inputs

CHANNELS, HEIGHT, WIDTH = 4, 6, 8
CALLS = 4

# Each step draws its settings, and gives a function of the model, an image and a mask of its rows.


def attention(draw):
    kind = draw.choice(["none", "causal", "bool", "-inf", "lowest", "causal and padding", "mixed"])
    shares_keys, scale = draw.random() < 0.3, draw.choice([None, 0.2])

    def step(m, x, keep):
        keys = x[:, :2] if shares_keys else x
        allowed = keep[None, None, None]
        causal = torch.arange(keep.shape[0])[:, None] >= torch.arange(keep.shape[0])
        lowest, zero = torch.finfo(x.dtype).min, x.new_zeros(())
        masks = {
            "bool": lambda: allowed,
            "-inf": lambda: torch.where(allowed & causal, zero, -torch.inf),
            "lowest": lambda: torch.where(allowed & causal, zero, lowest),
            "causal and padding": lambda: allowed & causal,
            "mixed": lambda: torch.where(causal, torch.where(allowed, zero, lowest), -torch.inf),
        }
        mask = masks[kind]() if kind in masks else None
        return functional.scaled_dot_product_attention(
            x, keys, keys + 1, mask, is_causal=kind == "causal", scale=scale, enable_gqa=shares_keys
        )

    return step


def constants(draw):
    return draw.choice(
        [
            lambda m, x, keep: x * m.table.sigmoid()[0] + m.state.exp().mean(),
            lambda m, x, keep: x @ m.table.t() + m.state[0].tanh().sum(),
            lambda m, x, keep: functional.linear(x, m.table * 2, m.table[1]) * m.state.cos().mean(),
        ]
    )


def mean(draw):
    axes, keepdim = draw.sample([0, 1, -2, 3], draw.randint(1, 3)), draw.random() < 0.5
    return lambda m, x, keep: x + x.mean(axes, keepdim).square().sum()


def softmax(draw):
    axis, dtype = draw.choice([0, 1, 2, -2, -3]), draw.choice([None, torch.float32])
    return lambda m, x, keep: x.softmax(axis, dtype=dtype).view(x.shape).to(x.dtype) * 4


def matmul(draw):
    return lambda m, x, keep: (x @ x.mT) @ x / 8


def upsample(draw):
    down, across = draw.choice([1, 2, 3, 7]), draw.choice([2, 3, 5])

    def step(m, x, keep):
        grown = functional.interpolate(x, scale_factor=(down, across))
        return grown[:, :, : x.shape[2], -WIDTH:]

    return step


def power(draw):
    exponent = draw.choice([2.0, 3, 3.0, 4])
    return lambda m, x, keep: x.tanh() ** exponent + x


def pad(draw):
    mode = draw.choice(["reflect", "replicate", "circular"])
    widths = [draw.randint(1, 3), draw.randint(0, 3), draw.randint(0, 2), draw.randint(0, 2)]

    def step(m, x, keep):
        padded, rows = functional.pad(x, widths, mode), x.shape[2]
        return padded[:, :, :rows, :WIDTH] + 2 * padded[:, :, -rows:, -WIDTH:]

    return step


def pool(draw):
    window = draw.choice([(3, 3), (3, 5), (1, 3)])
    padding = [size // 2 for size in window]
    ceil_mode, counts_padding = draw.choice([(False, True), (True, True), (True, False)])
    return lambda m, x, keep: functional.avg_pool2d(
        x, window, 1, padding, ceil_mode, counts_padding
    )


def pool_1d(draw):
    window = draw.choice([3, 5])
    return lambda m, x, keep: functional.max_pool1d(x.flatten(2), window, 1, window // 2).view_as(x)


def views(draw):
    def write_through_a_view(m, x, keep):
        y = x + 1
        y[:, 0].mul_(2)
        return y + x[:, 1].unsqueeze(1)

    return draw.choice(
        [
            lambda m, x, keep: torch.cat(x.chunk(3, -1)[::-1], -1),
            lambda m, x, keep: torch.stack(x.unbind(1)[::-1], 1),
            lambda m, x, keep: x * x[:, -1].unsqueeze(1) + x[0, 0, 0, 0],
            lambda m, x, keep: x + x.split([1, 3], 1)[0].squeeze(1).unsqueeze(0).transpose(0, 1),
            write_through_a_view,
        ]
    )


def shared(draw):
    return lambda m, x, keep: m.conv(m.conv(x).relu()) + m.state.mean()


STEPS = {
    "plain-attention": attention,
    "fold-constants": constants,
    "pooled-mean": mean,
    "last-axis-softmax": softmax,
    "batched-matmul": matmul,
    "broadcast-upsample": upsample,
    "multiplied-power": power,
    "sliced-padding": pad,
    "padded-pool": pool,
    "pool-as-2d": pool_1d,
    "plain-views": views,
    "unshared-weights": shared,
}
TAKE_DYNAMIC_SIZES = ("plain-attention", "fold-constants", "multiplied-power", "unshared-weights")


def write_in_a_block(m, change):
    with torch.autocast("cpu", enabled=False):
        m.state.mul_(0.5).add_(change)


WRITES = [
    lambda m, change: None,
    lambda m, change: m.state.add_(change),
    lambda m, change: m.state[0].add_(change),
    lambda m, change: m.state.copy_(m.state * 0.5 + change),
    write_in_a_block,
]


def random_case(seed):
    """A model, the rewrite that it is for, its dynamic shapes, and a maker of its inputs."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    name = list(STEPS)[seed % len(STEPS)]
    is_dynamic = name in TAKE_DYNAMIC_SIZES and draw.random() < 0.4
    dtype = torch.float16 if draw.random() < 0.25 else torch.float32
    other = draw.choice(TAKE_DYNAMIC_SIZES if is_dynamic else list(STEPS))
    steps = [STEPS[name](draw), STEPS[other](draw)]
    draw.shuffle(steps)
    write, batch = draw.choice(WRITES), draw.choice([1, 2])

    def forward(m, x, keep):
        y = m.conv(x)
        for step in steps:
            y = step(m, y, keep)
        write(m, x[0, 0, 0, 0].tanh())
        return y

    def make_inputs(call):
        rows = draw.randint(3, 12) if is_dynamic and call else HEIGHT
        padding = [0, 2, rows, 1, 0][call]  # on the left, so that whole rows are masked
        return torch.randn(batch, CHANNELS, rows, WIDTH).to(dtype), torch.arange(rows) >= padding

    model = Lambda(
        forward,
        conv=nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1),
        table=nn.Parameter(torch.randn(WIDTH, WIDTH) / 3),
        state=torch.randn(2, 3),
    )
    rows = torch.export.Dim("rows", min=3, max=12)
    return model.to(dtype), name, (({2: rows}, {0: rows}),) if is_dynamic else None, make_inputs


def build(model, example, recipe, dynamic_shapes):
    """The bytes of the .pte, and the rewrites that have something to change in the model."""
    with torch.no_grad():
        example = inputs.example(example, None)
        with export.subject(model, example, dynamic_shapes=dynamic_shapes) as subject:
            blueprint = recipes.Blueprint(subject, *recipes.resolve(recipe, None), [])
            graph = subject.program.module(check_guards=False).graph
            applied = [name for name in recipe.rewrites if rewrites.REWRITES[name].find(graph)]
            return to_executorch.lower(blueprint, recipes.apply(blueprint))[0].buffer, applied


def sqnr_by_call(model, pte, calls):
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(pte)
    method, model, found = program.load_method("forward"), copy.deepcopy(model), []
    for args in calls:
        with torch.no_grad():
            expected = model(*args)
        actual = method.execute(list(args))[-1]
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        signal, noise = expected.double(), expected.double() - actual.double()
        found.append(float(10 * torch.log10((signal.square().sum() + 1e-9) / noise.square().sum())))
    return found


def check(seed):
    model, name, dynamic_shapes, make_inputs = random_case(seed)
    example, *calls = map(make_inputs, range(CALLS + 1))
    pte, applied = build(model, example, Recipe(rewrites=list(STEPS)), dynamic_shapes)
    assert name in applied
    least_db = 40 if example[0].dtype == torch.float16 else 90
    found = sqnr_by_call(model, pte, calls)
    assert all(each >= least_db for each in found), (applied, found)


def test_every_rewrite_has_a_random_step():
    assert list(STEPS) == list(rewrites.REWRITES)


@pytest.mark.parametrize("seed", [0, 1, 6, 7, 9, 12])
def test_a_rewritten_program_computes_the_model_on_other_inputs(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(200))
def test_200_rewritten_programs_compute_their_models(seed):
    check(seed)


def test_a_float16_pool_of_large_values_does_not_overflow():
    model = Lambda(lambda m, x: functional.avg_pool2d(x, 7, 1, 3))
    args = (torch.full((1, 4, 16, 16), 5000.0).half(),)
    pte, applied = build(model, args, Recipe(rewrites=["padded-pool"]), None)
    assert applied and sqnr_by_call(model, pte, [args])[0] > 60


def read_and_write(read, write):
    def forward(m, x):
        y = read(m, x)
        write(m, x.mean())
        return y

    return forward


@pytest.mark.parametrize(
    ("recipe", "read", "write"),
    [
        (Recipe("int8"), lambda m, x: x + m.state, WRITES[1]),
        (Recipe("int8"), lambda m, x: x + m.state, write_in_a_block),
        (
            Recipe("int8"),
            lambda m, x: functional.conv1d(x[..., None], m.state[..., None]),
            WRITES[1],
        ),
        (Recipe("int8-dynamic"), lambda m, x: functional.linear(x, m.state), WRITES[1]),
        (
            Recipe(options={"embedding_bits": 8}),
            lambda m, x: functional.embedding(x.argmax(-1) * 0, m.state),
            WRITES[2],
        ),
    ],
    ids=["int8 state", "int8 state in a block", "int8 weight", "dynamic", "embedding"],
)
def test_quantizing_does_not_freeze_a_tensor_that_is_written_to(recipe, read, write):
    torch.manual_seed(0)
    model = Lambda(read_and_write(read, write), state=torch.randn(32, 32))
    calls = [(torch.randn(32, 32) + 0.3,) for _ in range(3)]
    with torch.no_grad(), export.subject(model, inputs.example(calls[0], None)) as subject:
        wide = inputs.example(3 * calls[0][0], None)
        blueprint = recipes.Blueprint(subject, *recipes.resolve(recipe, None), [wide])
        quantized = copy.deepcopy(recipes.apply(blueprint).module())
        subject.reset()
        for args in calls:
            expected = model(*args)
            assert (quantized(*args) - expected).norm() < 0.08 * expected.norm()


@pytest.mark.parametrize(
    "read",
    [
        lambda m, x: functional.conv1d(functional.conv1d(x, m.state), m.state),
        lambda m, x: functional.linear(x, m.matrix),
    ],
    ids=["shared convolution", "linear"],
)
def test_a_layer_whose_weights_are_written_to_follows_them_on_the_runtime(read):
    def write(m, change):
        m.state.add_(change)
        m.matrix.add_(change)

    torch.manual_seed(0)
    model = Lambda(
        read_and_write(read, write), state=torch.randn(2, 2, 3), matrix=torch.randn(4, 9)
    )
    calls = [(torch.randn(1, 2, 9) + 1,) for _ in range(3)]
    pte, _ = build(model, calls[0], Recipe(rewrites=["unshared-weights"]), None)
    assert min(sqnr_by_call(model, pte, calls)) > 90
