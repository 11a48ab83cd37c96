"""The arena's planned tensors, by layer."""

import math
from collections import defaultdict

import pandas as pd

from etprof.analysis.attribution import Attribution, writer
from etprof.analysis.layers import frame
from etprof.records.measurement import Measurement

LEFT_OUT = (
    "The plan covers tensors between instructions. It leaves out a delegate's own workspace and packed weights, "
    "so tensors inside a delegate do not appear."
)
_BLANK = {
    "layer": "",
    "module": "",
    "role": "",
    "bytes": 0,
    "first_use": 0,
    "last_use": 0,
    "at_peak": False,
}
_BLANK |= {"shape": None, "dtype": "", "memory": 0, "offset": 0}


def live_bytes(measurement: Measurement) -> list[int]:
    """The planned bytes in use at each instruction. Tensors that share a place count once."""
    method = measurement.method
    if method is None:
        return []
    starting, ending = defaultdict(list), defaultdict(list)
    for number, tensor in enumerate(method.tensors):
        starting[tensor.first].append(number)
        ending[tensor.last].append(number)
    live: set[int] = set()
    totals = []
    for step in range(max(len(method.instructions), 1)):
        live.update(starting[step])
        total, reach = 0, (-1, 0)
        for memory, offset, size in sorted(
            (t.memory, t.offset, t.bytes) for t in map(method.tensors.__getitem__, live)
        ):
            start = max(offset, reach[1]) if memory == reach[0] else offset
            total += max(offset + size - start, 0)
            reach = max(reach, (memory, offset + size))
        totals.append(total)
        live.difference_update(ending[step])
    return totals


def peak_bytes(measurement: Measurement) -> float:
    return max(live_bytes(measurement), default=math.nan)


def table(measurement: Measurement, attribution: Attribution) -> pd.DataFrame:
    modules = {call.id: call.module for call in measurement.calls}
    totals = live_bytes(measurement)
    peak = totals.index(max(totals)) if totals else 0
    rows = []
    for tensor in measurement.method.tensors if measurement.method else ():
        call = "" if tensor.argument is None else writer(measurement, tensor.first, tensor.argument)
        layer = attribution.row(call)
        rows.append(
            {
                "layer": layer,
                "module": modules.get(layer, ""),
                "role": tensor.role,
                "bytes": tensor.bytes,
            }
            | {
                "first_use": tensor.first,
                "last_use": tensor.last,
                "at_peak": tensor.first <= peak <= tensor.last,
            }
            | {"shape": tensor.value.shape, "dtype": tensor.value.dtype}
            | {"memory": tensor.memory, "offset": tensor.offset}
        )
    return frame(rows, _BLANK)
