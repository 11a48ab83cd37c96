"""Proposes recipes that give each layer the cheapest number format that the goal allows."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

from etprof.analysis import words
from etprof.analysis.attribution import calls
from etprof.errors import EtprofError, stage
from etprof.lowering.built_program import Built
from etprof.records.goal import MEMORY, SIZE, SQNR, TIME
from etprof.records.measurement import Trial
from etprof.records.number_format import FORMATS, Format
from etprof.records.recipe import DYNAMIC_INT8, FLOAT32, Recipe
from etprof.search import chooser, data
from etprof.search import goal as goals
from etprof.search.candidates import Candidate, Search
from etprof.search.chooser import Assignment, Options
from etprof.search.layer_formats import corrections, costs
from etprof.search.layer_formats import groups as grouping
from etprof.search.layer_formats.corrections import Simulated

# The formats that a layer can take, with their names in `trials`. Of two that cost the same, the
# earlier is preferred.
_TITLES = {
    DYNAMIC_INT8: "dynamic int8",
    "int8": "static int8",
    "16a8w": "16-bit activations",
    "8da4w": "4-bit weights",
}
_HALF = "fp16"
_LEAST_SHARE = 0.1  # a kind of layer is ignored below this share of the time or of the weights
_LEAST_TIME_GAIN = 0.05  # a mix of formats is built only if its layers' times promise this
_ATTEMPTS = 3
_STRICTER = 1.4  # how much the simulation's margin grows each time that the runtime misses a limit


def try_formats(search: Search, cost: str) -> None:
    """Try the formats that lower `cost`: TIME, SIZE or MEMORY."""
    plain = search.without_formats()
    formats = _formats_to_try(search, plain, cost)
    half = replace(plain, base=_HALF, corrections=())
    if formats:
        try:
            with stage("Simulating quantization", ""):
                simulate = partial(corrections.simulate, search, plain, formats, cost)
                if cost == TIME:
                    is_needed = search.can_build(half) and not search.find(half)
                    simulated = search.build_during(simulate, [half] if is_needed else [])
                    _try_for_time(search, simulated, formats)
                else:
                    _try_for_bytes(search, simulate(), formats, cost)
        except EtprofError as error:
            reason = search.describe_failure(error)
            failed = Trial((), math.nan, math.nan, change="a format for each layer", reason=reason)
            search.record(replace(plain, base=formats[0].name), replace(failed, unmeasured=True))
    _try_half(search, half, cost)


def _formats_to_try(search: Search, plain: Recipe, cost: str) -> list[Format]:
    found = []
    for name, title in _TITLES.items():
        recipe = replace(plain, base=name)
        if search.can_build(recipe) and _has_data_for(search, title, recipe):
            found.append(FORMATS[name])
    if not search.blueprint.backend.mixes_formats:
        return found[:1]
    # A Linear is as small in dynamic int8 as in static int8, and is more accurate.
    layers = calls.calls_of(search.blueprint.subject.nodes)
    convolutions = sum(call.weight_bytes for call in layers if call.op.startswith("conv"))
    has_convolutions = convolutions > _LEAST_SHARE * sum(call.weight_bytes for call in layers)
    is_enough = cost == SIZE and not has_convolutions and FORMATS[DYNAMIC_INT8] in found
    return [each for each in found if each.is_dynamic] if is_enough else found


def _has_data_for(search: Search, title: str, recipe: Recipe) -> bool:
    """Return whether there is real data for `recipe`. If not, record why it was not tried."""
    if not data.lacks_real_data(recipe, search.workload):
        return True
    reason = f"Not tried: {data.BLANK_DATA}. Pass real data as calibration=."
    search.record(recipe, Trial((), math.nan, math.nan, change=title, reason=reason))
    return False


def _try_half(search: Search, recipe: Recipe, cost: str) -> None:
    if search.blueprint.recipe.format.is_float16 or not search.can_build(recipe):
        return
    assert search.best
    in_float = search.float_candidate
    is_under_half = in_float and search.best.trial.pte_bytes < in_float.trial.pte_bytes / 2
    if cost != TIME and search.is_goal_met and is_under_half:
        return
    if _has_data_for(search, _HALF, recipe):
        search.try_once(_HALF, recipe)


def _try_for_bytes(search: Search, simulated: Simulated, formats: list[Format], cost: str) -> None:
    # Only static formats also shrink the activations, and only where they are not interrupted.
    for each in formats:
        if cost == MEMORY and each.calibrates and not each.has_wide_activations:
            whole = simulated.whole(each.name)
            if simulated.judge.simulate(whole).is_within:
                _build(search, simulated, whole)
    options = costs.in_bytes(simulated.judge.groups)
    if search.goal.minimize == TIME:
        # Bytes only have to fit a limit, and 4-bit layers are often slower. So try without them.
        eight_bit = [name for name, each in FORMATS.items() if not each.has_narrow_weights]
        _choose_and_confirm(search, simulated, _only(options, eight_bit))
        if search.is_goal_met:
            return
    _choose_and_confirm(search, simulated, options)


def _only(options: Options, names: Collection[str]) -> Options:
    return {
        group: {name: cost for name, cost in each.items() if name in names}
        for group, each in options.items()
    }


def _try_for_time(search: Search, simulated: Simulated, formats: list[Format]) -> None:
    """Build each promising format on the whole model, and mix them by their layers' times."""
    in_float = search.try_once(FLOAT32, simulated.recipe_for(simulated.whole()))
    if not in_float.built:
        return
    groups = simulated.judge.groups
    float_ms = costs.group_times(groups, search.trace(in_float.built).measurement)
    builds: dict[str, Built] = {FLOAT32: in_float.built}
    for each in formats:
        whole = simulated.whole(each.name)
        if set(whole.values()) <= {FLOAT32}:
            continue
        if reason := _why_not_worth_building(search, simulated, each, float_ms):
            recipe = simulated.recipe_for(whole)
            trial = Trial((), math.nan, simulated.judge.sqnr_db(whole), reason=reason)
            search.record(recipe, replace(trial, change=_describe(recipe)))
        elif built := _build(search, simulated, whole).built:
            builds[each.name] = built
    if len(builds) == 1:
        return

    traced = {name: each.measurement for name, each in search.trace_together(builds).items()}
    if len(traced) == len(builds) and all(each.trace for each in traced.values()):
        options = costs.in_time(groups, traced)
    else:  # without a tracer, take a layer's bytes as a guide to its time
        options = _only(costs.in_bytes(groups), builds)
    to_beat = math.inf
    for name in builds:
        whole = simulated.whole(name)
        candidate = search.find(simulated.recipe_for(whole))
        if candidate and not goals.on_accuracy(search.goal).missed(candidate.trial.figures):
            to_beat = min(to_beat, chooser.cost_of(options, whole) * (1 - _LEAST_TIME_GAIN))
    _choose_and_confirm(search, simulated, options, to_beat)


def _why_not_worth_building(
    search: Search, simulated: Simulated, number_format: Format, float_ms: Mapping[str, float]
) -> str:
    judge, whole = simulated.judge, simulated.whole(number_format.name)
    if judge.simulate(whole).is_within:
        return ""
    if number_format.has_narrow_weights:
        return "Not built: in simulation, it misses the target."
    total_ms = sum(float_ms.values())
    if not total_ms:
        return ""
    linear_ms = sum(ms for name, ms in float_ms.items() if judge.groups[name][0].op == "linear")
    is_dynamic_enough = search.is_goal_met and search.recipe.format.is_dynamic
    if is_dynamic_enough and linear_ms > (1 - _LEAST_SHARE) * total_ms:
        return "Not built: in simulation it misses the target, which dynamic int8 meets."
    # As a best case, suppose that a layer takes no time in this format. Then see how much time is
    # left in the layers that must stay in float.
    best_case = {name: {FLOAT32: ms} for name, ms in float_ms.items()}
    for name, each in whole.items():
        if each != FLOAT32:
            best_case[name][each] = 0.0
    chosen = chooser.choose(best_case, judge.simulate, judge.estimate)
    if chooser.cost_of(best_case, chosen) > (1 - _LEAST_SHARE) * total_ms:
        return "Not built: within the target, almost nothing could be quantized."
    return ""


def _choose_and_confirm(
    search: Search, simulated: Simulated, options: Options, to_beat: float = math.inf
) -> None:
    """Build the chooser's answer. If the runtime misses a limit, choose with a wider margin."""
    judge, accuracy = simulated.judge, goals.on_accuracy(search.goal)
    for attempt in range(1, _ATTEMPTS + 1):
        search.plan.progress("Choosing a format for each layer")
        assignment = chooser.choose(options, judge.simulate, judge.estimate)
        if chooser.cost_of(options, assignment) >= to_beat:
            return
        trial = _build(search, simulated, assignment).trial
        if not trial.figures or not accuracy.missed(trial.figures):
            return
        factor = _STRICTER**attempt
        if math.isfinite(trial.sqnr_db) and trial.sqnr_db < accuracy.at_least.get(SQNR, -math.inf):
            overestimate_db = min(trial.simulated_sqnr_db - trial.sqnr_db, 40)
            factor = max(factor, 10 ** (overestimate_db / 20))
        judge.margin *= factor


def _build(search: Search, simulated: Simulated, assignment: Assignment) -> Candidate:
    recipe = simulated.recipe_for(assignment)
    if not search.can_build(recipe):  # on an NPU, the base must be a format that it runs
        places = grouping.by_place(simulated.judge.groups, assignment)
        assert set(places.values()) <= {FLOAT32}
        recipe = replace(recipe, base=search.blueprint.backend.default_recipe, keep_float=("",))
    return search.try_once(_describe(recipe), recipe, simulated.judge.sqnr_db(assignment))


def _describe(recipe: Recipe) -> str:
    """Words for the `change` column, as in "static int8, with equalize and head in float"."""
    parts = list(recipe.corrections)
    by_format = recipe.places_by_format | {"float": list(recipe.keep_float)}
    for name, places in by_format.items():
        if places:
            parts.append(f"{words.places(places) if len(places) <= 2 else 'some layers'} in {name}")
    title = _TITLES.get(recipe.base, recipe.base)
    return f"{title}, with {'; '.join(parts)}" if parts else title
