"""The one search behind `optimize`, `tune` and `sensitivity`: propose recipes, then pick one."""

import math

from etprof.analysis.accuracy import quality
from etprof.analysis.evidence import Evidence
from etprof.errors import EtprofError
from etprof.formats.files import FilePath
from etprof.formats.trial_log import TrialLog
from etprof.lowering import build
from etprof.lowering.built_program import Built
from etprof.measure.time import timing_loop
from etprof.model.workload import arrays_of
from etprof.records.goal import FLOAT_MACS, SIZE, TIME
from etprof.records.measurement import STARTING_POINT
from etprof.search import advice, data, format_candidates, repair, rewrite_candidates
from etprof.search.candidates import Search
from etprof.search.conclusion import conclude
from etprof.search.goal import SUMMARY_FIGURES, judge
from etprof.search.goal_arguments import STAGE
from etprof.search.layer_formats import proposals


def run_search(search: Search, out: FilePath | None) -> Built:
    """Run the search, and return the best program, fully measured and with all trials attached."""
    data.require_real_data(search.blueprint.recipe, search.workload)
    if search.goal.minimize == FLOAT_MACS:
        return _tune(search, out)

    data.check_metrics(search.workload, search.searched, search.goal, search.plan)
    held_out = data.count_held_out(search.workload, search.searched)
    if out is not None:
        search.log = TrialLog(out, search.blueprint.title)
    with search.ending_early():
        _propose(search)
    best = conclude(search, out)
    if search.stopped:
        best = best.with_facts(stopped=search.stopped).with_notes(
            "There are no per-layer errors, because the search ended early. Pass this result's "
            "recipe to etprof.profile for them."
        )
    if search.goal.minimize == TIME and Evidence(best.measurement).summary["emulated"]:
        best = best.with_notes("The changes were chosen by an emulator's times, not a device's.")
    return judge(best, search.goal, held_out)


def _tune(search: Search, out: FilePath | None) -> Built:
    selection = format_candidates.start_simulation(search, search.recipe, search.searched)
    sensitivity = selection.sensitivity()
    if not search.goal.at_least:
        return _measure_start(search, out).with_fields(sensitivity=sensitivity)
    search.try_recipe(STARTING_POINT, search.recipe, selection.everything().simulated_sqnr_db)
    _require_program(search)
    if not search.is_goal_met:
        format_candidates.try_keeping_float(search, selection)
    best = conclude(search, out).with_fields(sensitivity=sensitivity)
    return judge(best, search.goal, held_out=0)


def _propose(search: Search) -> None:
    goal = search.goal
    search.try_recipe(STARTING_POINT, search.recipe)
    is_estimated = bool(search.best and search.best.built and search.best.built.is_simulated)
    if is_estimated and goal.minimize == TIME:
        cause = "this backend's times are estimates, and the fastest is judged by measured ones"
        raise EtprofError("Optimizing", cause, "minimize='size' or 'memory'; or etprof.compare")
    search.try_float()
    _require_program(search)
    _require_figures(search)
    if goal.minimize == TIME and search.plan.connection.address:
        _require_times(search)

    limited = [SUMMARY_FIGURES[name] for name in goal.names if name in SUMMARY_FIGURES]
    if TIME in (goal.minimize, *limited) and not is_estimated:
        rewrite_candidates.try_rewrites(search)
    if goal.min_sqnr_db >= quality.ROUNDING_DB and search.recipe.format.is_float32:
        return
    proposals.try_formats(search, goal.minimize)

    # If another cost is still over its limit, choose the formats by that cost.
    tried = {goal.minimize}
    assert search.best
    for limit in goal.missed(search.best.trial.figures):
        cost = SUMMARY_FIGURES.get(limit.name, goal.minimize)
        cost = SIZE if is_estimated and cost == TIME else cost
        if cost not in tried and not search.is_goal_met:
            tried.add(cost)
            proposals.try_formats(search, cost)


def _require_program(search: Search) -> None:
    if search.first_error and not search.best:
        raise search.first_error


def _require_figures(search: Search) -> None:
    """Some of the summary's figures exist only on some backends, which takes a build to see."""
    first = next(each.trial for each in search.candidates if each.trial.figures)
    for name in search.goal.names:
        is_unknown = math.isnan(first.figures.get(name, math.nan))
        is_partial_estimate = name in first.figures and 0 < first.float_macs_pct < 100
        if name in SUMMARY_FIGURES and is_unknown and not is_partial_estimate:
            cause = f"this backend and device give no figure for {name}"
            raise EtprofError(STAGE, cause, "a figure that a profile's `summary` has a value for")


def _require_times(search: Search) -> None:
    """Raise if the device reports no times, since every candidate would seem to gain nothing."""
    assert search.best and search.best.built
    runnable, plan = search.best.built.runnable, search.plan
    with plan.connection.open(runnable, plan.threads) as session:
        timing_loop.time_one_step(session, [runnable.call(arrays_of(search.workload.example))], 1)


def _measure_start(search: Search, out: FilePath | None) -> Built:
    with build.make_folder(search.blueprint, out).discarded_on_failure() as folder:
        with repair.naming_layer(search.blueprint, search.plan):
            built = build.build_program(search.blueprint, folder)
        return advice.measure_one(search.workload, built, search.plan)
