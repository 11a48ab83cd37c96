"""Proposes number formats, each on as much of the model as the accuracy target allows."""

import math
from collections.abc import Callable
from dataclasses import replace

from etprof.analysis import words
from etprof.analysis.attribution import calls
from etprof.errors import EtprofError, stage
from etprof.lowering import recipes
from etprof.model.inputs import Batch
from etprof.records.measurement import Trial
from etprof.records.recipe import Recipe
from etprof.search import data
from etprof.search.candidates import Search
from etprof.search.float_selection import FloatSelection
from etprof.search.simulation import Simulation

_QUICK_BATCHES = 2  # how many batches to simulate per format when several formats are tried
_MARGIN_DB = 1  # allows for the simulation seeing fewer samples than the runtime
_LEAST_PCT = 10  # a format or kind of layer is ignored below this share of the MACs
_HOPELESS_PCT = 25  # a format with this much more of its MACs in float than the best cannot win


def start_simulation(search: Search, recipe: Recipe, batches: list[Batch]) -> FloatSelection:
    search.plan.progress(f"Simulating: {recipe.label}")
    blueprint = replace(search.blueprint, recipe=recipe)
    if recipes.quantizer_of(blueprint) is None:
        cause = f"the recipe {recipe.base} has no quantizer to switch off"
        advice = "recipe='int8', 'int8-per-tensor', 'int8-dynamic' or a PT2E Quantizer"
        raise EtprofError("Tuning", cause, advice)
    with stage("Simulating quantization", "etprof.profile, to see whether the recipe works at all"):
        simulation = Simulation(blueprint, batches)
        found = calls.calls_of(blueprint.subject.nodes)
        selection = FloatSelection(simulation.modules, found, simulation.sqnr_db)
        selection.everything()
    return selection


def try_keeping_float(search: Search, selection: FloatSelection) -> None:
    """Keep the recipe's format, and leave as few MACs in float as the target allows."""
    recipe = search.recipe

    def select(aim_db: float) -> Trial:
        *steps, last = selection.cheapest(aim_db)
        for step in steps:
            stepped = recipe.adding(keep_float=step.keep_float)
            if all(stepped != each.recipe for each in search.candidates):
                search.record(stepped, replace(step, change=_describe("", step)))
        return last

    _confirm(search, "", recipe, select, attempts=3)
    if not search.is_goal_met:
        _confirm(search, "", recipe, lambda _: select(math.inf), attempts=1)


def try_formats(search: Search, patience_s: float) -> None:
    """Try each promising format. `patience_s` limits the simulation time for each one."""
    found = calls.calls_of(search.blueprint.subject.nodes)
    matrix = [call for call in found if call.macs > 0]
    linears = [call for call in matrix if call.op == "linear"]
    whole = sum(call.macs for call in matrix) or 1
    linear_pct = 100 * sum(call.macs for call in linears) / whole
    convolution_pct = 100 * sum(call.macs for call in matrix if call.op.startswith("conv")) / whole
    plain = replace(search.recipe, dynamic=(), keep_float=search.blueprint.recipe.keep_float)

    if linear_pct >= _LEAST_PCT:
        _try_quantized(search, "dynamic int8", replace(plain, base="int8-dynamic"), patience_s)
    static = replace(plain, base="int8")
    is_all_static = _try_quantized(search, "static int8", static, patience_s)
    # Mixing static and dynamic int8 beats pure dynamic int8 only in the convolutions.
    if not is_all_static and min(linear_pct, convolution_pct) >= _LEAST_PCT:
        places = calls.places(found)
        mixed = static.adding(dynamic=[places[call.id] for call in linears])
        _try_quantized(search, "static int8 with dynamic Linears", mixed, patience_s)
    halved = replace(plain, base="fp16")
    if not search.blueprint.recipe.format.is_float16 and _has_data_for(search, "fp16", halved):
        search.try_recipe("fp16", halved)


def _has_data_for(search: Search, name: str, recipe: Recipe) -> bool:
    """Return whether there is real data for `recipe`. If not, record why it was not tried."""
    if not data.lacks_real_data(recipe, search.workload):
        return True
    reason = f"Not tried: {data.BLANK_DATA}. Pass real data as calibration=."
    search.record(recipe, Trial((), math.nan, math.nan, change=name, reason=reason))
    return False


def _try_quantized(search: Search, name: str, recipe: Recipe, patience_s: float) -> bool:
    """Try a format, and return whether the whole model meets the target with it."""
    if not _has_data_for(search, name, recipe):
        return False
    try:
        selection = start_simulation(search, recipe, search.searched[:_QUICK_BATCHES])
    except EtprofError as error:
        reason = f"{error.stage} failed: {error.cause.splitlines()[0]}"
        search.record(recipe, Trial((), math.nan, math.nan, change=name, reason=reason))
        return False

    def select(aim_db: float) -> Trial:
        simulated = selection.quickly(aim_db, patience_s)
        return replace(simulated, reason=_why_not_worth_building(simulated, search))

    return not _confirm(search, name, recipe, select, attempts=2).keep_float


def _confirm(
    search: Search, name: str, recipe: Recipe, select: Callable[[float], Trial], attempts: int
) -> Trial:
    """Build what `select` picks for a target SQNR. If the runtime falls short, aim higher.

    Returns the last simulated trial. A trial that already has a `reason` is recorded but not built.
    """
    target_db = search.goal.min_sqnr_db
    aim_db = target_db + _MARGIN_DB
    for _ in range(attempts):
        simulated = select(aim_db)
        change = _describe(name, simulated)
        proposed = recipe.adding(keep_float=simulated.keep_float)
        tried = [each.trial for each in search.candidates if each.recipe == proposed]
        trial = next((each for each in tried if not math.isnan(each.sqnr_db)), None)
        if trial is None and simulated.reason:
            trial = search.record(proposed, replace(simulated, change=change))
        elif trial is None:
            trial = search.try_recipe(change, proposed, simulated.simulated_sqnr_db)
        if not trial.sqnr_db < target_db:
            break
        shortfall_db = target_db - trial.sqnr_db
        aim_db = max(aim_db, simulated.simulated_sqnr_db) + shortfall_db + _MARGIN_DB
    return simulated


def _describe(format_name: str, simulated: Trial) -> str:
    if not simulated.keep_float:
        return format_name
    kept = f"{words.places(simulated.keep_float)} in float"
    return f"{format_name}, with {kept}" if format_name else f"keep {kept}"


def _why_not_worth_building(simulated: Trial, search: Search) -> str:
    assert search.best
    in_float = simulated.float_macs_pct
    if in_float > 100 - _LEAST_PCT or "" in simulated.keep_float:
        return "Not built: within the target, almost nothing could be quantized."
    if search.is_goal_met and in_float > search.best.trial.float_macs_pct + _HOPELESS_PCT:
        return f"Not built: within the target, {in_float:.0f}% of the MACs would stay in float."
    return ""
