"""What each shortcut saves, as a share of one profile's CPU time.

Usage: shortcuts.py [--rounds N]
"""

import argparse
import multiprocessing
import statistics

import torch
import torchvision
import transformers
from bench_jobs import cpu_seconds

import etprof
from etprof.upstream import shortcuts

# None of these models is lowered for Vulkan, and a shortcut for memory saves no time.
TIMED = [each for each in shortcuts.SHORTCUTS if "%" in each.saves]


def resnet():
    return torchvision.models.resnet18().eval(), torch.randn(1, 3, 96, 96), "fp32"


def bert():
    config = transformers.BertConfig(
        hidden_size=128, num_hidden_layers=2, num_attention_heads=4, intermediate_size=256
    )
    return transformers.BertModel(config).eval(), torch.randint(1000, (1, 24)), "int8"


def stack():
    layers = (torch.nn.Linear(64, 64) for _ in range(500))
    return torch.nn.Sequential(*layers).eval(), torch.randn(1, 64), "fp32"


def profile_without(shortcut, make):
    if shortcut:
        shortcuts.SHORTCUTS.remove(shortcut)
    model, x, recipe = make()
    start = cpu_seconds()
    etprof.profile(model, x, recipe=recipe)
    return cpu_seconds() - start


def in_new_process(shortcut, make):
    """The toolchain caches some of its work, so each profile is a process's first."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(profile_without, (shortcut, make))


def savings(make, rounds):
    choices = [None, *TIMED]
    seconds = [[in_new_process(each, make) for each in choices] for _ in range(rounds)]
    with_all, *without = map(statistics.median, zip(*seconds))
    return [(each - with_all) / with_all for each in without]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print("| Without | ResNet-18, fp32 | BERT, int8 | 500 Linears, fp32 |\n|---|--:|--:|--:|")
    columns = [savings(make, rounds) for make in (resnet, bert, stack)]
    for shortcut, *shares in zip(TIMED, *columns):
        name = shortcut.patch.__name__
        print(f"| `{name}` | " + " | ".join(f"{share:+.0%}" for share in shares) + " |")


if __name__ == "__main__":
    main()
