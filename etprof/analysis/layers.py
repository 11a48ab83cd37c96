"""The layer table, and the kernel and operator tables that hang from it."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from etprof.analysis import operators
from etprof.analysis.attribution import Attribution, Kernel
from etprof.delegates.ethos_u import board as ethos_u_board
from etprof.records.graph import Call
from etprof.records.measurement import Measurement, Trace
from etprof.records.program import PORTABLE

NAN = math.nan
UNACCOUNTED = "(unaccounted)"
ERRORS = ["sqnr_db", "sqnr_drop_db", "local_sqnr_db", "backend_sqnr_db", "max_abs_error"]
_TIMES = ["et_ms", "et_cycles", "fallback_ms", "torch_ms"]
_LAYER = {
    **dict.fromkeys(["layer", "module", "op", "category", "kind"], ""),
    "fused": (),
    "backend": "",
    **dict.fromkeys([*_TIMES, *ERRORS, "macs", "weight_bytes"], NAN),
    "shape": None,
    **dict.fromkeys(["source", "precision", "near"], ""),
}
_KERNEL = {
    **dict.fromkeys(["name", "layer", "module", "backend"], ""),
    **dict.fromkeys(["et_ms", "et_cycles", "p10_ms", "p90_ms", "start_ms", "start_cycles"], NAN),
    "instruction": 0,
}
_TORCH_OP = {
    "name": "",
    "layer": "",
    "module": "",
    **dict.fromkeys(["torch_ms", "p10_ms", "p90_ms", "start_ms"], NAN),
}

Row = dict[str, Any]


def frame(rows: Sequence[Row], blank: Row) -> pd.DataFrame:
    """A table with the columns of `blank` first, and their types even when it is empty."""
    table = pd.DataFrame([blank | row for row in rows] or [blank]).iloc[: len(rows)]
    return table.astype(
        {column: float for column, value in blank.items() if isinstance(value, float)}
    )


def percentiles(samples: Sequence[Sequence[float]]) -> np.ndarray:
    """The 10th, 50th and 90th percentile of each series; NaN for one with no value."""
    if not samples or not len(samples[0]):
        return np.full((len(samples), 3), NAN)
    values = np.array(samples, float)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return (np.nanpercentile if np.isnan(values).any() else np.percentile)(
            values, [10, 50, 90], axis=1
        ).T


def median(samples: Sequence[float]) -> float:
    return float(percentiles([samples])[0, 1])


def scales(trace: Trace | None) -> tuple[float, float]:
    """Milliseconds and cycles for one unit of the trace."""
    if trace is None:
        return NAN, NAN
    per_ms = trace.clock_hz / 1e3 if trace.clock_hz else NAN
    return (1 / per_ms, 1.0) if trace.unit == "cycles" else (1.0, per_ms)


def total(values: Iterable[float], combine: Callable[[list[float]], float] = math.fsum) -> float:
    """Of the values that are known; NaN where none is."""
    found = [value for value in values if not math.isnan(value)]
    return combine(found) if found else NAN


def kernel_table(measurement: Measurement, attribution: Attribution) -> pd.DataFrame:
    modules = {call.id: call.module for call in measurement.calls}
    ms, cycles = scales(measurement.trace)
    numbers: Counter[str] = Counter()
    rows, board = [], ethos_u_board.by_instruction(measurement)
    spreads = percentiles([kernel.event.durations for kernel in attribution.kernels])
    for kernel, (low, middle, high) in zip(attribution.kernels, spreads):
        if kernel.calls:
            layer = attribution.row(kernel.calls[0])
        else:  # an id with no colon, which no call can have
            label = kernel.overhead or "unmatched"
            layer = f"({label})#{numbers[label]}"
            numbers[label] += 1
        event = kernel.event
        rows.append(
            {
                "name": kernel.name,
                "layer": layer,
                "module": modules.get(layer, ""),
                "backend": kernel.backend,
            }
            | {
                "et_ms": middle * ms,
                "et_cycles": middle * cycles,
                "p10_ms": low * ms,
                "p90_ms": high * ms,
            }
            | {
                "start_ms": event.start * ms,
                "start_cycles": event.start * cycles,
                "instruction": event.instruction,
            }
            | event.details
            | board.get(event.instruction, {})
        )
    return frame(rows, _KERNEL)


def torch_table(measurement: Measurement, attribution: Attribution) -> pd.DataFrame:
    rows = [
        {
            "name": op.name,
            "layer": attribution.row(op.call),
            "module": op.module,
            "start_ms": op.start,
        }
        | {"torch_ms": middle, "p10_ms": low, "p90_ms": high}
        for op, (low, middle, high) in zip(
            measurement.eager, percentiles([op.durations for op in measurement.eager])
        )
    ]
    return frame(rows, _TORCH_OP)


def layer_table(
    measurement: Measurement,
    attribution: Attribution,
    kernels: pd.DataFrame,
    torch_ops: pd.DataFrame,
) -> pd.DataFrame:
    calls = {call.id: call for call in measurement.calls}
    own: dict[str, list[tuple[Kernel, float, float]]] = {}
    for kernel, layer, ms, cycles in zip(
        attribution.kernels, kernels["layer"], kernels["et_ms"], kernels["et_cycles"]
    ):
        own[layer] = [
            *own.pop(layer, ()),
            (kernel, ms, cycles),
        ]  # a layer's place in the run is where it ends
    eager = torch_ops.groupby("layer")["torch_ms"].sum().to_dict()
    errors, details = _errors(measurement, attribution), _details(kernels)

    # A call with no kernel has no place in the run, so it follows the call before it in the graph.
    followers: dict[str, list[str]] = defaultdict(list)
    anchor = ""
    for call in measurement.calls:
        lead = attribution.row(call.id)
        if lead in own:
            anchor = lead
        elif lead == call.id:
            followers[anchor].append(lead)

    rows = []
    for layer in [
        *followers[""],
        *(each for timed in list(own) for each in (timed, *followers[timed])),
    ]:
        row = (
            _times(own[layer]) if layer in own else {"backend": attribution.untimed.get(layer, "")}
        )
        if layer in calls:
            group = [calls[member] for member in attribution.groups.get(layer, [layer])]
            row |= (
                _described(calls[layer], group)
                | errors.get(layer, {})
                | {"torch_ms": eager.get(layer, NAN)}
            )
            row["kind"] = "layer" if layer in attribution.groups else "removed"
        else:
            kernel = own[layer][0][0]
            kind = "overhead" if kernel.overhead else "unmatched"
            category = kind if kernel.overhead else operators.category(kernel.op)
            near = attribution.row(kernel.near)
            row |= {
                "op": kernel.overhead or kernel.op,
                "category": category,
                "kind": kind,
                "near": near,
            }
        rows.append(row | details.get(layer, {}) | {"layer": layer})
    if measurement.trace:
        rows.append(_unaccounted(measurement.trace, kernels))
    return frame(rows, _LAYER)


def _times(kernels: list[tuple[Kernel, float, float]]) -> Row:
    backends = {kernel.backend for kernel, _, _ in kernels}
    outside = [ms for kernel, ms, _ in kernels if kernel.backend == PORTABLE]
    et_ms = total([ms for _, ms, _ in kernels])
    return {
        "backend": backends.pop() if len(backends) == 1 else "mixed",
        "et_ms": et_ms,
        "et_cycles": total([cycles for _, _, cycles in kernels]),
        "fallback_ms": total(outside) if outside else 0 * et_ms,
    }


def _details(kernels: pd.DataFrame) -> dict[str, Row]:
    """By layer, the columns that a backend adds to its kernels.

    A size is the largest, a percentage the mean over time, a word that of the longest kernel, and the rest add up.
    """
    time = kernels["et_ms"].fillna(kernels["et_cycles"])
    columns = {}
    for name in (name for name in kernels.columns if name not in _KERNEL):
        values = kernels[name].dropna()
        layer, weight = kernels["layer"][values.index], time[values.index]
        if not pd.api.types.is_numeric_dtype(values):
            columns[name] = (
                values[weight.sort_values(ascending=False, kind="stable").index]
                .groupby(layer)
                .first()
            )
        elif name.endswith("_pct"):
            columns[name] = (values * weight).groupby(layer).sum() / weight.groupby(layer).sum()
        else:
            columns[name] = values.groupby(layer).agg("max" if name.endswith("_bytes") else "sum")
    return dict(pd.DataFrame(columns).to_dict("index"))


def _described(lead: Call, group: list[Call]) -> Row:
    return {
        "module": lead.module,
        "op": lead.op,
        "category": operators.category(lead.op),
        "fused": tuple(call.id for call in group if call is not lead),
        "macs": total([call.macs for call in group]),
        "weight_bytes": sum(call.weight_bytes for call in group),
        "shape": group[-1].shape,
        "source": lead.source,
        "precision": lead.precision,
    }


def _unaccounted(trace: Trace, kernels: pd.DataFrame) -> Row:
    """What is left of the run's median. Medians of parts can add up to a little more, and then nothing is left."""
    total = median(trace.totals)
    left = {
        column: float(np.maximum(total * scale - kernels[column].sum(), 0))
        for column, scale in zip(("et_ms", "et_cycles"), scales(trace))
    }
    return {
        "layer": UNACCOUNTED,
        "op": "unaccounted",
        "category": "overhead",
        "kind": "overhead",
    } | left


def _errors(measurement: Measurement, attribution: Attribution) -> dict[str, Row]:
    """Each group's error is that of its last tensor. Its inputs are found through calls that were removed."""
    measured, leads = {error.call: error for error in measurement.errors}, attribution.leads
    arriving: dict[str, list[float]] = defaultdict(list)  # by group
    leaving: dict[str, list[float]] = {}  # by call
    for call in measurement.calls:
        lead = leads.get(call.id)
        outside = [source for source in call.inputs if lead is None or leads.get(source) != lead]
        inputs = [sqnr for source in outside for sqnr in leaving.get(source, [NAN])]
        if lead is None:
            leaving[call.id] = [float(np.min(inputs))] if inputs else []
        else:
            arriving[lead] += inputs
            leaving[call.id] = [measured[call.id].sqnr_db if call.id in measured else NAN]

    rows = {}
    for lead, members in attribution.groups.items():
        if error := measured.get(members[-1]):
            worst = float(np.min(arriving[lead], initial=math.inf))
            drop = (
                worst - error.sqnr_db if math.isfinite(worst) and error.sqnr_db < math.inf else NAN
            )
            values = (
                error.sqnr_db,
                drop,
                error.local_sqnr_db,
                error.backend_sqnr_db,
                error.max_abs_error,
            )
            rows[lead] = dict(zip(ERRORS, values))
    return rows
