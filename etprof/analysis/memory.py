"""The arena's planned tensors, by layer."""

from collections import defaultdict
from collections.abc import Iterable

import pandas as pd

from etprof.analysis.attribution.kernel_owners import Attribution, writer
from etprof.analysis.layers import frame
from etprof.records.measurement import Measurement
from etprof.records.program import PlannedTensor

LEFT_OUT = (
    "The plan covers tensors between instructions. It leaves out a delegate's own workspace and "
    "packed weights, so tensors inside a delegate do not appear."
)
_BLANK = {
    **dict.fromkeys(["layer", "module", "role"], ""),
    **dict.fromkeys(["bytes", "first_use", "last_use"], 0),
    "at_peak": False,
    "shape": None,
    "dtype": "",
    "memory": 0,
    "offset": 0,
}


def live_bytes(measurement: Measurement) -> list[int]:
    """Return the number of planned bytes in use at each instruction."""
    method = measurement.method
    if method is None:
        return []
    starting = defaultdict(list)
    for tensor in method.tensors:
        starting[tensor.first].append(tensor)
    live: list[PlannedTensor] = []
    totals = []
    for step in range(max(len(method.instructions), 1)):
        live = [tensor for tensor in live if tensor.last >= step] + starting[step]
        totals.append(_covered_bytes(live))
    return totals


def _covered_bytes(tensors: Iterable[PlannedTensor]) -> int:
    """Return the bytes that the tensors occupy, counting overlapping bytes once."""
    covered = 0
    reach: dict[int, int] = defaultdict(int)  # the end offset of the tensors so far, in each memory
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        start = max(tensor.offset, reach[tensor.memory])
        reach[tensor.memory] = max(start, tensor.offset + tensor.bytes)
        covered += reach[tensor.memory] - start
    return covered


def memory_table(measurement: Measurement, attribution: Attribution) -> pd.DataFrame:
    if measurement.method is None:
        return frame([], _BLANK)
    modules = {call.id: call.module for call in measurement.calls}
    totals = live_bytes(measurement)
    peak = totals.index(max(totals))
    rows = []
    for tensor in measurement.method.tensors:
        call = "" if tensor.argument is None else writer(measurement, tensor.first, tensor.argument)
        layer = attribution.row(call)
        row = {
            "layer": layer,
            "module": modules.get(layer, ""),
            "role": tensor.role,
            "bytes": tensor.bytes,
            "first_use": tensor.first,
            "last_use": tensor.last,
            "at_peak": tensor.first <= peak <= tensor.last,
            "shape": tensor.value.shape,
            "dtype": tensor.value.dtype,
            "memory": tensor.memory,
            "offset": tensor.offset,
        }
        rows.append(row)
    return frame(rows, _BLANK)


def sram_by_layer(layers: pd.DataFrame) -> pd.Series:
    """Return the bytes of an NPU's SRAM that are in use during each layer, the most first."""
    # The user cannot change an inserted transpose, so charge its SRAM to the layer that needs it.
    owners = layers["near"].where(layers["near"] != "", layers["layer"])
    needs = layers["sram_bytes"].groupby(owners, sort=False).max().dropna()
    return needs.sort_values(ascending=False, kind="stable")
