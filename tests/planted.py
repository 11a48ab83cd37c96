"""Random networks with one wide channel, which a later layer scales back.

Every layer between the two commutes with a positive gain on one channel. So the network computes
the same function for any gain, and only its quantization suffers.
"""

import random

import torch
from torch import nn

CHANNELS, SIZE = 16, 16


class Skip(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return x + self.body(x)


class Gate(nn.Module):
    """Multiplies each place by a weight of its own."""

    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(1, 1, size, size) + 0.5)

    def forward(self, x):
        return x * self.weight


class Transposed(nn.Module):
    def forward(self, x):
        return x.transpose(2, 3)


class Reshaped(nn.Module):
    def forward(self, x):
        return x.flatten(2).relu().reshape(x.shape)


def depthwise():
    conv = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, groups=CHANNELS, bias=False)
    nn.init.uniform_(conv.weight, -0.1, 0.3)
    return conv


# Each takes the size of its input.
BETWEEN = {
    "relu": lambda size: nn.ReLU(),
    "leaky_relu": lambda size: nn.LeakyReLU(0.2),
    "max_pool": lambda size: nn.MaxPool2d(2),
    "avg_pool": lambda size: nn.AvgPool2d(2),
    "adaptive_pool": lambda size: nn.AdaptiveAvgPool2d(size // 2),
    "nearest": lambda size: nn.Upsample(scale_factor=2),
    "bilinear": lambda size: nn.Upsample(scale_factor=2, mode="bilinear"),
    "pad": lambda size: nn.ZeroPad2d(2),
    "dropout": lambda size: nn.Dropout(),
    "transpose": lambda size: Transposed(),
    "reshape": lambda size: Reshaped(),
    "gate": Gate,
    "depthwise": lambda size: depthwise(),
    "residual": lambda size: Skip(depthwise()),
}


def planted(seed, is_wide=True):
    """The network, the names of the layers that the channel crosses, and eight batches."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    channel, gain = choose.randrange(CHANNELS), choose.uniform(60, 300)
    names = choose.sample(sorted(BETWEEN), choose.randint(1, 4))
    source, between = nn.Conv2d(8, CHANNELS, 3, padding=1), nn.Sequential()
    size = SIZE
    for name in names:
        between.append(BETWEEN[name](size))
        size = between(torch.zeros(1, CHANNELS, SIZE, SIZE)).shape[-1]
    if choose.random() < 0.3:
        between.append(nn.Flatten())
        reader, head = nn.Linear(CHANNELS * size * size, 32), nn.Linear(32, 32)
    else:
        reader, head = nn.Conv2d(CHANNELS, 16, 1), nn.Conv2d(16, 4, 1)
    stem = nn.Conv2d(3, 8, 3, padding=1)
    with torch.no_grad():
        for layer in (stem, source, reader, head):
            nn.init.kaiming_normal_(layer.weight)
        if is_wide:
            source.weight[channel] *= gain
            source.bias[channel] *= gain
            reader.weight.view(len(reader.weight), CHANNELS, -1)[:, channel] /= gain
    model = nn.Sequential(stem, nn.ReLU(), source, between, reader, nn.ReLU(), head)
    return model.eval(), names, [torch.randn(1, 3, SIZE, SIZE) for _ in range(8)]
