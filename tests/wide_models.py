"""A model with one wide channel, whose float function is the same however wide that is."""

import torch
from torch import nn


def outlier_blocks(gain, blocks=3, planted=1, width=64):
    """The model and 40 batches. In block `planted`, one hidden channel is `gain` times wider."""
    torch.manual_seed(0)
    model = nn.Sequential()
    for _ in range(blocks):
        up, down = nn.Linear(width, width), nn.Linear(width, width)
        nn.init.kaiming_normal_(up.weight)
        nn.init.orthogonal_(down.weight)
        model.append(nn.Sequential(up, nn.ReLU(), down))
    up, _, down = model[planted]
    with torch.no_grad():
        up.weight[0] *= gain
        up.bias[0] *= gain
        down.weight[:, 0] /= gain
    return model.eval(), list(torch.randn(40, 32, width))
