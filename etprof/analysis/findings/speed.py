"""Findings about time."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from etprof.analysis.evidence import Evidence
from etprof.analysis.findings import fallback
from etprof.analysis.findings.finding import (
    WORTH_PCT,
    Finding,
    costliest,
    name_layers,
    recipe_code,
    share_of_run,
    time_severity,
)
from etprof.analysis.words import count, listed

_CONVERSION_PCT = 10
_SLOWER = 1.2
_NOISY_PCT, _FEWEST_RUNS = 30, 5
_MOST = 3  # findings of one code


def conversion_overhead(evidence: Evidence) -> Iterator[Finding]:
    added = evidence.layers[evidence.layers["kind"] == "overhead"]
    kinds = {
        "Layout transposes take": (["transpose"], _fewer_transposes),
        "Quantizing and dequantizing take": (["quantize", "dequantize"], _fewer_conversions),
        "Conversions between float16 and float32 take": (["convert"], _fewer_conversions),
    }
    for subject, (ops, advise) in kinds.items():
        rows = added[added["op"].isin(ops)]
        times = rows[f"et_{evidence.unit}"]
        share = share_of_run(evidence, times)
        if share < _CONVERSION_PCT:
            continue
        message = f"{subject} {share:.0f}% of the run, in {count(len(rows), 'kernel')}."
        if near := times.groupby(rows["near"]).sum().idxmax():
            message += f" The costliest are at {near}."
        fix = advise(evidence, rows["near"])
        yield Finding("conversion-overhead", time_severity(share), message, fix, share, near)


def _fewer_transposes(evidence: Evidence, near: pd.Series) -> str:
    fix = (
        "Convolutions and pooling run channels-last, so each change to the usual layout and back "
        "costs a transpose. Avoid reshapes, and operators outside the delegate, between them."
    )
    calls, recipe = evidence.calls, evidence.measurement.recipe
    at_input = any(layer in calls and not calls[layer].inputs for layer in near)
    if at_input and recipe.base and not recipe.options.get("channels_last"):
        fix += f" To save the input's, use recipe={recipe_code(evidence, channels_last=True)}."
    return fix


def _fewer_conversions(evidence: Evidence, near: pd.Series) -> str:
    return (
        "Each change of number format between layers costs one. See whether the recipe pays: "
        f"etprof.compare(model, args, recipes=['fp32', {recipe_code(evidence)}])."
    )


def slower_than_pytorch(evidence: Evidence) -> list[Finding]:
    """A layer loses beyond noise if its quick runs are slower than PyTorch's slow ones."""
    if not (evidence.traced and evidence.untraced) or fallback.delegates_nothing(evidence):
        return []
    layers = evidence.layers
    quick = layers["layer"].map(evidence.kernels.groupby("layer")["p10_ms"].sum())
    slow = layers["layer"].map(evidence.torch_ops.groupby("layer")["p90_ms"].sum())
    losing = layers[(quick > slow) & (layers["et_ms"] > _SLOWER * layers["torch_ms"])]
    found = []
    for op, rows in losing.groupby("op"):
        lost = rows["et_ms"] - rows["torch_ms"]
        share, worst = share_of_run(evidence, lost), rows.loc[lost.idxmax()]
        if share < WORTH_PCT:
            continue
        message = (
            f"{name_layers(rows['layer'], op)} took {rows['et_ms'].sum():.3g} ms on ExecuTorch "
            f"and {rows['torch_ms'].sum():.3g} ms in PyTorch, a loss of {share:.0f}% of the run."
        )
        fix = "Time it on the device before you change it: each CPU gets other kernels."
        if worst["fallback_ms"] > worst["et_ms"] / 2:
            message += " Most of that time is outside the delegate."
            fix = fallback.cure(evidence, worst["layer"])
        severity = time_severity(share)
        found.append(Finding("slower-than-pytorch", severity, message, fix, share, worst["layer"]))
    return costliest(found, _MOST)


def noisy_timing(evidence: Evidence) -> Iterator[Finding]:
    trace, timings = evidence.measurement.trace, evidence.measurement.timings
    runs = timings.get("et", ())
    if not runs and trace and not evidence.summary["estimated"]:
        runs = trace.totals
    spreads = {"ExecuTorch": _spread_pct(runs), "PyTorch": _spread_pct(timings.get("torch", ()))}
    side, spread = max(spreads.items(), key=lambda each: each[1])
    more_runs = "raise runs=" if evidence.untraced else "record more runs in the dump"
    if spread > _NOISY_PCT:
        message = f"The middle 80% of {side}'s runs spread over {spread:.0f}% of their median."
        steps = ["Close other programs", "raise runs=" if side == "PyTorch" else more_runs]
        if (evidence.summary["threads"] or 1) > 1:
            steps.append("use threads=1")
        yield Finding("noisy-timing", "warning", message, f"{listed(steps)}.")
    elif 0 < len(runs) < _FEWEST_RUNS:
        message = f"With {count(len(runs), 'timed run')}, the noise cannot be judged."
        fix = f"It takes {_FEWEST_RUNS}: {more_runs}."
        yield Finding("noisy-timing", "info", message, fix)


def _spread_pct(samples: tuple[float, ...]) -> float:
    """How wide the middle 80% of the samples are, against their median; 0 if too few tell."""
    if len(samples) < _FEWEST_RUNS:
        return 0.0
    low, middle, high = np.percentile(samples, [10, 50, 90])
    return 100 * (high - low) / middle if middle > 0 else 0.0
