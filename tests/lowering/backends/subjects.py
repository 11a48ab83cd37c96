"""The models of these tests, and stock lowerings of them."""

import pytest
import torch
from models import Lambda, randn, stock_program
from torch import nn

from etprof.upstream import toolchain

needs_coreml = pytest.mark.skipif(not toolchain.version("coremltools"), reason="no coremltools")
needs_1_6 = pytest.mark.skipif(
    str(toolchain.version("executorch")).startswith("1.5"), reason="needs executorch 1.6"
)
PHONES = ["vulkan", pytest.param("coreml", marks=needs_coreml)]


def four_branches(hot):
    """`branch.<hot>` has nine times the weights of each sibling. All have one shape of output."""
    torch.manual_seed(0)
    sizes = [9 if index == hot else 3 for index in range(4)]

    def forward(m, x):
        a, b, c, d = (conv(x).relu() for conv in m.branch)
        return (a + b) * (c + d)

    branch = nn.ModuleList(nn.Conv2d(32, 32, size, padding=size // 2) for size in sizes)
    return Lambda(forward, branch=branch), randn(1, 32, 8, 8)


def cut_in_two():
    """Neither Vulkan nor Core ML takes `acosh`. It reads and writes 288 floats.

    `late` has nine times the weights of `early`, and a batch norm to take in.
    """
    torch.manual_seed(0)
    model = Lambda(
        lambda m, x: m.norm(m.late(m.early(x).exp().acosh())).relu(),
        early=nn.Conv2d(8, 8, 3, padding=1),
        late=nn.Conv2d(8, 8, 9, padding=4),
        norm=nn.BatchNorm2d(8),
    )
    return model, randn(1, 8, 6, 6)


def transformer():
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
    model = Lambda(
        lambda m, x: m.head(m.blocks(x).mean(1)),
        blocks=nn.TransformerEncoder(block, 2, enable_nested_tensor=False),
        head=nn.Linear(32, 5),
    )
    return model, randn(1, 10, 32)


def partitioner(backend):
    if backend == "coreml":
        from executorch.backends.apple.coreml.partition import CoreMLPartitioner

        return CoreMLPartitioner()
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    return VulkanPartitioner()


def stock_files(model, x, backend, folder):
    from etprof.upstream.vulkan.shortcuts import reuse_patterns

    with reuse_patterns():  # which only saves time
        program = stock_program(model, (x,), [partitioner(backend)], generate_etrecord=True)
    (folder / "model.pte").write_bytes(program.buffer)
    program.get_etrecord().save(folder / "model.etrecord")
    return {"etrecord": folder / "model.etrecord", "pte": folder / "model.pte"}
