"""Models for sweeps, in a module that other processes can import."""

import os
import time


def linear(width, log, gate):
    """Logs its width and its process. All calls but the first wait while `gate` exists."""
    import torch

    first = not log.read_text()
    with log.open("a") as stream:
        stream.write(f"{width} {os.getpid()}\n")
    while not first and gate.exists():
        time.sleep(0.05)
    return torch.nn.Linear(width, 4), torch.ones(1, width)
