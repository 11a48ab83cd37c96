"""Small models whose right answers are known by construction, and the builds that tests share."""

import functools

import pytest
import torch
from torch import nn

import etprof


class Lambda(nn.Module):
    """`forward` is `function(self, *inputs)`; keywords become submodules, parameters or buffers."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            plain = isinstance(member, torch.Tensor) and not isinstance(member, nn.Parameter)
            self.register_buffer(name, member) if plain else setattr(self, name, member)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def randn(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def batches(like, count=8):
    return [randn(*like.shape, seed=100 + number) for number in range(count)]


def normalized(channels):
    """A batch norm that is far from the identity, so that comparing the wrong side of it shows."""
    norm = nn.BatchNorm2d(channels)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.05, 0.2)
    nn.init.uniform_(norm.weight, -2, 2)
    nn.init.normal_(norm.bias)
    return norm


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(channels, channels, 3, padding=1), normalized(channels)
        self.conv2, self.bn2 = nn.Conv2d(channels, channels, 1), normalized(channels)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x
        return self.relu(y)


def convnet():
    torch.manual_seed(0)
    stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), normalized(16), nn.ReLU6(inplace=True))
    return Lambda(
        lambda m, x: m.head(m.drop(m.pool(m.block(m.stem(x))).flatten(1))),
        stem=stem,
        block=Residual(16),
        pool=nn.AdaptiveAvgPool2d(1),
        drop=nn.Dropout(),
        head=nn.Linear(16, 10),
    ), randn(1, 3, 32, 32)


@functools.cache
def convnet_profile(recipe="fp32"):
    model, x = convnet()
    return etprof.profile(model, x, recipe=recipe, calibration=batches(x), runs=10)


def uneven_branches(wide):
    """Of three parallel convolutions, `paths.<wide>` has over five times the MACs of the others."""
    torch.manual_seed(0)
    paths = nn.ModuleList(
        nn.Conv2d(24, 24, k, padding=k // 2) for k in (7 if i == wide else 3 for i in range(3))
    )
    return Lambda(
        lambda m, x: m.paths[0](x).relu() * (m.paths[1](x) + m.paths[2](x)), paths=paths
    ), randn(1, 24, 40, 40)


def spiked(block, gain=300):
    """Four blocks of two Linears, and one hidden channel of `block` is `gain` times wider.

    The function is the same for any gain.
    """
    torch.manual_seed(0)
    blocks = [
        Lambda(
            lambda m, x: m.narrow(m.widen(x).relu()),
            widen=nn.Linear(48, 64, bias=False),
            narrow=nn.Linear(64, 48),
        )
        for _ in range(4)
    ]
    with torch.no_grad():
        for each in blocks:
            nn.init.normal_(each.widen.weight, std=0.2)
            nn.init.orthogonal_(each.narrow.weight)
        blocks[block].widen.weight[5] *= gain
        blocks[block].narrow.weight[:, 5] /= gain
    return nn.Sequential(*blocks).eval(), randn(40, 48)


def concatenated(gain):
    """`cat` joins `quiet` with `loud`, which is `gain` times wider. No gain changes the result."""
    torch.manual_seed(0)
    model = Lambda(
        lambda m, x: m.mix(torch.cat([m.quiet(x).relu(), m.loud(x)], 1)),
        quiet=nn.Linear(12, 12),
        loud=nn.Linear(12, 12, bias=False),
        mix=nn.Linear(24, 6),
    )
    with torch.no_grad():
        model.loud.weight *= gain
        model.mix.weight[:, 12:] /= gain
    return model, randn(50, 12)


def stock_program(model, args, partitioners=None, **options):
    """Lowered with ExecuTorch's API alone."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    with torch.no_grad():
        exported = model if isinstance(model, dict) else torch.export.export(model, args)
        partitioners = [XnnpackPartitioner()] if partitioners is None else partitioners
        return to_edge_transform_and_lower(
            exported, partitioner=partitioners, **options
        ).to_executorch()


def stock_quantized(model, args, data):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    quantizer = xnnpack.XNNPACKQuantizer().set_global(
        xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    )
    prepared = prepare_pt2e(torch.export.export(model, args).module(), quantizer)
    for batch in data:
        prepared(batch)
    return convert_pt2e(prepared)


def stock_dump(pte, args, path, runs=3, debug_buffer=None):
    from executorch.extension.pybindings.portable_lib import _load_for_executorch

    size = 1 << 22 if debug_buffer else 0
    module = _load_for_executorch(str(pte), enable_etdump=True, debug_buffer_size=size)
    for _ in range(runs):
        module.forward(list(args))
    module.write_etdump_result_to_file(str(path), debug_buffer and str(debug_buffer))
    return path


def int8(model, x, **options):
    defaults = {"recipe": "int8", "calibration": batches(x), "runs": 1}
    return etprof.profile(model, x, **defaults | options)


def failure(*args, **options):
    """The error that `profile` raises for these arguments."""
    with pytest.raises(etprof.EtprofError) as raised:
        etprof.profile(*args, runs=1, **options)
    return raised.value


def codes(profile):
    return set(profile.findings["code"])


def finding(profile, code):
    """The most important finding with this code."""
    return profile.findings[profile.findings["code"] == code].iloc[0]


def computed(profile):
    return profile.layers[profile.layers["kind"] == "layer"].set_index("layer")
