"""Tells apart layers of one shape by their weights, so that a renumbered one can be found again."""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from etprof.model import graph
from etprof.records.measurement import Measurement

_VALUES = 64  # so few differ already, and they cost nothing to read


def with_checksums(measurement: Measurement, weights: Mapping[str, Any]) -> Measurement:
    """`weights` are by their names in the model. A call gets the checksum of its module's."""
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
