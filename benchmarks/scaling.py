"""Prints a transformer block's growth exponents, and what a comparison of sizes or threads costs.

The Linears' exponents should be near 1, and the attention's near 2. A comparison should take at
most 1.5 times as long as one profile.
"""

import os
import statistics
import sys
import time
from functools import partial

import torch
from torch import nn
from torch.export import Dim

import etprof

TOKENS = (32, 64, 128, 256, 512)
SIDES = (32, 64, 96)


class Block(nn.Module):
    def __init__(self, width=256, heads=4):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        normed = self.norm1(x)
        query, key, value = (
            project(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = nn.functional.scaled_dot_product_attention(query, key, value)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


def small_cnn():
    layers = []
    for before, after in ((3, 16), (16, 32), (32, 64), (64, 64)):
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)).eval()


def print_exponents():
    comparison = etprof.compare(
        Block().eval(),
        dynamic_shapes=({1: Dim("tokens", max=max(TOKENS))},),
        inputs={f"{length} tokens": torch.randn(1, length, 256) for length in TOKENS},
    )
    table = comparison.scaling.query("op in ('linear', 'scaled_dot_product_attention')")
    columns = ["layer", "first_ms", "last_ms", "exponent", "exponent_error", "macs_exponent"]
    print(table[columns].round(3).to_string(index=False))
    print(*comparison.findings["message"], sep="\n")


def print_costs(repeats):
    model, x = small_cnn(), torch.randn(1, 3, max(SIDES), max(SIDES))
    counts = [count for count in (1, 2, 4) if count <= len(os.sched_getaffinity(0))]
    side = 16 * Dim("sixteenths", min=2, max=max(SIDES) // 16)
    dynamic = {"dynamic_shapes": ({2: side, 3: side},)}
    inputs = {f"{length} px": torch.randn(1, 3, length, length) for length in SIDES}
    jobs = {
        "profile": partial(etprof.profile, model, x),
        f"threads={counts}": partial(etprof.compare, model, x, threads=counts),
        "dynamic profile": partial(etprof.profile, model, x, **dynamic),
        f"{len(inputs)} sizes": partial(etprof.compare, model, x, inputs=inputs, **dynamic),
    }
    seconds = {name: [] for name in jobs}
    for _ in range(repeats):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            seconds[name].append(time.perf_counter() - start)
    static, threads, dynamic_profile, sizes = map(statistics.median, seconds.values())
    for name, each in seconds.items():
        print(f"{name}: {statistics.median(each):.2f} s")
    print(f"Thread counts over one profile: {threads / static:.2f}")
    print(f"Sizes over one profile of the same dynamic build: {sizes / dynamic_profile:.2f}")
    print(f"Sizes over one profile of a static build: {sizes / static:.2f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    print_exponents()  # this also pays for the imports, which the costs should leave out
    print_costs(repeats=int(sys.argv[1]) if sys.argv[1:] else 3)
