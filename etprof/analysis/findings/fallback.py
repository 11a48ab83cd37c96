"""Findings about work that runs outside any delegate.

A profile shows where a kernel ran. It shows why only where the partitioner logged a reason.
"""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from etprof import delegates
from etprof.analysis import operators
from etprof.analysis.evidence import Evidence
from etprof.analysis.findings.finding import (
    WORTH_PCT,
    Cure,
    Finding,
    costliest,
    has_fixed_scales,
    name_layers,
    run_name,
    share_of_run,
    suggest_recipe,
    time_severity,
)
from etprof.formats.etdump import NATIVE
from etprof.records.places import covers
from etprof.records.program import PORTABLE
from etprof.records.recipe import DEFAULT_BACKEND, FOLD_CONSTANTS

_MAX_FINDINGS = 3
_MAX_KERNELS_NAMED = 4
_CURABLE_PCT = 2  # `optimize` tries a rewrite on layers that take at least this share of the run
_NOTABLE_BYTES = 10 * 1024
# ExecuTorch's own fast kernels for language models. They belong outside the delegate.
_FAST = ("custom_sdpa", "custom_quantized_sdpa", "sdpa_with_kv_cache", "update_cache")


def fallback(evidence: Evidence) -> Iterator[Finding]:
    if delegates_nothing(evidence):
        yield _nothing_delegated(evidence)
    elif _can_judge(evidence) and evidence.measurement.recipe.backend != PORTABLE:
        found = [
            _fallback_of(evidence, op, group)
            for op, group in _outside_kernels(evidence).groupby("op")
            if group["time"].isna().all() or share_of_run(evidence, group["time"]) >= WORTH_PCT
        ]
        has_times = evidence.traced and not evidence.summary["estimated"]
        yield from costliest(found, _MAX_FINDINGS if has_times else None)


def _can_judge(evidence: Evidence) -> bool:
    """Whether there is a trace, or etprof built the program itself but could not time it."""
    is_built_here = evidence.measurement.rewritable is not None
    return evidence.traced or (is_built_here and not evidence.origin)


def delegates_nothing(evidence: Evidence) -> bool:
    """Whether the program has no delegate, though it has matrix operators that need one."""
    if method := evidence.measurement.method:
        steps = [(step.name, step.backend) for step in method.instructions]
    else:
        steps = list(zip(evidence.kernels["name"], evidence.kernels["backend"]))
    if any(backend != PORTABLE for _, backend in steps):
        return False
    if any(delegates.backend_of_operator(name) != PORTABLE for name, _ in steps):
        return False
    return any(operators.category(_kernel_op(name)) == "matrix" for name, _ in steps)


def _nothing_delegated(evidence: Evidence) -> Finding:
    backend = evidence.measurement.recipe.backend
    message = "Nothing is delegated: every operator runs on the runtime's own kernels."
    if backend in (None, PORTABLE):
        fix, recipe = _suggest_delegate(evidence)
        return Finding("fallback", "warning", message, fix, 100, recipe=recipe)

    message += f" It was lowered with backend={backend!r}."
    if reason := next(iter(evidence.measurement.links.refusals.values()), None):
        message += f" The partitioner's first reason: {reason.rstrip('.')}."
    fix = "etprof knows no fix: it cannot tell what the partitioner would accept."
    if dtypes := {call.dtype for call in evidence.calls.values()} & {"bfloat16", "float64"}:
        fix = (
            f"The model computes in {min(dtypes)}. Profile model.float(), with float32 inputs. "
            "There is no recipe for this: the cause is in the model."
        )
    elif layer := _slowest_with_rewrite(evidence):
        fix, recipe = cure(evidence, layer)
        return Finding("fallback", "warning", message, fix, 100, layer, recipe)
    return Finding("fallback", "warning", message, fix, 100)


def _slowest_with_rewrite(evidence: Evidence) -> str:
    layers = evidence.layers.sort_values(f"et_{evidence.unit}", ascending=False)["layer"]
    return next((layer for layer in layers if open_rewrite(evidence, layer)), "")


def _suggest_delegate(evidence: Evidence) -> Cure:
    reader = delegates.reader_for(DEFAULT_BACKEND)
    fix = (
        f"Lower it with {reader.title}: etprof.profile(model, args, backend={DEFAULT_BACKEND!r}) "
        f"does. {reader.lowering_advice}"
    )
    recipe = evidence.recipe
    return Cure(fix, replace(recipe, base=recipe.base or "fp32", backend=DEFAULT_BACKEND))


def _outside_kernels(evidence: Evidence) -> pd.DataFrame:
    """Return the kernels that did a layer's work outside a delegate, with their layer's `op`."""
    layers = evidence.layers.set_index("layer")[["op", "kind"]]
    kernels = evidence.kernels.join(layers, on="layer")
    kernels["time"] = kernels[f"et_{evidence.unit}"]
    kernels["runs"] = kernels["name"].map(_kernel_op).astype(str)
    outside = (kernels["backend"] == PORTABLE) & (kernels["kind"] != "overhead")
    # `constant_work` reports these.
    outside &= ~kernels["layer"].isin(evidence.constant_layers["layer"])
    return kernels[outside & ~kernels["runs"].str.startswith(_FAST)]


def _fallback_of(evidence: Evidence, op: str, kernels: pd.DataFrame) -> Finding:
    """Build the finding for one operator, from its `kernels` that ran outside the delegate."""
    times = kernels["time"]
    worst = kernels[kernels["layer"] == _layer_to_name(evidence, kernels)].iloc[0]
    layer, subject = "", f"{op} ×{len(kernels)}" if len(kernels) > 1 else op
    if worst["kind"] == "layer":
        layer, subject = worst["layer"], name_layers(kernels["layer"].drop_duplicates(), op)

    share = share_of_run(evidence, times)
    spent, severity = f"{share:.0f}% of {run_name(evidence)}", time_severity(share)
    if times.isna().all():
        spent, severity = "an unknown time", "warning"

    names = ", ".join(times.groupby(kernels["runs"]).sum().nlargest(_MAX_KERNELS_NAMED).index)
    readers = map(delegates.reader_for, set(evidence.kernels["backend"]))
    is_library = any(each.namespace for each in readers) and "partitions" not in evidence.summary
    place = "on portable kernels" if is_library else "outside the delegate"
    message = f"{subject} spent {spent} {place}"
    if not evidence.traced:
        message = f"{subject} will run {place}"
    message += "." if names == op else f", in {names}."
    if reason := _stated_reason(evidence, worst["layer"]):
        message += (
            f" The reason: {reason}." if is_library else f" The partitioner's reason: {reason}."
        )
    fix, recipe = cure(evidence, worst["layer"])
    finding = Finding("fallback", severity, message, fix, share, layer, recipe)
    return finding.naming(kernels["layer"])


def _layer_to_name(evidence: Evidence, kernels: pd.DataFrame) -> str:
    """Return the slowest layer, preferring those a rewrite can fix if they take enough time."""
    times = kernels.groupby("layer")["time"].sum()
    curable = times[[bool(open_rewrite(evidence, layer)) for layer in times.index]]
    if share_of_run(evidence, curable) >= _CURABLE_PCT:
        return curable.idxmax()
    return times.idxmax()


def _stated_reason(evidence: Evidence, layer: str) -> str:
    refusals = evidence.measurement.links.refusals
    calls = [layer, *evidence.attribution.groups.get(layer, ())]
    return next((refusals[call].rstrip(".") for call in calls if call in refusals), "")


def cure(evidence: Evidence, layer: str) -> Cure:
    """Return the advice, and any recipe, for a layer that runs outside the delegate."""
    row, recipe = evidence.layers.set_index("layer").loc[layer], evidence.measurement.recipe
    rewrite = open_rewrite(evidence, layer)
    if layer in evidence.calls and evidence.calls[layer].constant:
        if rewrite == FOLD_CONSTANTS:
            advice = "Compute it once, when the program is built: {}."
            return suggest_recipe(
                evidence, advice + _file_growth_for(evidence, layer), rewrites=[rewrite]
            )
        return Cure(
            "This layer does not depend on the inputs. Compute its result once, and keep it in a "
            f"buffer. There is no recipe for this: the rewrite {FOLD_CONSTANTS} is not known to "
            "apply to it."
        )
    if row["op"].startswith(_FAST):
        return Cure("Leave it: this is ExecuTorch's own fast kernel.")
    if evidence.summary["estimated"] and recipe.keeps(row["module"], layer):
        return Cure("The NPU takes only integers. To move it there, take it out of keep_float.")
    if has_fixed_scales(evidence) and recipe.keeps(row["module"], layer):
        return Cure("The recipe's keep_float leaves it there on purpose.")
    if covers(recipe.keep_portable, row["module"], layer):
        return Cure("The recipe's keep_portable leaves it there on purpose.")
    backends = set(evidence.kernels["backend"]) - {PORTABLE}
    if not backends and recipe.backend in (None, PORTABLE):
        fix, delegated = _suggest_delegate(evidence)
        return Cure(f"Nothing is delegated, so it may have had no partitioner. {fix}", delegated)

    for reader in map(delegates.reader_for, sorted(backends) or [recipe.backend]):
        if rewrite in reader.rewrites:
            return _suggest_rewrite(evidence, layer, reader.rewrites[rewrite])
        # If etprof built the program, it already knows which rewrites apply. Otherwise, guess.
        known = reader.likely_rewrite(row["op"], set(evidence.layers["op"]))
        if known and evidence.measurement.rewritable is None:
            advice = (
                f"{reader.rewrites[known]} If that is the cause here, the rewrite {known} fixes "
                "it. A rewrite needs the model, so it was not tried on this program: profile the "
                "model itself, with {}."
            )
            return suggest_recipe(evidence, advice, rewrites=[known])
    # An NPU takes only quantized layers, and a rewritten one stays in float.
    if rewrite and not has_fixed_scales(evidence):
        return _suggest_rewrite(
            evidence, layer, f"The rewrite {rewrite} expresses it with other operators."
        )
    if row["backend"] == "mixed":
        return Cure(f"etprof knows no fix. The rest of this {row['op']} is delegated already.")
    if _stated_reason(evidence, layer):
        return Cure("etprof knows no fix, other than changing what the stated reason names.")
    return Cure(f"etprof knows no fix: none of its rewrites changes this {row['op']}.")


def open_rewrite(evidence: Evidence, layer: str) -> str:
    """Return the rewrite that applies to the layer and is not in the recipe yet, or ""."""
    rewrite = (evidence.measurement.rewritable or {}).get(layer, "")
    return "" if rewrite in evidence.measurement.recipe.rewrites else rewrite


def _suggest_rewrite(evidence: Evidence, layer: str, explanation: str) -> Cure:
    """Offer the layer's rewrite, unless it was tried and the layer stayed outside the delegate."""
    rewrite, check = open_rewrite(evidence, layer), evidence.measurement.rewrite_checks.get(layer)
    if check is None:
        advice = f"{explanation} Use {{}}. It was not tried on this layer."
    elif check.frees:
        advice = (
            f"{explanation} Use {{}}. The delegate took this layer when it was tried with the "
            "rewrite."
        )
    else:
        return Cure(
            f"etprof knows no fix. It tried the rewrite {rewrite} on this layer, and most of the "
            "work stayed outside the delegate."
        )
    return suggest_recipe(evidence, advice + _file_growth_for(evidence, layer), rewrites=[rewrite])


def _file_growth_for(evidence: Evidence, layer: str) -> str:
    check = evidence.measurement.rewrite_checks.get(layer)
    return f" {file_growth(check.added_bytes)}".rstrip() if check else ""


def file_growth(added_bytes: int) -> str:
    """Return a sentence on how much folding grows the file, or "" if the growth is negligible."""
    if added_bytes < _NOTABLE_BYTES:
        return ""
    return (
        f"With {FOLD_CONSTANTS} the file grows: it stores {added_bytes / 2**20:,.2f} MiB more, "
        "counted before any quantization."
    )


def _kernel_op(name: str) -> str:
    return operators.short_name(name.replace(NATIVE, "aten::"))
