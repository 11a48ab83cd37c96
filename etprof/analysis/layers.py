"""Builds the layer table, and the kernel and PyTorch operator tables that it is summed from."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from etprof.analysis import operators
from etprof.analysis.accuracy import quality
from etprof.analysis.attribution.kernel_owners import Attribution, Kernel
from etprof.analysis.intervals import FEWEST_RUNS
from etprof.delegates import READERS, board, reader_for
from etprof.records.graph import Call
from etprof.records.measurement import Measurement, Trace
from etprof.records.program import PORTABLE

NAN = math.nan
UNACCOUNTED = "(unaccounted)"
ERRORS = ["sqnr_db", "sqnr_drop_db", "local_sqnr_db", "backend_sqnr_db", "max_abs_error"]
_ROUNDING = 1e-12
_INTERRUPTED = 0.1  # interruptions are reported if they take more than this share of the run
_TIMES = ["et_ms", "et_cycles", "fallback_ms", "torch_ms"]
_LAYER = {
    **dict.fromkeys(["layer", "module", "op", "category", "kind"], ""),
    "fused": (),
    "backend": "",
    **dict.fromkeys([*_TIMES, *ERRORS, "macs", "weight_bytes"], NAN),
    "shape": None,
    **dict.fromkeys(["source", "precision", "near"], ""),
    "gmacs_per_s": NAN,
}
# Columns that appear only if some row has them.
_OPTIONAL = {"holds": (), "refusal": "", "estimated": False}
_KERNEL = {
    **dict.fromkeys(["name", "layer", "module", "backend"], ""),
    **dict.fromkeys(["et_ms", "et_cycles", "p10_ms", "p90_ms", "start_ms", "start_cycles"], NAN),
    "instruction": 0,
}
_TORCH_OP = {
    **dict.fromkeys(["name", "layer", "module"], ""),
    **dict.fromkeys(["torch_ms", "p10_ms", "p90_ms", "start_ms"], NAN),
}

Cells = dict[str, Any]  # one row of a table, by column


class Time(NamedTuple):
    """A duration in both units. One of them is NaN if the clock frequency is not known."""

    ms: float
    cycles: float


def frame(rows: Sequence[Cells], blank: Cells) -> pd.DataFrame:
    """Build a table that starts with the columns and types of `blank`, even if it is empty."""
    table = pd.DataFrame([blank | row for row in rows] or [blank]).iloc[: len(rows)]
    floats = {column: float for column, value in blank.items() if isinstance(value, float)}
    return table.astype(floats)


def percentiles(samples: Sequence[Sequence[float]]) -> np.ndarray:
    """Return the 10th, 50th and 90th percentile of each series (NaN for one with no value)."""
    if not samples or not len(samples[0]):
        return np.full((len(samples), 3), NAN)
    values = np.array(samples, float)
    # The nan version is slower.
    percentile = np.nanpercentile if np.isnan(values).any() else np.percentile
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return percentile(values, [10, 50, 90], axis=1).T


def median(samples: Sequence[float]) -> float:
    return float(percentiles([samples])[0, 1])


def scales(trace: Trace | None) -> Time:
    """Return the length of one unit of the trace, in milliseconds and in cycles."""
    if trace is None:
        return Time(NAN, NAN)
    cycles_per_ms = (trace.clock_hz or NAN) / 1e3
    if trace.unit == "cycles":
        return Time(1 / cycles_per_ms, 1.0)
    return Time(1.0, cycles_per_ms)


def samples_of(kernel: Kernel, trace: Trace | None, unit: str) -> np.ndarray:
    """Return a kernel's time in each run."""
    if unit == "cycles" and kernel.cycles:
        return np.array(kernel.cycles)
    return np.array(kernel.event.durations) * getattr(scales(trace), unit)


def total(values: Iterable[float], combine: Callable[[list[float]], float] = math.fsum) -> float:
    """Combine the values that are not NaN (by default, sum them). Return NaN if there are none."""
    found = [value for value in values if not math.isnan(value)]
    return combine(found) if found else NAN


def kernel_table(measurement: Measurement, attribution: Attribution) -> pd.DataFrame:
    modules = {call.id: call.module for call in measurement.calls}
    ms, cycles = scales(measurement.trace)
    on_board = board.by_instruction(measurement)
    spreads = percentiles([kernel.event.durations for kernel in attribution.kernels])
    counted = _delegate_cycles(attribution.kernels)
    has_estimates = any(kernel.estimate for kernel in attribution.kernels)
    numbers: Counter[str] = Counter()
    rows = []
    for kernel, (low, middle, high), own_cycles in zip(attribution.kernels, spreads, counted):
        if kernel.calls:
            layer = attribution.row(kernel.calls[0])
        elif kernel.phase:
            layer = attribution.partitions[kernel.event.instruction]
        else:  # use an id with no colon, so that it cannot clash with a call's
            label = kernel.overhead or "unmatched"
            layer = f"({label})#{numbers[label]}"
            numbers[label] += 1
        event = kernel.event
        if not math.isnan(kernel.typical):
            middle = kernel.typical
        row = {
            "name": kernel.name,
            "layer": layer,
            "module": modules.get(layer, ""),
            "backend": kernel.backend,
            "et_ms": middle * ms,
            "et_cycles": middle * cycles if math.isnan(own_cycles) else own_cycles,
            "p10_ms": low * ms,
            "p90_ms": high * ms,
            "start_ms": event.start * ms,
            "start_cycles": event.start * cycles,
            "instruction": event.instruction,
        }
        if has_estimates:
            row["estimated"] = bool(kernel.estimate)
        rows.append(row | event.details | on_board.get(event.instruction, {}))
    return frame(rows, _KERNEL)


def _delegate_cycles(kernels: Sequence[Kernel]) -> np.ndarray:
    """Return each kernel's median cycle count, or NaN if its delegate does not count cycles."""
    cycles = np.full(len(kernels), NAN)
    counted = [place for place, kernel in enumerate(kernels) if kernel.cycles]
    cycles[counted] = percentiles([kernels[place].cycles for place in counted])[:, 1]
    return cycles


def torch_table(measurement: Measurement, attribution: Attribution) -> pd.DataFrame:
    spreads = percentiles([op.durations for op in measurement.eager])
    rows = [
        {
            "name": op.name,
            "layer": attribution.row(op.call),
            "module": op.module,
            "torch_ms": middle,
            "p10_ms": low,
            "p90_ms": high,
            "start_ms": op.start,
        }
        for op, (low, middle, high) in zip(measurement.eager, spreads)
    ]
    return frame(rows, _TORCH_OP)


def layer_table(
    measurement: Measurement,
    attribution: Attribution,
    kernels: pd.DataFrame,
    torch_ops: pd.DataFrame,
    interrupted: float,
) -> pd.DataFrame:
    """Build the layer table. `interrupted` is the time of `interruptions`, which is in no row."""
    calls = measurement.calls_by_id()
    timed: dict[str, list[Any]] = {}  # each layer's rows of `kernels`
    for kernel in kernels.itertuples():
        # Reinsert the key, so that layers are ordered by their last kernel.
        timed[kernel.layer] = timed.pop(kernel.layer, [])
        timed[kernel.layer].append(kernel)
    held = _partition_layers(measurement, attribution, timed)
    eager = torch_ops.groupby("layer")["torch_ms"].sum().to_dict()
    errors, details = _errors(measurement, attribution), _backend_columns(kernels)

    rows = []
    for layer in _run_order(measurement, attribution, timed, held):
        row: Cells = {"layer": layer, "backend": attribution.untimed.get(layer, "")}
        if layer in timed:
            row |= _time_cells(timed[layer])
        if layer in calls:
            group = [calls[member] for member in attribution.groups.get(layer, [layer])]
            row |= _call_cells(calls[layer], group) | errors.get(layer, {})
            row["torch_ms"] = eager.get(layer, NAN)
            row["kind"] = "layer" if layer in attribution.groups else "removed"
            if reason := _refusal(measurement, group, row["backend"]):
                row["refusal"] = reason
        elif layer in held:
            row |= {"op": "partition", "category": "partition", "kind": "partition"}
            row["holds"] = held[layer]
        else:
            row |= _cells_without_call(attribution.kernels[timed[layer][0].Index], attribution)
        rows.append(row | details.get(layer, {}))
    if measurement.trace:
        rows.append(_unaccounted(measurement.trace, kernels, interrupted))
    blank = _LAYER | {key: empty for key, empty in _OPTIONAL.items() if any(key in r for r in rows)}
    table = frame(rows, blank)
    multiplies = table["category"].eq("matrix") & (table["et_ms"] > 0) & (table["macs"] > 0)
    return table.assign(gmacs_per_s=(table["macs"] / table["et_ms"] / 1e6).where(multiplies))


def _partition_layers(
    measurement: Measurement, attribution: Attribution, timed: Cells
) -> dict[str, tuple[str, ...]]:
    """For each partition's row, return its layers that have no time of their own."""
    held = {}
    for index, name in attribution.partitions.items():
        layers = dict.fromkeys(map(attribution.row, measurement.links.calls_at(index)))
        held[name] = tuple(layer for layer in layers if layer not in timed)
    return held


def _refusal(measurement: Measurement, group: list[Call], backend: str) -> str:
    """Return why a layer was not delegated. With several delegates, each reason names its own."""
    refusals = measurement.links.refusals
    reason = next((refusals[call.id] for call in group if call.id in refusals), "")
    if backend in (PORTABLE, "mixed") or not reason:
        return reason
    titles = tuple(f"{reader.title}: " for reader in READERS.values())
    if not backend or not reason.startswith(titles):
        return ""
    of_earlier_delegates, _, _ = reason.partition(f"{reader_for(backend).title}: ")
    return of_earlier_delegates.strip()


def _run_order(
    measurement: Measurement,
    attribution: Attribution,
    timed: Cells,
    held: dict[str, tuple[str, ...]],
) -> list[str]:
    """Sort the layers in run order. One with no kernel follows its partition or predecessor."""
    holders = {layer: partition for partition, layers in held.items() for layer in layers}
    followers = defaultdict(list)
    anchor = ""
    for call in measurement.calls:
        lead = attribution.row(call.id)
        if lead in timed:
            anchor = lead
        elif lead == call.id:
            anchor = holders.get(lead, anchor)
            followers[anchor].append(lead)
    order = followers[""]
    for layer in timed:
        order += [layer, *followers[layer]]
    return order


def _time_cells(kernels: list[Any]) -> Cells:
    backends = {kernel.backend for kernel in kernels}
    outside = [kernel.et_ms for kernel in kernels if kernel.backend == PORTABLE]
    et_ms = total(kernel.et_ms for kernel in kernels)
    delegated_only = NAN if math.isnan(et_ms) else 0.0
    return {
        "backend": backends.pop() if len(backends) == 1 else "mixed",
        "et_ms": et_ms,
        "et_cycles": total(kernel.et_cycles for kernel in kernels),
        "fallback_ms": total(outside) if outside else delegated_only,
    }


def _backend_columns(kernels: pd.DataFrame) -> dict[str, Cells]:
    """Combine the columns that a backend adds to its kernels into one value per layer.

    Sizes take the maximum, percentages the time-weighted mean, and text the value of the longest
    kernel. A flag is set if any kernel's is. Other numbers are summed.
    """
    time = kernels["et_ms"].fillna(kernels["et_cycles"])
    columns = {}
    for name in kernels.columns.drop(list(_KERNEL)):
        values = kernels[name].dropna()
        layer, weight = kernels["layer"][values.index], time[values.index]
        if pd.api.types.is_bool_dtype(values):
            columns[name] = values.groupby(layer).any()
        elif not pd.api.types.is_numeric_dtype(values):
            longest_first = weight.sort_values(ascending=False, kind="stable").index
            columns[name] = values[longest_first].groupby(layer).first()
        elif name.endswith("_pct"):
            columns[name] = (values * weight).groupby(layer).sum() / weight.groupby(layer).sum()
        else:
            columns[name] = values.groupby(layer).agg("max" if name.endswith("_bytes") else "sum")
    return pd.DataFrame(columns).to_dict("index")


def _call_cells(lead: Call, group: list[Call]) -> Cells:
    return {
        "module": lead.module,
        "op": lead.op,
        "category": operators.category(lead.op),
        "fused": tuple(call.id for call in group if call is not lead),
        "macs": total(call.macs for call in group),
        "weight_bytes": sum(call.weight_bytes for call in group),
        "shape": group[-1].shape,
        "source": lead.source,
        "precision": lead.precision,
    }


def _cells_without_call(kernel: Kernel, attribution: Attribution) -> Cells:
    """Return the cells for a kernel that lowering added, or that matches no layer."""
    near = attribution.row(kernel.near)
    if kernel.overhead:
        return {"op": kernel.overhead, "category": "overhead", "kind": "overhead", "near": near}
    category = operators.category(kernel.op)
    return {"op": kernel.op, "category": category, "kind": "unmatched", "near": near}


def interruptions(trace: Trace | None, attribution: Attribution) -> float:
    """Return the part of the median run that was spent in kernels but is in no kernel's median.

    On a busy machine every run is interrupted, in a different kernel each time. The result is in
    the trace's unit. It is 0 if it is too small to matter, or there are too few runs to tell.
    """
    if trace is None or not attribution.kernels or len(trace.totals) < FEWEST_RUNS:
        return 0.0
    durations = [kernel.event.durations for kernel in attribution.kernels]
    usual = [
        middle if math.isnan(kernel.typical) else kernel.typical
        for kernel, middle in zip(attribution.kernels, percentiles(durations)[:, 1])
    ]
    whole = median(trace.totals)
    gaps = np.subtract(trace.totals, np.nansum(durations, axis=0))
    between_kernels = max(median(gaps.tolist()), 0)
    lost = whole - total(usual) - between_kernels
    return lost if lost > _INTERRUPTED * whole else 0.0


def _unaccounted(trace: Trace, kernels: pd.DataFrame, interrupted: float) -> Cells:
    """Return the row for the run time that no kernel accounts for, or 0 if they add up to more."""
    row: Cells = {
        "layer": UNACCOUNTED,
        "op": "unaccounted",
        "category": "overhead",
        "kind": "overhead",
    }
    undisturbed = median(trace.totals) - interrupted
    for column, scale in zip(("et_ms", "et_cycles"), scales(trace)):
        whole = undisturbed * scale
        left = whole - kernels[column].sum()
        row[column] = 0.0 if left < _ROUNDING * whole else left
    return row


def _errors(measurement: Measurement, attribution: Attribution) -> dict[str, Cells]:
    """Return each layer's error columns, which are those of the last tensor that it computes."""
    measured = {error.call: error for error in measurement.errors}
    arriving = _arriving_sqnrs(measurement, attribution)
    rows = {}
    for lead, members in attribution.groups.items():
        if error := measured.get(members[-1]):
            rows[lead] = {column: getattr(error, column, NAN) for column in ERRORS}
            worst = float(np.min(arriving[lead], initial=math.inf))
            if math.isfinite(worst) and error.sqnr_db < math.inf:
                rows[lead]["sqnr_drop_db"] = quality.fall(worst, error.sqnr_db)
    return rows


def _arriving_sqnrs(measurement: Measurement, attribution: Attribution) -> dict[str, list[float]]:
    """Return the SQNR of each layer's inputs, looking through calls that lowering removed."""
    measured = {error.call: error.sqnr_db for error in measurement.errors}
    leads = attribution.leads
    arriving: dict[str, list[float]] = defaultdict(list)
    leaving: dict[str, list[float]] = {}  # the SQNR of each call's result
    for call in measurement.calls:
        lead = leads.get(call.id)
        inputs = []
        for source in call.inputs:
            if lead is None or leads.get(source) != lead:
                inputs += leaving.get(source, [NAN])
        if lead is None:
            leaving[call.id] = [float(np.min(inputs))] if inputs else []
        else:
            arriving[lead] += inputs
            leaving[call.id] = [measured.get(call.id, NAN)]
    return arriving
