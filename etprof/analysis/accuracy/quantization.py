"""The table of quantized tensors."""

from collections import defaultdict

import pandas as pd

from etprof.analysis.attribution.kernel_owners import Attribution
from etprof.analysis.layers import NAN, frame
from etprof.records.measurement import Measurement

_BLANK = {
    **dict.fromkeys(["layer", "module", "tensor"], ""),
    "scale": NAN,
    "zero_point": 0,
    "low": NAN,
    "high": NAN,
    "levels_used": 0,
    "levels": 0,
    "clipped_pct": NAN,
    "shares_with": (),
    "joins": (),
    **dict.fromkeys(["seen_low", "seen_high", "sqnr_db", "unclipped_sqnr_db"], NAN),
    "bulk": NAN,
    "bulk_sqnr_db": NAN,
    "readers": (),
    "histogram": (),
    "masked": False,
    "widest_channel": NAN,
}


def quantization_table(measurement: Measurement, attribution: Attribution) -> pd.DataFrame:
    modules = {call.id: call.module for call in measurement.calls}

    def layers(calls: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(attribution.row, calls)))

    names = [attribution.row(tensor.call) or tensor.name for tensor in measurement.quantization]
    sharing = defaultdict(list)
    for name, tensor in zip(names, measurement.quantization):
        sharing[tensor.group].append(name)
    rows = []
    for name, tensor in zip(names, measurement.quantization):
        layer = name if tensor.call else ""
        row = {column: value for column, value in vars(tensor).items() if column in _BLANK}
        row |= {
            "layer": layer,
            "module": modules.get(layer, ""),
            "tensor": name,
            "clipped_pct": 100 * tensor.clipped,
            "shares_with": tuple(
                other for other in dict.fromkeys(sharing[tensor.group]) if other != name
            ),
            "joins": layers(tensor.joins),
            "readers": layers(tensor.readers),
        }
        rows.append(row)
    return frame(rows, _BLANK)
