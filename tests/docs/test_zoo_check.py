"""The check with which `make zoo` holds times against MACs."""

import runpy
from pathlib import Path

import pandas as pd

swaps = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "swaps.py"))["swaps"]


def layers(big_ms, small_ms):
    """Beside the two convolutions are three layers that are slow for good reasons."""
    rows = [
        ("big", "conv2d", "xnnpack", 200e6, 800_000, (1, 64, 32, 32), big_ms),
        ("small", "conv2d", "xnnpack", 5e6, 18_000, (1, 64, 32, 32), small_ms),
        ("fallback", "conv2d", "portable", 5e6, 18_000, (1, 64, 32, 32), 30.0),
        ("depthwise", "conv2d", "xnnpack", 49 * 2880, 63_000, (1, 320, 3, 3), 1.0),
        ("head", "linear", "xnnpack", 16e6, 64_000_000, (1, 4000), 15.0),
    ]
    columns = ["layer", "op", "backend", "macs", "weight_bytes", "shape", "et_ms"]
    return pd.DataFrame(rows, columns=columns)


def test_times_that_follow_the_work_pass():
    assert swaps(layers(big_ms=4.0, small_ms=0.1)) == []


def test_swapped_times_are_caught():
    assert swaps(layers(big_ms=0.1, small_ms=4.0)) == [("big", "small")]
