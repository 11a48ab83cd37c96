"""The table of quantized tensors."""

import math
from collections import defaultdict

import pandas as pd

from etprof.analysis.attribution import Attribution
from etprof.analysis.layers import frame
from etprof.records.measurement import Measurement

_BLANK = {
    **dict.fromkeys(["layer", "module", "tensor"], ""),
    **{
        "scale": math.nan,
        "zero_point": 0,
        "low": math.nan,
        "high": math.nan,
        "levels_used": 0,
        "levels": 0,
    },
    **{"clipped_pct": math.nan, "shares_with": (), "joins": ()},
    **dict.fromkeys(
        ["seen_low", "seen_high", "sqnr_db", "unclipped_sqnr_db", "bulk", "bulk_sqnr_db"], math.nan
    ),
    **dict.fromkeys(["readers", "histogram"], ()),
}


def table(measurement: Measurement, attribution: Attribution) -> pd.DataFrame:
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
        others = tuple(other for other in dict.fromkeys(sharing[tensor.group]) if other != name)
        rows.append(
            {column: value for column, value in vars(tensor).items() if column in _BLANK}
            | {
                "layer": layer,
                "module": modules.get(layer, ""),
                "tensor": name,
                "clipped_pct": 100 * tensor.clipped,
            }
            | {
                "shares_with": others,
                "joins": layers(tensor.joins),
                "readers": layers(tensor.readers),
            }
        )
    return frame(rows, _BLANK)
