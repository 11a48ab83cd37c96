"""This machine over loopback ssh against this machine itself.

Usage: device.py [--rounds N]
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torchvision

import etprof

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from loopback import Loopback


def call_seconds(device, model, x):
    start = time.perf_counter()
    etprof.profile(model, x, device=device)
    return time.perf_counter() - start


def program_ms(device, program, model, x):
    """The program is built already, so both sides of a round are timed within seconds."""
    profile = etprof.profile(program, x, reference=model, errors=False, device=device)
    return profile.summary["et_ms"]


def print_row(name, measure, rounds):
    board = etprof.Device("ssh://board", python=sys.executable)
    pairs = [(measure(None), measure(board)) for _ in range(rounds)]
    here, there = map(statistics.median, zip(*pairs))
    ratios = [far / near for near, far in pairs]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(
        f"| {name} | {rounds} | {here:.1f} | {there:.1f} | {statistics.median(ratios):.2f} "
        f"| {spread} |",
        flush=True,
    )


def print_table(rounds):
    model, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 160, 160)
    program = etprof.profile(model, x).artifacts  # the first call also imports the toolchain
    print("| | Rounds | Here | Over ssh | Ratio | Its range |\n|---|--:|--:|--:|--:|--:|")
    print_row("`et_ms`", partial(program_ms, program=program, model=model, x=x), 3 * rounds)
    print_row("The whole call, s", partial(call_seconds, model=model, x=x), rounds)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    os.environ["TQDM_DISABLE"] = "1"
    with tempfile.TemporaryDirectory() as folder, Loopback(Path(folder)).serving() as server:
        os.environ["PATH"] = f"{server.bin}{os.pathsep}{os.environ['PATH']}"
        print_table(rounds)


if __name__ == "__main__":
    main()
