"""Holds times against MACs, since two layers that swap times are still 100% attributed."""

import itertools
import math

FACTOR = 3
LEAST_MS = 0.02  # below this, a kernel's time is mostly that of starting it
# Moving a value costs many MACs. That is most of a depthwise conv, or of a Linear on one row.
MACS_A_WEIGHT_BYTE, MACS_AN_OUTPUT = 4, 64
# With fewer MACs an output it may be a 7x7 depthwise conv, for which XNNPACK has no quick kernel.
DENSE = 64
TILE = 32


def most_work(layer):
    """A generous count in MACs. A kernel computes a whole tile of channels, even for a few."""
    channels = layer.shape[-1 if layer.op == "linear" else 1]
    moved = MACS_A_WEIGHT_BYTE * layer.weight_bytes + MACS_AN_OUTPUT * math.prod(layer.shape)
    return layer.macs * max(1, TILE / channels) + moved


def swaps(layers):
    """Pairs of delegated layers, of which the first does far more work in far less time."""
    weighted = layers["op"].str.match("conv|linear") & (layers["macs"] > 0)
    rows = list(layers[weighted & (layers["backend"] == "xnnpack")].itertuples())
    dense = [row for row in rows if row.macs >= DENSE * math.prod(row.shape)]
    return [
        (heavy.layer, light.layer)
        for heavy, light in itertools.product(rows, dense)
        if heavy.macs > FACTOR * most_work(light)
        if light.et_ms > max(FACTOR * heavy.et_ms, LEAST_MS)
    ]
