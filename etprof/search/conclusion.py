"""Ends a search: times every candidate together, profiles the best, and attaches the others."""

import itertools
import math
from contextlib import ExitStack
from dataclasses import replace

from etprof.analysis import words
from etprof.analysis.accuracy import quality
from etprof.analysis.comparison import pareto
from etprof.analysis.evidence import Evidence
from etprof.devices.environment import describe_environment
from etprof.errors import EtprofError
from etprof.formats.files import FilePath
from etprof.lowering import build
from etprof.lowering.built_program import Built
from etprof.lowering.etrecord_file import add_etrecord
from etprof.records.goal import FLOAT_MACS, SQNR, TIME, Goal
from etprof.records.measurement import Measurement
from etprof.records.recipe import Recipe
from etprof.search import advice
from etprof.search import goal as goals
from etprof.search.candidates import Candidate, Search, cost_of

_HURRIED_RUNS = 10  # after Stop or the time limit


def conclude(search: Search, out: FilePath | None, may_switch: bool = True) -> Built:
    """Profile the best program, timed together with every other, to show the whole gain."""
    start, best = search.candidates[0], search.best
    assert best and best.built
    finalists = [best, *(each for each in search.candidates if each.built and each is not best)]
    with ExitStack() as stack:
        blueprint = replace(search.blueprint, recipe=best.recipe)
        built = best.built
        if not built.graphs:
            built = build.build_program(blueprint, build.make_folder(blueprint, None))
        if out is not None:
            folder = stack.enter_context(build.make_folder(blueprint, out).discarded_on_failure())
            built = built.copied_to(folder)
        results = _measure_finalists(search, finalists, built)
        if may_switch and (better := _better_than_best(search, finalists)):
            if out is not None:
                built.folder.discard()
            _switch_to(search, better)
            return conclude(search, out, may_switch=False)
        result = add_etrecord(results[0])

    # An NPU's estimate leaves out the layers that moved to the CPU, so it gives no speed-up.
    if search.goal.minimize != TIME and not result.is_simulated:
        for each in finalists:
            if each is not start and each.trial.et_ms:
                each.trial = replace(each.trial, speedup=start.trial.et_ms / each.trial.et_ms)
    _mark_replaced(search, best)
    best.trial = replace(best.trial, chosen=True)
    search.write_log()
    for each, measured in zip(finalists, results):
        each.built = measured
    trials = tuple(each.trial for each in search.candidates)
    return result.with_fields(trials=trials, candidates=_measurements(search))


def named_candidates(search: Search) -> dict[str, Candidate]:
    """The candidates that were built, by a short name. fp32 is first, as the baseline."""
    built = [each for each in search.candidates if each.built]
    built.sort(key=lambda each: each is not search.float_candidate)
    return words.numbered(
        (each.trial.change if each.is_for_comparison else each.recipe.label, each) for each in built
    )


def _measure_finalists(search: Search, finalists: list[Candidate], best: Built) -> list[Built]:
    """Measure the finalists and update their trials. Only the best gets per-layer errors."""
    builds = {str(number): each.built for number, each in enumerate(finalists) if each.built}
    builds["0"] = replace(best, probed=not search.stopped)
    plan = search.plan
    if search.stopped:
        plan = replace(plan, runs=min(plan.runs or _HURRIED_RUNS, _HURRIED_RUNS))
    try:
        results = advice.measure_and_advise(search.workload, builds, plan)
        if any(isinstance(each, EtprofError) for each in results.values()):
            # They have all run before, so the worker or the connection failed. Try once more.
            results = advice.measure_and_advise(search.workload, builds, plan)
    except KeyboardInterrupt:
        if search.goal.minimize == FLOAT_MACS:
            raise
        search.stopped = search.stopped or "interrupted"
        environment = describe_environment(plan.threads)
        return [each.with_fields(environment=environment) for each in builds.values()]
    if isinstance(results["0"], EtprofError):
        raise results["0"]

    measured = []
    for each, result, built in zip(finalists, results.values(), builds.values()):
        if isinstance(result, EtprofError):
            each.trial = replace(each.trial, unmeasured=True, et_ms=math.nan)
            measured.append(built)
            continue
        figures = goals.figures_of(result.measurement, search.goal)
        # Keep an SQNR that missed the target on the search's own batches.
        if each.trial.sqnr_db < search.goal.min_sqnr_db <= figures[SQNR] and not each.trial.kept:
            figures[SQNR] = each.trial.sqnr_db
        et_ms = Evidence(result.measurement).summary["et_ms"]
        each.trial = replace(each.trial, figures=figures, sqnr_db=figures[SQNR], et_ms=et_ms)
        measured.append(result)
    return measured


def _better_than_best(search: Search, finalists: list[Candidate]) -> Candidate | None:
    """The candidate to return instead, if the best's gain did not hold in the longer timing."""
    goal, (best, *others) = search.goal, finalists
    if goal.minimize == FLOAT_MACS or search.stopped:
        return None
    others = [each for each in others if not (each.is_for_comparison or each.trial.unmeasured)]
    own_gaps = goals.shortfalls(goal, best.trial.figures)
    if any(own_gaps):
        better = [each for each in others if not goal.missed(each.trial.figures)]
        if better:
            return min(better, key=lambda each: cost_of(each.trial, goal))
    for each in others:
        is_baseline = each is search.candidates[0] or each is search.float_candidate
        is_as_near = goals.shortfalls(goal, each.trial.figures) <= own_gaps
        is_as_fast = each.trial.et_ms <= best.trial.et_ms
        if goal.minimize == TIME and is_baseline and is_as_near and is_as_fast:
            return each
    return None


def _switch_to(search: Search, better: Candidate) -> None:
    position = next(n for n, each in enumerate(search.candidates) if each is better)
    for each in search.candidates[position + 1 :]:
        if each.trial.kept:
            reason = "Its gain did not hold when it was timed again."
            each.trial = replace(each.trial, kept=False, reason=reason)
    if not better.trial.kept:
        reason = "It did best when all were timed again."
        better.trial = replace(better.trial, kept=True, reason=reason)


def _mark_replaced(search: Search, best: Candidate) -> None:
    """Take `kept` from each change that is not part of the result."""
    kept = [each for each in search.candidates if each.trial.kept]
    for before, each in itertools.pairwise(kept):
        changed_formats = _formats(each.recipe) != _formats(before.recipe)
        if changed_formats and _formats(each.recipe) != _formats(best.recipe):
            reason = f"{each.trial.reason} A later change replaced it."
            each.trial = replace(each.trial, kept=False, reason=reason)


def _formats(recipe: Recipe) -> Recipe:
    return replace(recipe, rewrites=(), keep_portable=())


def _measurements(search: Search) -> dict[str, Measurement]:
    """Each built candidate's measurement, with its standing among the summary's figures."""
    candidates = named_candidates(search)
    front = pareto.front({name: _costs(each, search.goal) for name, each in candidates.items()})
    found = {}
    for name, each in candidates.items():
        assert each.built
        is_met = not (search.goal.missed(each.trial.figures) or each.is_for_comparison)
        limited = goals.output_figures(each.built.measurement.outputs, search.goal)
        del limited[SQNR]  # the summary has it already
        standing = {"pareto": name in front, "meets_goal": is_met, "chosen": each.trial.chosen}
        found[name] = each.built.with_facts(**(limited | standing)).measurement
    return found


def _costs(candidate: Candidate, goal: Goal) -> list[float]:
    """Time, size and inaccuracy. Accuracy is the goal's own figures, or else the SQNR."""
    trial = candidate.trial
    # Above this, two SQNRs differ only by float32's rounding.
    figures = trial.figures | {SQNR: min(trial.sqnr_db, quality.ROUNDING_DB)}
    losses = []
    for limit in goals.on_accuracy(goal).limits:
        value = figures.get(limit.name, math.nan)
        loss = -value if limit.is_lower else value
        losses.append(math.inf if math.isnan(loss) else loss)
    is_estimate = bool(candidate.built and candidate.built.is_simulated)
    # An estimate is comparable neither with a measured time, nor with one that leaves layers out.
    is_unknown = is_estimate and trial.float_macs_pct > 0
    times = [math.nan, trial.et_ms] if is_estimate else [trial.et_ms, math.nan]
    return [*([math.nan, math.inf] if is_unknown else times), trial.pte_bytes, *losses]
