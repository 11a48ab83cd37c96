"""Findings about time."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from etprof.analysis import operators
from etprof.analysis.findings.accuracy import keeping
from etprof.analysis.findings.finding import Finding
from etprof.analysis.layers import UNACCOUNTED
from etprof.records.measurement import HOST
from etprof.records.program import PORTABLE

if TYPE_CHECKING:
    from etprof.analysis.tables import Tables

_WORTH_PCT, _LARGE_PCT = 5, 15  # of the traced run
_CONVERSION_PCT = 10
_SLOWER = 1.2
_NOISY_PCT, _FEWEST_RUNS = 30, 5
_MOST = 3  # findings of one code
_FALLBACK_FIXES = {
    "scaled_dot_product_attention": "Write the attention out as matmul and softmax; for a transformers model, load it "
    "with attn_implementation='eager'.",
}


def _times(tables: "Tables") -> tuple[pd.Series, float]:
    times = tables.layers[f"et_{tables.unit}"]
    return times, float(times.sum()) or np.inf


def _severity(share: float) -> str:
    return "warning" if share >= _LARGE_PCT else "info"


def _count(rows: pd.DataFrame, op: object) -> str:
    return f"{len(rows)} {op} layers" if len(rows) > 1 else str(rows["layer"].iloc[0])


def fallback(tables: "Tables") -> Iterator[Finding]:
    if not tables.measurement.trace:
        return
    _, total = _times(tables)
    layers = tables.layers.set_index("layer", drop=False)
    outside = tables.kernels[tables.kernels["backend"] == PORTABLE]
    outside = outside.assign(
        time=outside[f"et_{tables.unit}"], op=outside["layer"].map(layers["op"])
    )
    outside = outside[outside["layer"].map(layers["kind"]) != "overhead"]
    if tables.measurement.recipe.backend == PORTABLE:
        if layers["category"].eq("matrix").any():
            message = "Nothing is delegated: every layer runs on the runtime's own kernels, which are not built for speed."
            yield Finding("fallback", "info", "", "", message, "Use backend='xnnpack'.", 100)
        return

    found = []
    for op, kernels in outside.groupby("op"):
        unknown, share = kernels["time"].isna().all(), 100 * kernels["time"].sum() / total
        if not unknown and share < _WORTH_PCT:
            continue
        rows = layers.loc[
            kernels.groupby("layer")["time"].sum().sort_values(ascending=False, kind="stable").index
        ]
        worst = rows.iloc[0]
        names = (
            kernels.groupby(kernels["name"].map(_kernel_op))["time"]
            .sum()
            .sort_values(ascending=False)
            .index[:4]
        )
        refusals = tables.measurement.links.refusals
        stated = next(
            (refusals[call] for call in (worst["layer"], *worst["fused"]) if call in refusals), None
        )
        reason = (
            f"The partitioner's reason: {stated.rstrip('.')}"
            if stated
            else "The partitioner did not take"
        )
        cost = "an unknown time" if unknown else f"{share:.0f}% of the run"
        found.append(
            Finding(
                "fallback",
                "warning" if unknown else _severity(share),
                worst["layer"] if worst["kind"] == "layer" else "",
                worst["module"],
                f"{_count(rows, op) if worst['kind'] == 'layer' else op} spent {cost} outside the delegate. "
                + (
                    f"{reason}. It ran as {', '.join(names)}."
                    if stated
                    else f"{reason} {', '.join(names)}."
                ),
                _FALLBACK_FIXES.get(
                    str(op),
                    f"Replace {op} with operators that the backend takes, or move it out of the model.",
                ),
                share,
            )
        )
    yield from sorted(found, key=lambda finding: -finding.cost)[
        : None if tables.summary["estimated"] else _MOST
    ]


def _kernel_op(name: str) -> str:
    return operators.short_name(name.replace("native_call_", "aten::"))


def conversion_overhead(tables: "Tables") -> Iterator[Finding]:
    times, total = _times(tables)
    layers = tables.layers.assign(time=times)
    added = layers[(layers["kind"] == "overhead") & (layers["layer"] != UNACCOUNTED)]
    for transposes, rows in added.groupby(added["op"] == "transpose"):
        share = 100 * rows["time"].sum() / total
        if share < _CONVERSION_PCT:
            continue
        near = rows.groupby("near")["time"].sum().idxmax()
        module = next(iter(layers.loc[layers["layer"] == near, "module"]), "")
        what, cause, fix = (
            "Quantizing and dequantizing",
            "Each change between a float and an integer layer forces one",
            "Keep whole blocks in one precision, or use recipe='fp32' if little work lies between the conversions.",
        )
        if transposes:
            what, cause, fix = (
                "Layout transposes",
                "Convolutions run channels-last, so each input, output or other operator between them forces one",
                f"Take channels_last input, with recipe={keeping(tables, channels_last=True)}, and avoid "
                "reshapes and fallback operators between convolutions.",
            )
        message = (
            f"{what}: {share:.0f}% of the run, in {len(rows)} kernels. {cause}"
            + f"; the costliest is at {near}" * bool(near)
        )
        yield Finding(
            "conversion-overhead", _severity(share), near, module, message + ".", fix, share
        )


def slower_than_pytorch(tables: "Tables") -> Iterator[Finding]:
    """A layer loses beyond noise if its quick runs are slower than PyTorch's slow ones."""
    trace = tables.measurement.trace
    if not trace or trace.origin != HOST or "et" not in tables.measurement.timings:
        return
    _, total = _times(tables)
    layers = tables.layers.assign(lost=tables.layers["et_ms"] - tables.layers["torch_ms"])
    quick = layers["layer"].map(tables.kernels.groupby("layer")["p10_ms"].sum())
    slow = layers["layer"].map(tables.torch_ops.groupby("layer")["p90_ms"].sum())
    losing = layers[(quick > slow) & (layers["et_ms"] > _SLOWER * layers["torch_ms"])]
    for op, rows in losing.groupby("op"):
        share, worst = 100 * rows["lost"].sum() / total, rows.loc[rows["lost"].idxmax()]
        fix = "Try recipe='int8', and time it on the device, where the backend has other kernels."
        if worst["fallback_ms"] > worst["et_ms"] / 2:
            fix = _FALLBACK_FIXES.get(
                str(op),
                f"It runs outside the delegate: replace {op} with operators that a backend takes.",
            )
        elif worst["precision"] == "quantized" or tables.recipe.base == "fp16":
            fix = "Time it on the device: this machine may lack the instructions that make this precision fast."
        if share >= _WORTH_PCT:
            message = (
                f"{_count(rows, op)} took {rows['et_ms'].sum():.3g} ms on ExecuTorch and "
                f"{rows['torch_ms'].sum():.3g} ms in PyTorch, a loss of {share:.0f}% of the run."
            )
            yield Finding(
                "slower-than-pytorch",
                _severity(share),
                worst["layer"],
                worst["module"],
                message,
                fix,
                share,
            )


def noisy_timing(tables: "Tables") -> Iterator[Finding]:
    trace = tables.measurement.trace
    series = {
        "ExecuTorch": tables.measurement.timings.get("et"),
        "PyTorch": tables.measurement.timings.get("torch"),
    }
    if trace and not tables.summary["estimated"]:
        series["ExecuTorch"] = series["ExecuTorch"] or trace.totals
    spreads = []
    for side, samples in series.items():
        if samples and len(samples) >= _FEWEST_RUNS and (middle := np.median(samples)):
            spreads.append((100 * float(np.ptp(np.percentile(samples, [10, 90])) / middle), side))
    fix = "Close other programs, use threads=1, and raise runs=."
    if spreads and max(spreads)[0] > _NOISY_PCT:
        spread, side = max(spreads)
        message = f"The middle 80% of {side}'s runs spread over {spread:.0f}% of their median."
        yield Finding("noisy-timing", "warning", "", "", message, fix, 0)
    elif 0 < (runs := len(series["ExecuTorch"] or ())) < _FEWEST_RUNS:
        message = f"With {runs} timed run{'s' * (runs > 1)}, the noise cannot be judged."
        yield Finding(
            "noisy-timing", "info", "", "", message, f"Time at least {_FEWEST_RUNS} runs.", 0
        )
