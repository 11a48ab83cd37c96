"""What each shortcut saves, as a share of one profile's CPU time, for docs/performance.md.

Usage: shortcuts.py [--rounds N]
"""

import argparse
import multiprocessing
import statistics
from contextlib import nullcontext

import torch
import torchvision
import transformers
from bench_jobs import cpu_seconds

import etprof
from etprof.upstream import graph_shortcuts, inductor, shortcuts, xnnpack_shortcuts

SHORTCUTS = {  # each with its module
    "list_operators_once": shortcuts,
    "remember_lookups": shortcuts,
    "compare_names_quickly": shortcuts,
    "skip_second_decomposition": xnnpack_shortcuts,
    "skip_idle_passes": xnnpack_shortcuts,
    "skip_idle_retraces": xnnpack_shortcuts,
    "skip_pass_checks": xnnpack_shortcuts,
    "drop_training_patterns": xnnpack_shortcuts,
    "compile_on_use": graph_shortcuts,
    "reuse_delegate_shapes": graph_shortcuts,
    "postpone_import": inductor,
}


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
        setattr(SHORTCUTS[shortcut], shortcut, lambda *arguments: nullcontext())
    model, x, recipe = make()
    start = cpu_seconds()
    etprof.profile(model, x, recipe=recipe)
    return cpu_seconds() - start


def in_new_process(shortcut, make):
    """The toolchain caches some of its work, so each profile is a process's first."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(profile_without, (shortcut, make))


def savings(make, rounds):
    choices = [None, *SHORTCUTS]
    seconds = [[in_new_process(each, make) for each in choices] for _ in range(rounds)]
    with_all, *without = map(statistics.median, zip(*seconds))
    return [(each - with_all) / with_all for each in without]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print("| Without | ResNet-18, fp32 | BERT, int8 | 500 Linears, fp32 |\n|---|--:|--:|--:|")
    columns = [savings(make, rounds) for make in (resnet, bert, stack)]
    for name, *shares in zip(SHORTCUTS, *columns):
        print(f"| `{name}` | " + " | ".join(f"{share:+.0%}" for share in shares) + " |")


if __name__ == "__main__":
    main()
