"""Random branching models, each with one layer that does far more work than any other."""

import random

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

RECIPES = ("fp32", "fp16", "int8", "int8-per-tensor", "int8-dynamic", "8da4w")
CHANNELS, SIDE = 16, 16
TOKENS, WIDTH = 64, 64

# Every step keeps its input's shape, so that any step can read any earlier result.
_ELEMENTWISE = (torch.relu, torch.sigmoid, torch.tanh, functional.gelu, functional.silu, torch.erf)
_JOINS = (torch.add, torch.mul, torch.sub)


def _resize(image):
    return functional.max_pool2d(functional.interpolate(image, scale_factor=2, mode="bilinear"), 2)


def _attend(first, second):
    return (first @ second.transpose(1, 2)).softmax(-1)


def _normalize(tokens):
    return tokens * torch.rsqrt((tokens * tokens).mean(-1, keepdim=True) + 1e-3)


def _convolution(rng, heavy):
    size = 31 if heavy else rng.choice((1, 3))
    groups = 1 if heavy else rng.choice((1, 1, CHANNELS))
    return nn.Conv2d(CHANNELS, CHANNELS, size, padding=size // 2, groups=groups)


def _linear(rng, heavy):
    layer = nn.Linear(WIDTH, 192 * WIDTH if heavy else WIDTH, bias=rng.random() < 0.7)
    kind = rng.choice(("plain", "plain", "normed", "pruned"))
    if kind == "normed":
        parametrizations.weight_norm(layer)
    elif kind == "pruned":
        prune.random_unstructured(layer, "weight", 0.5)
    return layer


class Branching(nn.Module):
    """Two inputs, a few steps that each read earlier results, and the results that none reads."""

    def __init__(self, rng, images):
        super().__init__()
        count = rng.randint(3, 4)
        heavy = rng.randrange(count)
        make = _convolution if images else _linear
        self.layers = nn.ModuleList(make(rng, index == heavy) for index in range(count))
        self.heavy = f"layers.{heavy}"

        unary = [rng.choice(_ELEMENTWISE), _resize if images else _normalize]
        binary = [rng.choice(_JOINS), rng.choice(_JOINS) if images else _attend]
        steps = [(layer, 1) for layer in range(count)]
        steps += [(function, 1) for function in unary] + [(function, 2) for function in binary]
        rng.shuffle(steps)
        self.steps = [
            (step, rng.sample(range(2 + number), arity))
            for number, (step, arity) in enumerate(steps)
        ]

    def forward(self, first, second):
        values = [first, second]
        for step, sources in self.steps:
            function = self.layers[step] if isinstance(step, int) else step
            result = function(*(values[source] for source in sources))
            values.append(result if result.shape == first.shape else result[..., :WIDTH])
        read = {source for _, sources in self.steps for source in sources}
        return [value for index, value in enumerate(values) if index > 1 and index not in read]


def case(seed):
    """The model, its inputs and its recipe. The recipes take turns."""
    rng, recipe = random.Random(seed), RECIPES[seed % len(RECIPES)]
    torch.manual_seed(seed)
    images = recipe != "8da4w" and rng.random() < 0.5  # 8da4w quantizes only Linears
    shape = (1, CHANNELS, SIDE, SIDE) if images else (1, TOKENS, WIDTH)
    return Branching(rng, images).eval(), (torch.randn(shape), torch.randn(shape)), recipe
