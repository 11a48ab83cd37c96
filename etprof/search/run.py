"""The one search behind `optimize`, `tune` and `sensitivity`: propose recipes, then pick one."""

import math
import time
from contextlib import ExitStack
from dataclasses import replace

from etprof.analysis.accuracy import quality
from etprof.analysis.evidence import Evidence
from etprof.errors import EtprofError
from etprof.formats.files import FilePath
from etprof.lowering import build
from etprof.lowering.built_program import Built
from etprof.measure.time import timing_loop
from etprof.model.workload import arrays_of
from etprof.records.measurement import STARTING_POINT
from etprof.search import advice, data, format_candidates, repair, rewrite_candidates
from etprof.search.candidates import Candidate, Search
from etprof.search.goal import TIME, judge, worst_sqnr_db


def run_search(search: Search, out: FilePath | None) -> Built:
    """Run the search, and return the best program, fully measured and with all trials attached."""
    data.require_real_data(search.blueprint.recipe, search.workload)
    if search.goal.minimize == TIME:
        _propose_for_time(search)
        best = _conclude(search, out).with_facts(optimized=True)
        if Evidence(best.measurement).summary["emulated"]:
            best = best.with_notes(
                "The changes were chosen by an emulator's times, not a device's."
            )
        return judge(best, search.goal)

    selection = format_candidates.start_simulation(search, search.recipe, search.searched)
    sensitivity = selection.sensitivity()
    if not search.goal.at_least:
        return _measure_start(search, out).with_fields(sensitivity=sensitivity)
    search.try_recipe(STARTING_POINT, search.recipe, selection.everything().simulated_sqnr_db)
    _require_program(search)
    if not search.is_goal_met:
        format_candidates.try_keeping_float(search, selection)
    return judge(_conclude(search, out).with_fields(sensitivity=sensitivity), search.goal)


def _propose_for_time(search: Search) -> None:
    start, began = search.recipe, time.monotonic()
    search.try_recipe(STARTING_POINT, start)
    build_seconds = time.monotonic() - began
    if search.best and search.best.built and search.best.built.is_simulated:
        cause = "this backend's times are estimates, and optimize judges by measured ones"
        raise EtprofError("Optimizing", cause, "etprof.tune, or etprof.compare")
    if not start.format.is_float32 and not search.is_goal_met:
        search.try_recipe("fp32", replace(start, base="fp32", dynamic=(), keep_float=()))
    _require_program(search)
    if search.plan.connection.address:
        _require_times(search)
    rewrite_candidates.try_rewrites(search)
    if search.goal.min_sqnr_db < quality.ROUNDING_DB:
        format_candidates.try_formats(search, patience_s=build_seconds)


def _require_program(search: Search) -> None:
    if search.first_error and not search.best:
        raise search.first_error


def _require_times(search: Search) -> None:
    """Raise if the device reports no times, since every candidate would seem to gain nothing."""
    assert search.best and search.best.built
    runnable, plan = search.best.built.runnable, search.plan
    with plan.connection.open(runnable, plan.threads) as session:
        timing_loop.time_one_step(session, [runnable.call(arrays_of(search.workload.example))], 1)


def _measure_start(search: Search, out: FilePath | None) -> Built:
    with build.make_folder(search.blueprint, out).discarded_on_failure() as folder:
        with repair.naming_layer(search.blueprint, search.plan):
            built = build.build(search.blueprint, folder)
        return advice.measure_one(search.workload, built, search.plan)


def _conclude(search: Search, out: FilePath | None) -> Built:
    """Profile the best program, timed together with the starting point to show the whole gain."""
    start, best = search.candidates[0], search.best
    assert best and best.built
    others = [start] if search.goal.minimize == TIME else search.candidates
    finalists = [best, *(each for each in others if each.built and each is not best)]
    with ExitStack() as stack:
        if out is not None:
            blueprint = replace(search.blueprint, recipe=best.recipe)
            folder = stack.enter_context(build.make_folder(blueprint, out).discarded_on_failure())
            best.built = build.build(blueprint, folder)
        result = _measure_finalists(search, finalists)
        if search.goal.minimize == TIME and _is_no_gain(search, start, best):
            result.folder.discard()
            reason = "Its gain did not hold when it was timed again."
            for each in search.candidates[1:]:
                if each.trial.kept:
                    each.trial = replace(each.trial, kept=False, reason=reason)
            return _conclude(search, out)

    # An NPU's estimate leaves out the layers that moved to the CPU, so it gives no speed-up.
    if search.goal.minimize != TIME and not result.is_simulated:
        for each in finalists:
            if each is not start and each.trial.et_ms:
                each.trial = replace(each.trial, speedup=start.trial.et_ms / each.trial.et_ms)
    best.trial = replace(best.trial, chosen=True)
    return result.with_fields(trials=tuple(each.trial for each in search.candidates))


def _measure_finalists(search: Search, finalists: list[Candidate]) -> Built:
    """Measure the finalists and update their trials. Return the first, with per-layer errors."""
    builds = {}
    for number, each in enumerate(finalists):
        assert each.built
        builds[str(number)] = replace(each.built, probed=number == 0)
    results = advice.measure_and_advise(search.workload, builds, search.plan)
    if any(isinstance(each, EtprofError) for each in results.values()):
        # They have all run before, so the worker or the connection failed. Try once more.
        results = advice.measure_and_advise(search.workload, builds, search.plan)
    for each, result in zip(finalists, results.values()):
        if isinstance(result, EtprofError):
            each.trial = replace(each.trial, unmeasured=True, et_ms=math.nan)
        else:
            et_ms = Evidence(result.measurement).summary["et_ms"]
            each.trial = replace(each.trial, sqnr_db=worst_sqnr_db(result), et_ms=et_ms)
    if isinstance(results["0"], EtprofError):
        raise results["0"]
    return results["0"]


def _is_no_gain(search: Search, start: Candidate, best: Candidate) -> bool:
    was_accurate = start.trial.sqnr_db >= min(search.goal.min_sqnr_db, best.trial.sqnr_db)
    return best is not start and was_accurate and best.trial.et_ms >= start.trial.et_ms
