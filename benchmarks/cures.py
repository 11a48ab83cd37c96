"""Applies every recipe that the zoo's findings offer, and prints the promised and measured gains.

Usage: cures.py [NAME ...]. With names, only the models whose name holds one are done. The exit
status is 1 if a recipe gains nothing, or if a finding knows no cure where `optimize` finds one.
"""

import math
import sys

import torch
from zoo import MODELS, settled

import etprof

HEADER = "| Model | Recipe | Finding | Promised | Measured | Gains |\n|---|---|---|---|---|---|"
RUNS = 20
# These findings promise to quantize more of the model, and not an SQNR or a time.
COVERAGE = ("left-in-float", "float-weights")
ACCURACY = (
    *("low-accuracy", "backend-mismatch", "non-finite", "quantized-mask"),
    *("shared-observer", "outlier-range", "uneven-channels"),
)


def accuracy_gain(found, before, after):
    """Like the next two, it gives the promise, the measurement, and whether that is a gain."""
    promised = "not tried"
    if not math.isnan(found.expected_sqnr_db):
        promised = f"{found.expected_sqnr_db:.1f} dB, simulated"
    old_db, new_db = before.weakest.sqnr_db, after.weakest.sqnr_db
    return promised, f"{old_db:.1f} to {new_db:.1f} dB", new_db > old_db


def coverage_gain(found, before, after):
    key, unit = "pte_bytes", "the .pte"
    if found.code == "left-in-float":
        key, unit = "quantized_macs_pct", "the MACs"
    old, new = before.summary[key], after.summary[key]
    gains = new < old if key == "pte_bytes" else new > old
    return f"{found.cost:.0f}% of {unit}", f"{key} {old:,.0f} to {new:,.0f}", gains


def speed_gain(found, before, after):
    old_ms, new_ms = before.summary["et_ms"], after.summary["et_ms"]
    measured = f"{old_ms:.3f} to {new_ms:.3f} ms, {100 * (1 - new_ms / old_ms):.0f}% less"
    return f"{found.cost:.0f}% of the run at stake", measured, new_ms < old_ms


def apply_recipes(model, inputs, profile):
    """For each finding with a recipe: its name, the promise, the measurement and the verdict."""
    offering = profile.findings.dropna(subset="recipe")
    is_about_speed = ~offering["code"].isin([*ACCURACY, *COVERAGE])
    # One comparison interleaves the runs of all the recipes for speed with the original's.
    timed = {each.code: each for each in (profile.recipe, *offering["recipe"][is_about_speed])}
    if len(timed) > 1:
        comparison = etprof.compare(model, **inputs, recipes=timed, runs=RUNS, errors=False)
    profiles = {}  # by code, since findings can share a recipe
    for found in offering.itertuples():
        name, code = f"`{found.code}` at `{found.layer}`", found.recipe.code
        try:
            if code == profile.recipe.code:
                yield name, "", "The recipe changes nothing", False
            elif is_about_speed[found.Index]:
                yield name, *speed_gain(found, comparison[profile.recipe.code], comparison[code])
            else:
                if code not in profiles:
                    profiles[code] = etprof.profile(model, **inputs, recipe=found.recipe, runs=1)
                gain = accuracy_gain if found.code in ACCURACY else coverage_gain
                yield name, *gain(found, profile, profiles[code])
        except etprof.EtprofError as error:
            yield name, "", f"{error.stage} failed", False


def missed_cures(model, inputs, profile):
    """The fallbacks with no recipe, of which `optimize` nevertheless removes half the time."""
    findings = profile.findings
    uncured = findings[(findings["code"] == "fallback") & findings["recipe"].isna()]
    if uncured.empty or not profile.measurement.rewritable:
        return  # without a rewrite that applies, `optimize` has nothing to try
    best = etprof.optimize(model, **inputs, runs=RUNS)
    if not best.recipe.rewrites:
        return
    for found in uncured.itertuples():
        old_ms, new_ms = (fallback_ms(each, found.layers) for each in (profile, best))
        if new_ms < old_ms / 2:
            measured = f"{old_ms:.3f} to {new_ms:.3f} ms with {', '.join(best.recipe.rewrites)}"
            yield f"`fallback` at `{found.layer}`", "no cure", measured, False


def fallback_ms(profile, layers):
    return profile.layers.loc[profile.layers["layer"].isin(layers), "fallback_ms"].sum()


def rows(name, recipe):
    torch.manual_seed(0)
    make, make_inputs = MODELS[name]
    model, inputs = settled(make(), make_inputs), make_inputs()
    inputs["calibration"] = [next(iter(make_inputs().values())) for _ in range(4)]
    try:
        profile = etprof.profile(model, **inputs, recipe=recipe, runs=RUNS)
    except etprof.EtprofError as error:  # zoo.md lists these
        print(f"| {name} | {recipe} | | | {error.stage} failed | |", flush=True)
        return
    yield from apply_recipes(model, inputs, profile)
    if recipe == "fp32":
        yield from missed_cures(model, inputs, profile)


def main(wanted):
    names = [name for name in MODELS if not wanted or any(word in name for word in wanted)]
    if not names:
        return f"No model of the zoo has {' or '.join(wanted)} in its name."
    print(HEADER)
    verdicts = []
    for name in names:
        for recipe in ("fp32", "int8"):
            for *cells, gains in rows(name, recipe):
                verdicts.append(gains)
                line = " | ".join([name, recipe, *cells, "yes" if gains else "NO"])
                print(f"| {line} |", flush=True)
    print(f"\n{sum(verdicts)} of {len(verdicts)} hold.")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
