"""What a reader should know first: whether the model got faster, what costs most, and where accuracy went."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from etprof.analysis.layers import UNACCOUNTED, total
from etprof.analysis.tables import Tables
from etprof.records.measurement import DEVICE, ESTIMATE, HOST
from etprof.records.program import XNNPACK
from etprof.views import rows
from etprof.views.rows import Row
from etprof.views.wording import count, duration, known, label, show

ROUNDING_DB = 80  # above this, what differs is the order of float32 sums
_SAME_SPEED = 1.05
_HEADLINE = (
    "pte_bytes",
    "arena_bytes",
    "measured_cycles",
    "sram_peak_bytes",
    "flash_bytes",
    "ram_bytes",
)
_SETTINGS = ("memory_mode", "system_config")
_RUNTIME = {HOST: "traced", DEVICE: "dump", ESTIMATE: "estimate"}


@dataclass(frozen=True)
class Figure:
    label: str
    value: str
    remark: str = ""


def origin(tables: Tables) -> str | None:
    return tables.measurement.trace.origin if tables.measurement.trace else None


def runtime_label(tables: Tables) -> str:
    """What to call the runtime's per-layer times."""
    return f"ExecuTorch ({_RUNTIME.get(origin(tables) or '', 'not traced')})"


def torch_label(tables: Tables) -> str:
    return "PyTorch (profiled)" if origin(tables) in (HOST, None) else "PyTorch (host)"


def side_by_side(tables: Tables) -> bool:
    """Whether PyTorch's times may share an axis with the runtime's. Beside an estimate they would imply a speed-up."""
    return bool(tables.measurement.eager) and tables.unit == "ms" and origin(tables) != ESTIMATE


def per_layer_source(tables: Tables) -> str:
    """`timing_source`, and how per-layer times differ from the headline's."""
    if origin(tables) != HOST:
        return tables.timing_source
    eager = " and from torch.profiler" if tables.measurement.eager else ""
    headline = (
        ", so they need not add up to the untraced headline"
        if "et" in tables.measurement.timings
        else ""
    )
    return f"{tables.timing_source} Per-layer times are medians from traced runs{eager}{headline}."


def resolution(tables: Tables) -> str:
    """Why a kernel reads 0, if one does."""
    kernels = tables.kernels
    zeros = (
        origin(tables) == HOST and (kernels.loc[kernels["backend"] == XNNPACK, "et_ms"] == 0).any()
    )
    return "XNNPACK counts whole microseconds, so a shorter kernel reads 0." if zeros else ""


def build(tables: Tables) -> str:
    """The recipe and the backend, as far as they are known."""
    recipe, method = tables.recipe.named(), tables.measurement.method
    delegates = (
        dict.fromkeys(each.backend for each in method.instructions if each.delegated)
        if method
        else ()
    )
    parts = [recipe.label if recipe.base else "", recipe.backend or ", ".join(delegates)]
    return " · ".join(str(part) for part in [*parts, *map(tables.summary.get, _SETTINGS)] if part)


def subject(tables: Tables) -> str:
    return " · ".join(filter(None, [tables.title, build(tables)]))


def headline(tables: Tables) -> list[Figure]:
    summary, source = tables.summary, origin(tables)
    untraced = source in (HOST, None) and "et" in tables.measurement.timings
    how = "untraced median" if untraced else _RUNTIME.get(source or "", "")
    how += ", at least" * (untimed_kernels(tables) > 0 and not untraced)
    figures = {
        "et_ms": ("ExecuTorch", how),
        "et_cycles": ("Cycles", how if source != HOST else "traced"),
        "torch_ms": ("PyTorch eager", "untraced median" if untraced else "on the host"),
        "speedup": ("Speed-up", "over PyTorch eager"),
        "sqnr_db": (
            "Output SQNR",
            "worst output" if len(tables.outputs) > 1 else "higher is closer",
        ),
        "delegated_pct": ("Delegated", "of kernel time"),
        **{key: (label(key), "") for key in _HEADLINE},
    }
    hidden = ("torch_ms", "speedup") if summary["estimated"] else ()
    return [
        Figure(name, show(key, summary[key]), remark)
        for key, (name, remark) in figures.items()
        if known(summary.get(key)) and key not in hidden
    ]


def sentences(tables: Tables, table: Sequence[Row]) -> dict[str, str]:
    """By topic. `table` is `rows.of(tables)`."""
    found = {
        "Speed": _speed(tables),
        "Cost": _cost(tables, table),
        "Accuracy": _accuracy(tables, table),
    }
    return {
        topic: sentence
        for topic, sentence in (found | {"Target": _target(tables)}).items()
        if sentence
    }


def untimed_kernels(tables: Tables) -> int:
    return int(tables.kernels[f"et_{tables.unit}"].isna().sum())


def _speed(tables: Tables) -> str:
    summary, source = tables.summary, origin(tables)
    time = summary[f"et_{tables.unit}"]
    if not known(time):
        return "The runtime was not timed."
    took, gap = duration(time, tables.unit), ""
    if source != HOST and (untimed := untimed_kernels(tables)):
        gap = f" That leaves out {count(untimed, 'kernel')} whose time is unknown, not zero."
    if source == ESTIMATE:
        cycles = f" ({duration(summary['et_cycles'], 'cycles')})" * (
            tables.unit == "ms" and known(summary["et_cycles"])
        )
        return f"One run is estimated at {took}{cycles}; this is not a measurement.{gap}"
    if source == DEVICE:
        return f"One run takes {took} in the dump, with tracing on.{gap}"
    speedup, eager = summary["speedup"], f"PyTorch eager ({show('ms', summary['torch_ms'])})"
    if not known(speedup) or speedup <= 0:
        return f"ExecuTorch takes {took} a run."
    factor = max(speedup, 1 / speedup)
    if factor < _SAME_SPEED:
        return f"ExecuTorch takes {took}, about the same as {eager}."
    (low, high), (eager_low, eager_high) = (
        np.nanpercentile(tables.measurement.timings[side], [25, 75]) for side in ("et", "torch")
    )
    if low <= eager_high and eager_low <= high:
        return f"ExecuTorch takes {took}; the runs vary too much to tell it from {eager}."
    return f"ExecuTorch takes {took}, {factor:.2f}× {'faster' if speedup > 1 else 'slower'} than {eager}."


def _cost(tables: Tables, table: Sequence[Row]) -> str:
    whole = total(row.time for row in table)
    timed = [row for row in rows.ranked(table, "time") if row.time > 0 and row.layer != UNACCOUNTED]
    if not timed:
        return resolution(tables)
    kind = {ESTIMATE: "estimated", HOST: "traced"}.get(origin(tables) or "", "dump's")
    top = ", then ".join(f"{row.name} ({show('pct', 100 * row.time / whole)})" for row in timed[:3])
    portable = 100 * sum(row.parts.get("portable", 0) for row in table) / whole
    outside = (
        f" Portable kernels, outside any delegate, take {portable:.0f}% of the run."
        if portable >= 5
        else ""
    )
    rest = sum(row.time for row in table if row.layer == UNACCOUNTED)
    between = f" No kernel accounts for {100 * rest / whole:.0f}%." if rest > 0.1 * whole else ""
    return f"The costliest in the {kind} run is {top}.{outside}{between}"


def _accuracy(tables: Tables, table: Sequence[Row]) -> str:
    sqnr, measurement = tables.summary["sqnr_db"], tables.measurement
    if not known(sqnr):
        return "The output's error was not measured."
    output = "The worst output" if len(tables.outputs) > 1 else "The output"
    reference = "the float model" if measurement.errors or measurement.eager else "the reference"
    if sqnr == math.inf:
        return f"Every output equals that of {reference} exactly."
    if sqnr >= ROUNDING_DB:
        return f"{output} matches {reference} to rounding ({show('db', sqnr)} SQNR)."
    if sqnr == -math.inf:
        broken = next((row.name for row in table if row.sqnr_db == -math.inf), "")
        cause = (
            "has NaN or infinity that" if _non_finite(tables) else "has error and no signal, which"
        )
        return (
            f"{output} {cause} {reference} does not."
            + f" The first layer at −∞ dB is {broken}." * bool(broken)
        )
    sentence = f"{output} has an SQNR of {show('db', sqnr)} against {reference}."
    drop = next((row for row in rows.ranked(table, "sqnr_drop_db") if row.sqnr_drop_db > 0), None)
    local = next(
        (
            row
            for row in rows.ranked(table, "local_sqnr_db", False)
            if row.local_sqnr_db < ROUNDING_DB
        ),
        None,
    )
    if drop:
        sentence += f" SQNR falls most at {drop.name} (by {show('drop_db', drop.sqnr_drop_db)})."
    if local:
        name = "That layer also" if local is drop else local.name
        sentence += f" {name} adds the most error of its own (local SQNR {show('db', local.local_sqnr_db)})."
    return sentence


def _non_finite(tables: Tables) -> bool:
    return any(output.metrics.get("non_finite") for output in tables.measurement.outputs)


def _target(tables: Tables) -> str:
    met, target = tables.summary.get("target_met"), show("db", tables.summary.get("min_sqnr_db"))
    if met is None:
        return ""
    kept = ", ".join(tables.recipe.keep_float) or "no module"
    outcome = "is met" if met else "is not met. This is the best that was found"
    return f"The target of {target} {outcome}, with {kept} in float."


def program(tables: Tables) -> dict[str, dict[str, str]]:
    """Each method of the .pte, described."""
    described = {}
    for method in tables.program.methods if tables.program else ():
        steps = [each for each in method.instructions if not each.control]
        operators = Counter(each.name for each in steps if not each.delegated)
        delegates = Counter(each.name for each in steps if each.delegated)
        scratch = max((each.scratch_bytes for each in steps), default=0)
        described[method.name] = {
            "Inputs": ", ".join(map(str, method.inputs)) or "none",
            "Outputs": ", ".join(map(str, method.outputs)) or "none",
            "Delegates": ", ".join(f"{name} ×{times}" for name, times in delegates.most_common())
            or "none",
            "Operators": ", ".join(f"{name} ×{times}" for name, times in operators.most_common())
            or "none",
            "Arena": show("bytes", method.arena_bytes),
        } | ({"Delegate scratch": show("bytes", scratch)} if scratch else {})
    return described


def weights(tables: Tables) -> str:
    if not tables.program:
        return ""
    size, held = show("bytes", tables.program.bytes), show("bytes", tables.program.weight_bytes)
    return (
        f"The program is {size}, with {held} of weights."
        + " More are in a .ptd file." * tables.program.needs_ptd
    )
