"""Findings about time."""

from collections.abc import Iterator

import numpy as np

from etprof.analysis import clocks
from etprof.analysis.evidence import Evidence
from etprof.analysis.findings import fallback
from etprof.analysis.findings.finding import (
    WORTH_PCT,
    Cure,
    Finding,
    costliest,
    name_layers,
    run_name,
    share_of_run,
    suggest_recipe,
    time_severity,
)
from etprof.analysis.intervals import FEWEST_RUNS
from etprof.analysis.words import count, listed, milliseconds
from etprof.records.measurement import DEVICE, ESTIMATE, HOST, REMOTE, Samples
from etprof.records.program import PORTABLE
from etprof.records.recipe import DEFAULT_BACKEND

_CONVERSION_PCT = 10
_SLOWER_FACTOR = 1.2
_NOISY_PCT = 30
_SLOWDOWN_FACTOR, _MIN_RUNS_PER_THIRD = 1.1, 3
_WARMER_CELSIUS, _HOT_CELSIUS = 2, 75
_MAX_FINDINGS = 3  # the most findings that one rule reports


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
        message = (
            f"{subject} {share:.0f}% of {run_name(evidence)}, in {count(len(rows), 'kernel')}."
        )
        if near := times.groupby(rows["near"]).sum().idxmax():
            message += f" The costliest are at {near}."
        fix, recipe = advise(evidence)
        severity = time_severity(share)
        yield Finding("conversion-overhead", severity, message, fix, share, near, recipe)


def _fewer_transposes(evidence: Evidence) -> Cure:
    """Offer channels_last only if it was tried: some operators fail with it, or go wrong."""
    fix = (
        "Convolutions and pooling run channels-last, so each change to the usual layout and back "
        "costs a transpose. Avoid reshapes, and operators outside the delegate, between them."
    )
    if not could_gain_from_channels_last(evidence):
        return Cure(fix)
    check = evidence.measurement.layout_check
    if check is None:
        return Cure(
            f"{fix} The recipe option channels_last can avoid the transpose at the input. There is "
            "no recipe for this: it was not tried on this model, and some operators fail or go "
            "wrong with it."
        )
    if check.failure:
        return Cure(f"{fix} etprof tried inputs in that layout, but {check.failure}.")
    outcome = "estimated to be " if evidence.summary["estimated"] else ""
    advice = (
        f"{fix} To avoid the transpose at the input, use {{}}. When that was tried, the program "
        f"was as accurate, and {outcome}{check.speedup:.2f}× as fast."
    )
    return suggest_recipe(evidence, advice, options={"channels_last": True})


def could_gain_from_channels_last(evidence: Evidence) -> bool:
    """Whether transposes are reported, and those beside an input are worth another build."""
    method, recipe = evidence.measurement.method, evidence.measurement.recipe
    has_image = method and any(len(value.shape or ()) == 4 for value in method.inputs)
    if not has_image or not recipe.base or recipe.options.get("channels_last"):
        return False
    layers = evidence.layers
    transposes = layers[layers["kind"].eq("overhead") & layers["op"].eq("transpose")]
    times = transposes[f"et_{evidence.unit}"]
    first_layers = [call.id for call in evidence.calls.values() if not call.inputs]
    at_input = times[transposes["near"].isin(first_layers)]
    is_reported = share_of_run(evidence, times) >= _CONVERSION_PCT
    return is_reported and share_of_run(evidence, at_input) >= WORTH_PCT


def _fewer_conversions(evidence: Evidence) -> Cure:
    # Other backends may not run fp32, so do not advise a comparison with it.
    if set(evidence.kernels["backend"]) - {PORTABLE, DEFAULT_BACKEND}:
        return Cure(
            "Each change of number format needs a conversion: at the model's inputs and outputs, "
            "and around each layer that stays in float."
        )
    return Cure(
        "Each change of number format between layers needs a conversion. To see whether the "
        "recipe is still faster than fp32, run "
        f"etprof.compare(model, args, recipes=['fp32', {evidence.recipe.code}])."
    )


def constant_work(evidence: Evidence) -> Iterator[Finding]:
    rows = evidence.constant_layers
    times = rows[f"et_{evidence.unit}"]
    share = share_of_run(evidence, times)
    if share < WORTH_PCT:
        return
    worst = rows["layer"][times.idxmax()]
    message = f"{worst} does not depend on the inputs, yet it is computed on every run."
    if len(rows) > 1:
        message += f" With {count(len(rows) - 1, 'more such layer')}, it"
    else:
        message += " It"
    message += f" takes {share:.0f}% of {run_name(evidence)}."
    fix, recipe = fallback.cure(evidence, worst)
    finding = Finding("constant-work", time_severity(share), message, fix, share, worst, recipe)
    yield finding.naming(rows["layer"])


def slower_than_pytorch(evidence: Evidence) -> list[Finding]:
    """Report layers whose fast runs on ExecuTorch are slower than their slow runs in PyTorch."""
    is_comparable = evidence.traced and clocks.beside_pytorch(evidence.measurement)
    if not is_comparable or fallback.delegates_nothing(evidence):
        return []
    layers = evidence.layers
    quick = layers["layer"].map(evidence.kernels.groupby("layer")["p10_ms"].sum())
    slow = layers["layer"].map(evidence.torch_ops.groupby("layer")["p90_ms"].sum())
    losing = layers[(quick > slow) & (layers["et_ms"] > _SLOWER_FACTOR * layers["torch_ms"])]
    found = []
    for op, rows in losing.groupby("op"):
        lost = rows["et_ms"] - rows["torch_ms"]
        share, worst = share_of_run(evidence, lost), rows.loc[lost.idxmax()]
        if share < WORTH_PCT:
            continue
        et_time, torch_time = map(milliseconds, rows[["et_ms", "torch_ms"]].sum())
        message = (
            f"{name_layers(rows['layer'], op)} took {et_time} on ExecuTorch "
            f"and {torch_time} in PyTorch, a loss of {share:.0f}% of the run."
        )
        cure = Cure(
            "Time it on the device before you change it: kernels differ between CPUs. There is no "
            "recipe for this: the time is in the delegate's own kernels."
        )
        if worst["fallback_ms"] > worst["et_ms"] / 2:
            message += " Most of that time is outside the delegate."
            cure = fallback.cure(evidence, worst["layer"])
        severity, layer = time_severity(share), worst["layer"]
        fix, recipe = cure
        finding = Finding("slower-than-pytorch", severity, message, fix, share, layer, recipe)
        found.append(finding.naming(rows["layer"]))
    return costliest(found, _MAX_FINDINGS)


def _whole_runs(evidence: Evidence) -> Samples:
    """Return the run times in order. Estimates have none, and an emulator's are not meaningful."""
    trace, summary = evidence.measurement.trace, evidence.summary
    if summary["estimated"] or summary["emulated"]:
        return ()
    return evidence.measurement.timings.get("et") or (trace.totals if trace else ())


def heating(evidence: Evidence) -> Iterator[Finding]:
    """Report a lasting slowdown: even the fast runs at the end are slower than the first runs."""
    runs, environment = _whole_runs(evidence), evidence.environment
    third = len(runs) // 3
    if evidence.origin not in (HOST, REMOTE) or third < _MIN_RUNS_PER_THIRD:
        return
    first, last = np.median(runs[:third]), np.median(runs[-third:])
    if not np.percentile(runs[-third:], 10) > _SLOWDOWN_FACTOR * first > 0:
        return
    pct = 100 * float(last / first - 1)
    message = f"The last third of the runs took {pct:.0f}% longer than the first"
    start, end = environment.get("start_celsius"), environment.get("end_celsius")
    if isinstance(start, float) and isinstance(end, float):
        if end - start < _WARMER_CELSIUS and end < _HOT_CELSIUS:
            return
        message += f", while the processor went from {start:.0f} °C to {end:.0f} °C."
    elif evidence.origin == REMOTE:
        message += ". Heat can do that, but the device's temperature could not be read."
    else:
        return
    fix = (
        "The median mixes the two speeds. To measure a short burst, let the device cool and lower "
        "runs=. To measure the sustained speed, raise runs=."
    )
    yield Finding("heating", "warning", message, fix, pct)


def noisy_timing(evidence: Evidence) -> Iterator[Finding]:
    runs = _whole_runs(evidence)
    spreads = {"ExecuTorch": _spread_pct(runs)}
    if evidence.origin not in (REMOTE, ESTIMATE):  # no view compares those with PyTorch's runs
        spreads["PyTorch"] = _spread_pct(evidence.measurement.timings.get("torch", ()))
    side, spread = max(spreads.items(), key=lambda each: each[1])
    more_runs = "record more runs in the dump" if evidence.origin == DEVICE else "raise runs="
    if spread > _NOISY_PCT:
        message = f"The middle 80% of {side}'s runs spread over {spread:.0f}% of their median."
        steps = ["Close other programs", "raise runs=" if side == "PyTorch" else more_runs]
        if (evidence.summary["threads"] or 1) > 1:
            steps.append("use threads=1")
        yield Finding("noisy-timing", "warning", message, f"{listed(steps)}.")
    elif 0 < len(runs) < FEWEST_RUNS:
        message = f"With {count(len(runs), 'timed run')}, the noise cannot be judged."
        fix = f"At least {FEWEST_RUNS} runs are needed: {more_runs}."
        yield Finding("noisy-timing", "info", message, fix)


def _spread_pct(samples: tuple[float, ...]) -> float:
    """Return the 10th-90th percentile range as a percentage of the median (0 if too few runs)."""
    if len(samples) < FEWEST_RUNS:
        return 0.0
    low, middle, high = np.percentile(samples, [10, 50, 90])
    return 100 * (high - low) / middle if middle > 0 else 0.0
