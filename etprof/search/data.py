"""Finds the modules to keep in float: searches by simulation, and confirms on the runtime."""

import itertools
import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from etprof.analysis import words
from etprof.analysis.accuracy import quality
from etprof.analysis.accuracy.sample_noise import held_to_target
from etprof.analysis.attribution import calls
from etprof.analysis.tables import Tables
from etprof.errors import EtprofError, stage
from etprof.formats.files import FilePath
from etprof.lowering import build, recipes
from etprof.lowering.built_program import Built, Plan
from etprof.lowering.recipes import Blueprint
from etprof.measure import programs
from etprof.measure.error import error_loop
from etprof.model.export import Subject
from etprof.model.inputs import Batch, Data
from etprof.model.workload import Workload, are_blank, example_batches, read_data
from etprof.records.measurement import CALIBRATION, EXAMPLE, SAMPLES, STARTING_POINT, Trial
from etprof.records.recipe import Recipe
from etprof.search import repair
from etprof.search.float_selection import Search
from etprof.search.simulation import Simulation

_SEARCH_SAMPLES = 8
_ATTEMPTS = 4  # builds, the last of which keeps everything in float
_MARGIN_DB = 1  # between the simulation on one set of samples and the runtime on another
BLANK_DATA = (
    "an input holds one value throughout, as torch.zeros does, so it can neither set a scale nor "
    "show what a number format loses"
)

Kept = tuple[str, ...]  # modules in float


def split_data(subject: Subject, calibration: Any, samples: Any) -> tuple[Workload, list[Batch]]:
    """The workload to confirm on, and the batches to search on."""
    given = {CALIBRATION: calibration, SAMPLES: None if samples is calibration else samples}
    data = {
        name: read_data(subject, name, each) for name, each in given.items() if each is not None
    }
    for each in data.values():
        each.make_repeatable()
    for_ranges: Iterable[Batch] = data.get(CALIBRATION) or example_batches(subject)
    source = next(iter(data), EXAMPLE)
    first = itertools.islice(data.get(source, for_ranges), 2 * _SEARCH_SAMPLES)
    pool = [batch.copy() for batch in first]

    confirmed: Iterable[Batch]
    if len(data) == 2:
        searched, confirmed, source = pool[:_SEARCH_SAMPLES], data[SAMPLES], SAMPLES
        note = f"The search used {len(searched)} calibration batches, and did not see the samples."
    elif not data or len(pool) == 1:
        searched = confirmed = pool
        note = (
            "With one batch, errors were measured on the batch that the search used. "
            "Pass more as calibration=."
        )
    elif samples is not None or subject.stateful:
        # Every sample that the user named counts. A sequence of calls cannot skip any.
        searched, confirmed = pool[:_SEARCH_SAMPLES], data[source]
        note = (
            f"The search used the first {len(searched)} of the batches that errors are from. "
            "Pass both calibration= and samples= to keep the two apart."
        )
    else:
        searched, confirmed = pool[::2], pool[1::2]
        note = (
            f"The search used {len(searched)} batches, and did not see the {len(pool) // 2} that "
            "errors are from."
        )
    is_blank = are_blank(confirmed, is_given=bool(data))
    workload = Workload(subject.example, subject, for_ranges, confirmed, (note,), source, is_blank)
    return workload, searched


def lacks_real_data(recipe: Recipe, workload: Workload) -> bool:
    """On placeholders any number format looks accurate, and static scales fit no real input."""
    if recipe.base == "fp32":
        return False
    if workload.is_blank:
        return True
    is_given = isinstance(workload.calibration, Data)
    return recipes.calibrates(recipe) and are_blank(workload.calibration, is_given)


def require_real_data(recipe: Recipe, workload: Workload) -> None:
    if lacks_real_data(recipe, workload):
        raise EtprofError("Reading the inputs", BLANK_DATA, "pass real data as calibration=")


def start_search(blueprint: Blueprint, searched: list[Batch]) -> Search:
    if recipes.quantizer_of(blueprint) is None:
        cause = f"the recipe {blueprint.recipe.base} has no quantizer to switch off"
        advice = "recipe='int8', 'int8-per-tensor', 'int8-dynamic' or a PT2E Quantizer"
        raise EtprofError("Tuning", cause, advice)
    simulation = Simulation(blueprint, searched)
    return Search(simulation.modules, calls.calls_of(blueprint.subject.nodes), simulation.sqnr_db)


def tune(
    blueprint: Blueprint,
    workload: Workload,
    searched: list[Batch],
    target_db: float | None,
    plan: Plan,
    out: FilePath | None,
) -> Built:
    """The best build, measured. With no target it is the recipe as it is."""
    require_real_data(blueprint.recipe, workload)
    plan.progress("Simulating")
    with stage("Simulating quantization", "etprof.profile, to see whether the recipe works at all"):
        search = start_search(blueprint, searched)
        sensitivity = search.sensitivity()

    builds: dict[Kept, Built] = {}
    with ExitStack() as stack:

        def build_with(kept: Kept, out: FilePath | None = None) -> None:
            recipe = replace(blueprint.recipe, keep_float=blueprint.recipe.keep_float + kept)
            folder = stack.enter_context(build.make_folder(blueprint, out).discarded_on_failure())
            plan.progress("Lowering")
            changed = replace(blueprint, recipe=recipe)
            with repair.naming_layer(changed, plan):
                built = build.build(changed, folder)
            builds[kept] = replace(built, probed=False)

        def confirm(kept: Kept) -> float:
            build_with(kept)
            try:
                return worst_sqnr_db(error_loop.add_errors(workload, builds[kept], plan))
            except EtprofError as error:
                raise repair.explain_run(error, builds[kept], plan) from error.__cause__

        chosen, trials = ((), []) if target_db is None else _choose(search, target_db, confirm)
        if out is not None or chosen not in builds:
            build_with(chosen, out)
        if () not in builds:  # the starting point, to show what was traded
            build_with(())
        builds[chosen] = replace(builds[chosen], probed=True)
        named = {repr(kept): built for kept, built in builds.items()}
        results = programs.measure(workload, named, plan)
        best = results[repr(chosen)]
        if isinstance(best, EtprofError):
            raise best

    best = best.with_fields(sensitivity=sensitivity)
    if target_db is None:
        return best
    trials = [_add_results(trial, results.get(repr(trial.keep_float)), chosen) for trial in trials]
    return judge(best.with_fields(trials=_describe(trials, best.is_simulated)), target_db)


def _choose(
    search: Search, target_db: float, confirm: Callable[[Kept], float]
) -> tuple[Kept, list[Trial]]:
    """The best set that `confirm` saw, and the trials. When one falls short, it aims higher."""
    trials = [search.everything()]
    aim = target_db
    if trials[0].simulated_sqnr_db < target_db:
        aim += _MARGIN_DB
    reached: dict[Kept, float] = {}
    for attempt in range(1, _ATTEMPTS + 1):
        trials += search.cheapest(aim if attempt < _ATTEMPTS else math.inf)
        kept = trials[-1].keep_float
        if kept in reached:
            break
        reached[kept] = confirm(kept)
        if reached[kept] >= target_db:
            break
        shortfall = target_db - reached[kept]
        aim = max(aim, trials[-1].simulated_sqnr_db) + shortfall + _MARGIN_DB
    distinct = {trial.keep_float: trial for trial in trials}
    return max(reached, key=reached.__getitem__), list(distinct.values())


def worst_sqnr_db(built: Built) -> float:
    """Of the outputs, the parts of those that are joined, and any sample that is far worse."""
    outputs = built.measurement.outputs
    found = [reading.sqnr_db for reading in quality.readings(outputs)]
    for output in outputs:
        found.append(held_to_target(output.metrics["sqnr_db"], output.by_sample, output.in_order))
    return min((each for each in found if not math.isnan(each)), default=math.inf)


def with_figures(trial: Trial, measured: Built) -> Trial:
    summary = Tables(measured.measurement).summary
    figures = {name: summary[name] for name in ("et_ms", "pte_bytes")}
    return replace(trial, sqnr_db=worst_sqnr_db(measured), **figures)


def _add_results(trial: Trial, result: Built | EtprofError | None, chosen: Kept) -> Trial:
    if not isinstance(result, Built):
        return trial
    return replace(with_figures(trial, result), chosen=trial.keep_float == chosen)


def _describe(trials: list[Trial], is_estimated: bool) -> tuple[Trial, ...]:
    """Each trial is a change of the first, which all the others were timed in turns with.

    An NPU's estimate leaves out the layers that moved to the CPU, so it gives no speed-up.
    """
    first, *others = trials
    described = [replace(first, change=STARTING_POINT, kept=True)]
    for trial in others:
        change = f"keep {words.places(trial.keep_float)} in float"
        speedup = first.et_ms / trial.et_ms if trial.et_ms and not is_estimated else math.nan
        described.append(replace(trial, change=change, kept=trial.chosen, speedup=speedup))
    return tuple(described)


def judge(best: Built, target_db: float) -> Built:
    sqnr_db, notes = worst_sqnr_db(best), []
    is_met = bool(sqnr_db >= target_db)
    if not is_met:
        notes.append(
            f"The target of {target_db:g} dB was not met. "
            f"This is the best found, at {sqnr_db:.1f} dB."
        )
    if sqnr_db < quality.weakest(best.measurement.outputs).sqnr_db:
        notes.append(
            f"One sample reads {sqnr_db:.1f} dB, far below the rest, so the target was judged by "
            "that sample. `by_sample` shows which it is."
        )
    is_all_kept = best.measurement.recipe.keep_float and not quality.is_quantized(best.measurement)
    if is_all_kept and best.measurement.sensitivity:
        notes.append(
            "Nothing is quantized: the search found no module that could be, within the target. "
            "`sensitivity` shows what each costs."
        )
    best = best.with_fields(notes=(*notes, *best.measurement.notes))
    return best.with_facts(target_met=is_met, min_sqnr_db=float(target_db))
