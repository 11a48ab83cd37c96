"""Holds times against MACs, since two layers that swap times are still 100% attributed."""

import itertools
import math

FACTOR = 3
LEAST_MS = 0.02  # below this, a kernel's time is mostly that of starting it
# Moving a value costs many MACs. That is most of a depthwise conv, or of a Linear on one row.
MACS_A_WEIGHT_BYTE, MACS_AN_OUTPUT = 4, 64
# With fewer MACs an output it may be a 7x7 depthwise conv, for which XNNPACK has no quick kernel.
DENSE = 64


def work(layer):
    outputs = math.prod(layer.shape)
    return layer.macs + MACS_A_WEIGHT_BYTE * layer.weight_bytes + MACS_AN_OUTPUT * outputs


def swaps(layers):
    """Pairs of delegated layers, of which the first does far more work in far less time."""
    weighted = layers["op"].str.match("conv|linear") & (layers["macs"] > 0)
    rows = list(layers[weighted & (layers["backend"] == "xnnpack")].itertuples())
    dense = [row for row in rows if row.macs >= DENSE * math.prod(row.shape)]
    return [
        (heavy.layer, light.layer)
        for heavy, light in itertools.product(rows, dense)
        if work(heavy) > FACTOR * work(light) and light.et_ms > max(FACTOR * heavy.et_ms, LEAST_MS)
    ]
