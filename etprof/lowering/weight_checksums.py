"""Checksums of weights, by which a comparison finds a layer again after its id has changed."""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from etprof.model import graph
from etprof.records.measurement import Measurement

_VALUES = 64  # the first values of a weight are enough to tell it apart, and are cheap to read


def with_checksums(measurement: Measurement, weights: Mapping[str, Any]) -> Measurement:
    """Give each call the checksum of its module's weights. `weights` is the model's state dict."""
    sums: dict[str, int] = {}
    for name, weight in weights.items():
        if graph.is_plain_tensor(weight) and weight.layout == torch.strided:
            module = name.rpartition(".")[0]
            first = weight.detach().flatten()[:_VALUES].tolist()
            sums[module] = zlib.crc32(repr(first).encode(), sums.get(module, 0))
    calls = [
        replace(call, weights_checksum=sums.get(call.module)) if call.weight_bytes else call
        for call in measurement.calls
    ]
    return replace(measurement, calls=tuple(calls))
