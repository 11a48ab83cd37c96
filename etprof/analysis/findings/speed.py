"""Findings about time."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from etprof.analysis import operators
from etprof.analysis.evidence import Evidence
from etprof.analysis.findings.finding import Finding, costliest, recipe_code
from etprof.analysis.layers import UNACCOUNTED
from etprof.analysis.words import count
from etprof.records.program import PORTABLE
from etprof.records.recipe import DEFAULT_BACKEND

_WORTH_PCT, _LARGE_PCT = 5, 15  # of the traced run
_CONVERSION_PCT = 10
_SLOWER = 1.2
_NOISY_PCT, _FEWEST_RUNS = 30, 5
_MOST = 3  # findings of one code
_FALLBACK_FIXES = {
    "scaled_dot_product_attention": (
        "Write the attention out as matmul and softmax; for a transformers model, load it with "
        "attn_implementation='eager'."
    )
}


def _share(evidence: Evidence, times: pd.Series) -> float:
    """The percentage of the traced run that `times` add up to."""
    whole = evidence.layers[f"et_{evidence.unit}"].sum()
    return 100 * times.sum() / whole if whole else 0.0


def _severity(share: float) -> str:
    return "warning" if share >= _LARGE_PCT else "info"


def _name_layers(layers: pd.Series, op: str) -> str:
    return f"{len(layers)} {op} layers" if len(layers) > 1 else layers.iloc[0]


def fallback(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.traced:
        return
    layers = evidence.layers.set_index("layer")
    if evidence.measurement.recipe.backend == PORTABLE:
        if layers["category"].eq("matrix").any():
            message = (
                "Nothing is delegated: every layer runs on the runtime's own kernels, which are "
                "not built for speed."
            )
            yield Finding("fallback", "info", message, f"Use backend={DEFAULT_BACKEND!r}.", 100)
        return

    kernels = evidence.kernels.join(layers[["op", "kind", "fused"]], on="layer")
    kernels["time"] = kernels[f"et_{evidence.unit}"]
    outside = kernels[(kernels["backend"] == PORTABLE) & (kernels["kind"] != "overhead")]
    found = [
        _fallback_of(evidence, op, group)
        for op, group in outside.groupby("op")
        if group["time"].isna().all() or _share(evidence, group["time"]) >= _WORTH_PCT
    ]
    # An estimate has no times to choose the worst by.
    yield from costliest(found, None if evidence.summary["estimated"] else _MOST)


def _fallback_of(evidence: Evidence, op: str, kernels: pd.DataFrame) -> Finding:
    """`kernels` are those that ran outside the delegate for the layers of one operator."""
    times = kernels["time"]
    worst = kernels[kernels["layer"] == times.groupby(kernels["layer"]).sum().idxmax()].iloc[0]
    layer, subject = "", op
    if worst["kind"] == "layer":
        layer, subject = worst["layer"], _name_layers(kernels["layer"].drop_duplicates(), op)

    share = _share(evidence, times)
    spent, severity = f"{share:.0f}% of the run", _severity(share)
    if times.isna().all():
        spent, severity = "an unknown time", "warning"

    by_kernel = times.groupby(kernels["name"].map(_kernel_op)).sum()
    names = ", ".join(by_kernel.nlargest(4).index)
    refusals = evidence.measurement.links.refusals
    stated = [refusals[call] for call in (worst["layer"], *worst["fused"]) if call in refusals]
    reason = f"The partitioner did not take {names}."
    if stated:
        reason = f"The partitioner's reason: {stated[0].rstrip('.')}. It ran as {names}."

    message = f"{subject} spent {spent} outside the delegate. {reason}"
    fix = f"Replace {op} with operators that the backend takes, or move it out of the model."
    return Finding("fallback", severity, message, _FALLBACK_FIXES.get(op, fix), share, layer)


def _kernel_op(name: str) -> str:
    return operators.short_name(name.replace("native_call_", "aten::"))


def conversion_overhead(evidence: Evidence) -> Iterator[Finding]:
    layers = evidence.layers
    added = layers[(layers["kind"] == "overhead") & (layers["layer"] != UNACCOUNTED)]
    for transposes, rows in added.groupby(added["op"] == "transpose"):
        times = rows[f"et_{evidence.unit}"]
        share = _share(evidence, times)
        if share < _CONVERSION_PCT:
            continue
        extent = f"{share:.0f}% of the run, in {len(rows)} kernels"
        if transposes:
            message = (
                f"Layout transposes: {extent}. Convolutions run channels-last, so each input, "
                "output or other operator between them forces one"
            )
            fix = (
                f"Take channels_last input, with recipe={recipe_code(evidence, channels_last=True)}"
                ", and avoid reshapes and fallback operators between convolutions."
            )
        else:
            message = (
                f"Quantizing and dequantizing: {extent}. Each change between a float and an "
                "integer layer forces one"
            )
            fix = (
                "Keep whole blocks in one precision, or use recipe='fp32' if little work lies "
                "between the conversions."
            )
        near = times.groupby(rows["near"]).sum().idxmax()
        message += f"; the costliest is at {near}." if near else "."
        yield Finding("conversion-overhead", _severity(share), message, fix, share, near)


def slower_than_pytorch(evidence: Evidence) -> Iterator[Finding]:
    """A layer loses beyond noise if its quick runs are slower than PyTorch's slow ones."""
    if not (evidence.traced and evidence.untraced):
        return
    layers = evidence.layers
    quick = layers["layer"].map(evidence.kernels.groupby("layer")["p10_ms"].sum())
    slow = layers["layer"].map(evidence.torch_ops.groupby("layer")["p90_ms"].sum())
    losing = layers[(quick > slow) & (layers["et_ms"] > _SLOWER * layers["torch_ms"])]
    for op, rows in losing.groupby("op"):
        lost = rows["et_ms"] - rows["torch_ms"]
        share, worst = _share(evidence, lost), rows.loc[lost.idxmax()]
        if share < _WORTH_PCT:
            continue
        message = (
            f"{_name_layers(rows['layer'], op)} took {rows['et_ms'].sum():.3g} ms on ExecuTorch "
            f"and {rows['torch_ms'].sum():.3g} ms in PyTorch, a loss of {share:.0f}% of the run."
        )
        fix = "Try recipe='int8', and time it on the device, where the backend has other kernels."
        if worst["fallback_ms"] > worst["et_ms"] / 2:
            fix = f"It runs outside the delegate: replace {op} with operators that a backend takes."
            fix = _FALLBACK_FIXES.get(op, fix)
        elif worst["precision"] == "quantized" or evidence.recipe.base == "fp16":
            fix = (
                "Time it on the device: this machine may lack the instructions that make this "
                "precision fast."
            )
        yield Finding("slower-than-pytorch", _severity(share), message, fix, share, worst["layer"])


def noisy_timing(evidence: Evidence) -> Iterator[Finding]:
    trace, timings = evidence.measurement.trace, evidence.measurement.timings
    runs = timings.get("et", ())
    if not runs and trace and not evidence.summary["estimated"]:
        runs = trace.totals
    spreads = {"ExecuTorch": _spread_pct(runs), "PyTorch": _spread_pct(timings.get("torch", ()))}
    side, spread = max(spreads.items(), key=lambda each: each[1])
    if spread > _NOISY_PCT:
        message = f"The middle 80% of {side}'s runs spread over {spread:.0f}% of their median."
        fix = "Close other programs, use threads=1, and raise runs=."
        yield Finding("noisy-timing", "warning", message, fix)
    elif 0 < len(runs) < _FEWEST_RUNS:
        message = f"With {count(len(runs), 'timed run')}, the noise cannot be judged."
        yield Finding("noisy-timing", "info", message, f"Time at least {_FEWEST_RUNS} runs.")


def _spread_pct(samples: tuple[float, ...]) -> float:
    """How wide the middle 80% of the samples are, against their median; 0 if too few tell."""
    if len(samples) < _FEWEST_RUNS:
        return 0.0
    low, middle, high = np.percentile(samples, [10, 50, 90])
    return 100 * (high - low) / middle if middle > 0 else 0.0
