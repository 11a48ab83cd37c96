"""Proposes recipes for `tune`: one format, on as much of the model as the target allows."""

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
from etprof.search.candidates import Search
from etprof.search.float_selection import FloatSelection
from etprof.search.simulation import Simulation

_MARGIN_DB = 1  # allows for the simulation seeing fewer samples than the runtime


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
                search.record(stepped, replace(step, change=_describe(step)))
        return last

    _confirm(search, recipe, select, attempts=3)
    if not search.is_goal_met:
        _confirm(search, recipe, lambda _: select(math.inf), attempts=1)


def _confirm(
    search: Search, recipe: Recipe, select: Callable[[float], Trial], attempts: int
) -> None:
    """Build what `select` picks for a target SQNR. If the runtime falls short, aim higher."""
    target_db = search.goal.min_sqnr_db
    aim_db = target_db + _MARGIN_DB
    for _ in range(attempts):
        simulated = select(aim_db)
        change = _describe(simulated)
        proposed = recipe.adding(keep_float=simulated.keep_float)
        tried = [each.trial for each in search.candidates if each.recipe == proposed]
        trial = next((each for each in tried if not math.isnan(each.sqnr_db)), None)
        if trial is None:
            trial = search.try_recipe(change, proposed, simulated.simulated_sqnr_db)
        if not trial.sqnr_db < target_db:
            break
        shortfall_db = target_db - trial.sqnr_db
        aim_db = max(aim_db, simulated.simulated_sqnr_db) + shortfall_db + _MARGIN_DB


def _describe(simulated: Trial) -> str:
    return f"keep {words.places(simulated.keep_float)} in float" if simulated.keep_float else ""
