"""Holds the times of `profile_pipeline` against plain loops, for a module that is called 20 times.

Usage: pipeline.py. The exit status is 1 if a total is more than 10% from its loop's.
"""

import statistics
import sys
import time

import torch
from stock import runtime_module
from torch import nn

import etprof

STEPS, RUNS, ALLOWED = 20, 20, 0.1


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.denoiser = nn.Sequential(
            nn.Conv2d(4, 64, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(64, 64, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(64, 4, 3, padding=1),
        )
        self.decoder = nn.Conv2d(4, 3, 3, padding=1)

    def forward(self, x):
        for _ in range(STEPS):
            x = x - 0.05 * self.denoiser(x) + 0.01 * torch.randn_like(x)
            if not x.isfinite().all():
                raise ValueError("it diverged")
        return self.decoder(x)


def loop_ms(model, x):
    times = []
    for _ in range(RUNS + 1):
        start = time.perf_counter()
        model(x)
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def on_runtime(run):
    """The same loop, written with ExecuTorch's own bindings around the same programs."""
    model = Sampler()
    for part in run:
        program = runtime_module(run[part].artifacts.pte.read_bytes())
        model.get_submodule(part).forward = lambda x, program=program: program.forward([x])[0]
    return model


@torch.no_grad()
def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, x = Sampler().eval(), torch.randn(1, 4, 48, 48)
    run = etprof.profile_pipeline(model, [x], runs=RUNS, errors=False)
    print(run.parts.round(2).to_string())
    loops = {"et_ms": loop_ms(on_runtime(run), x), "torch_ms": loop_ms(model, x)}
    status = 0
    for column, plain_ms in loops.items():
        total_ms = run.parts[column].sum()
        print(
            f"{column}: the parts add up to {total_ms:.1f}, and a plain loop takes {plain_ms:.1f}"
        )
        if abs(total_ms / plain_ms - 1) > ALLOWED:
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
