"""This machine over loopback ssh against this machine itself, for docs/devices.md.

Usage: device.py [--rounds N]
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torchvision

import etprof

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from loopback import Loopback


def profile_on(device, model, x):
    """The program's milliseconds, and the whole call's seconds."""
    start = time.perf_counter()
    profile = etprof.profile(model, x, device=device)
    return profile.summary["et_ms"], time.perf_counter() - start


def print_rows(rounds):
    model, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 160, 160)
    board = etprof.Device("ssh://board", python=sys.executable)
    profile_on(None, model, x)  # the first call also imports the toolchain
    here, there = [], []
    for _ in range(rounds):
        here.append(profile_on(None, model, x))
        there.append(profile_on(board, model, x))

    print("| | Here | Over ssh | Ratio | Each round |\n|---|--:|--:|--:|--:|")
    for name, local, remote in zip(["`et_ms`", "The whole call, s"], zip(*here), zip(*there)):
        ours, theirs = statistics.median(local), statistics.median(remote)
        each = ", ".join(f"{far / near:.2f}" for near, far in zip(local, remote))
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} | {each} |")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    os.environ["TQDM_DISABLE"] = "1"
    with tempfile.TemporaryDirectory() as folder, Loopback(Path(folder)).serving() as server:
        os.environ["PATH"] = f"{server.bin}{os.pathsep}{os.environ['PATH']}"
        print_rows(rounds)


if __name__ == "__main__":
    main()
