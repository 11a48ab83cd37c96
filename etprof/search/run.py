"""Finds the fastest program that meets an accuracy target: by rewrites, then by number formats."""

import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace

from etprof.analysis import words
from etprof.analysis.accuracy import quality
from etprof.analysis.tables import Tables
from etprof.errors import EtprofError
from etprof.formats.files import FilePath
from etprof.lowering import build
from etprof.lowering.built_program import Built, Plan
from etprof.lowering.recipes import Blueprint
from etprof.measure import programs
from etprof.measure.time import timing_loop
from etprof.model.inputs import Batch
from etprof.model.workload import Workload, arrays_of
from etprof.records.measurement import STARTING_POINT
from etprof.records.recipe import FOLD_CONSTANTS
from etprof.search import data, format_candidates
from etprof.search.candidates import Contest

_OWN_TRIAL_SHARE, _LEAST_SHARE = 0.05, 0.02  # of the run, in the layers that a rewrite changes


def optimize(
    blueprint: Blueprint,
    workload: Workload,
    searched: list[Batch],
    target_db: float,
    plan: Plan,
    out: FilePath | None,
) -> Built:
    data.require_real_data(blueprint.recipe, workload)
    contest = Contest(blueprint, workload, searched, target_db, plan)
    began = time.monotonic()
    contest.enter(STARTING_POINT, blueprint.recipe)
    seconds_a_build = time.monotonic() - began
    if contest.best and contest.best.graphs and contest.best.graphs.simulator:
        cause = "this backend's times are estimates, and optimize judges by measured ones"
        raise EtprofError("Optimizing", cause, "etprof.tune, or etprof.compare")
    if blueprint.recipe.base != "fp32" and contest.best_db < target_db:
        contest.enter("fp32", replace(blueprint.recipe, base="fp32", dynamic=(), keep_float=()))
    if contest.first_error and not contest.best:
        raise contest.first_error

    if plan.connection.address:
        _check_device_gives_times(contest)
    _try_rewrites(contest)
    if target_db < quality.ROUNDING_DB:
        format_candidates.try_formats(contest, patience_s=seconds_a_build)
    return data.judge(_conclude(contest, out), target_db)


def _check_device_gives_times(contest: Contest) -> None:
    """Raise if it does not. Otherwise every candidate would lose, as if there were no gain."""
    assert contest.best
    runnable, plan = contest.best.runnable, contest.plan
    with plan.connection.open(runnable, plan.threads) as session:
        timing_loop.time_one_step(session, [runnable.call(arrays_of(contest.workload.example))], 1)


def _try_rewrites(contest: Contest) -> None:
    """Those with the most time to gain first, each by itself. The small ones go together."""
    shares = _shares_of_rewrites(contest)
    waiting = sorted(shares, key=shares.__getitem__, reverse=True)
    remaining = 1.0  # of the surveyed run's time, after the gains so far
    while sum(shares[name] for name in waiting) / remaining >= _LEAST_SHARE:
        count = 1 if shares[waiting[0]] / remaining >= _OWN_TRIAL_SHARE else len(waiting)
        names, waiting = waiting[:count], waiting[count:]
        trial = contest.enter(words.listed(names), contest.recipe.adding(rewrites=names))
        if trial.kept and trial.speedup > 0:
            remaining /= trial.speedup


def _shares_of_rewrites(contest: Contest) -> dict[str, float]:
    """For each rewrite that is still open, the share of the run that it could save at most."""
    assert contest.best
    rewritable = contest.best.measurement.rewritable or {}
    open_ones = {
        call: name for call, name in rewritable.items() if name not in contest.recipe.rewrites
    }
    if not open_ones:
        return {}
    traced = contest.trace(contest.best)
    if not traced.measurement.trace:
        return dict.fromkeys(open_ones.values(), 1.0)  # with no trace, each gets its trial

    layers = Tables(traced.measurement).layers.fillna({"et_ms": 0, "fallback_ms": 0})
    shares: dict[str, float] = defaultdict(float)
    for row in layers[layers["layer"].isin(open_ones)].itertuples():
        name = open_ones[row.layer]
        time_ms = row.et_ms if name == FOLD_CONSTANTS else row.fallback_ms
        if time_ms:
            shares[name] += time_ms / layers["et_ms"].sum()
    return shares


def _conclude(contest: Contest, out: FilePath | None) -> Built:
    """Profile the best program in turns with the first, and fall back on that if it is faster."""
    assert contest.best
    trials = contest.trials
    chosen = max(number for number, trial in enumerate(trials) if trial.kept)
    with ExitStack() as stack:
        builds = {"best": _for_keeping(contest.best, out, stack)}
        if contest.start and chosen:
            builds["start"] = replace(contest.start, probed=False)
        results = programs.measure(contest.workload, builds, contest.plan)
        if any(isinstance(each, EtprofError) for each in results.values()):
            # Both programs have run before, so it is the worker or the connection that failed.
            results = programs.measure(contest.workload, builds, contest.plan)
        best, start = results["best"], results.get("start")
        if isinstance(best, EtprofError):
            raise best
        trials[chosen] = data.with_figures(trials[chosen], best)
        if isinstance(start, Built):
            was_accurate = trials[0].sqnr_db >= min(contest.target_db, contest.best_db)
            trials[0] = data.with_figures(trials[0], start)
            if was_accurate and trials[chosen].et_ms >= trials[0].et_ms:
                best.folder.discard()
                return _start_over(contest, out)
        elif start is not None:
            trials[0] = replace(trials[0], unmeasured=True)
    trials[chosen] = replace(trials[chosen], chosen=True)
    best = best.with_fields(trials=tuple(trials)).with_facts(optimized=True)
    if Tables(best.measurement).summary["emulated"]:
        return best.with_notes("The changes were chosen by an emulator's times, not a device's.")
    return best


def _for_keeping(built: Built, out: FilePath | None, stack: ExitStack) -> Built:
    """The program in the user's folder."""
    assert built.graphs
    if out is None:
        return built
    blueprint = built.graphs.blueprint
    folder = stack.enter_context(build.make_folder(blueprint, out).discarded_on_failure())
    return build.build(blueprint, folder)


def _start_over(contest: Contest, out: FilePath | None) -> Built:
    assert contest.start
    reason = "Its gain did not hold when it was timed again."
    for number, trial in enumerate(contest.trials):
        if number and trial.kept:
            contest.trials[number] = replace(trial, kept=False, reason=reason)
    contest.best = contest.start
    return _conclude(contest, out)
