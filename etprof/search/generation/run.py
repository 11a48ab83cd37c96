"""Runs a language model's search to its end, or to an early one, and describes the result."""

import math
from contextlib import suppress
from dataclasses import replace

from etprof.analysis.comparison import pareto
from etprof.errors import EtprofError
from etprof.formats.files import FilePath
from etprof.formats.trial_log import TrialLog
from etprof.lowering import build
from etprof.lowering.built_program import Built
from etprof.records.measurement import NO_LAYER_ERRORS, STARTING_POINT, Trial
from etprof.records.recipe import DYNAMIC_INT8, FLOAT32
from etprof.search.candidates import Candidate
from etprof.search.conclusion import named_candidates
from etprof.search.generation.candidates import GenerationSearch, Run
from etprof.search.generation.figures import COSTS, loss, on_accuracy
from etprof.search.generation.proposals import Proposals
from etprof.search.generation.rounding import INT4

_WITHOUT_ERRORS = (
    "There are no per-layer errors. For them, pass this recipe to etprof.profile_generation."
)


def run_search(search: GenerationSearch, out: FilePath | None) -> tuple[Run, dict[str, Run]]:
    """Return the best program's run, with the trials attached, and every candidate's by name."""
    if out is not None:
        search.log = TrialLog(out, search.blueprint.title)
    with search.ending_early():
        _propose(search)
    best = search.best
    assert best
    _measure_best(search, best, out)
    for each in search.candidates[1:]:
        if each.trial.kept and each is not best:
            reason = f"{each.trial.reason} A later change replaced it."
            each.trial = replace(each.trial, kept=False, reason=reason)
    best.trial = replace(best.trial, chosen=True)
    search.write_log()

    candidates = named_candidates(search)
    front = pareto.front({name: _costs(search, each) for name, each in candidates.items()})
    runs = {name: _with_standing(search, each, name in front) for name, each in candidates.items()}
    chosen = next(runs[name] for name, each in candidates.items() if each is best)
    return _with_outcome(search, best, chosen), runs


def _propose(search: GenerationSearch) -> None:
    goal, proposals = search.goal, Proposals(search)
    search.confirm(STARTING_POINT, proposals.uniform(FLOAT32))
    try:
        proposals.try_formats(goal.minimize)
        # If another cost is still over its limit, choose the formats by that cost.
        for cost in dict.fromkeys(COSTS[name] for name in goal.names if name in COSTS):
            if cost != goal.minimize and not search.is_goal_met:
                proposals.try_formats(cost)
        if search.best is search.candidates[0]:  # before settling for fp32, try the usual choice
            search.confirm(DYNAMIC_INT8, proposals.uniform(DYNAMIC_INT8))
    except EtprofError as error:
        reason = search.describe_failure(error)
        trial = Trial((), math.nan, math.nan, change="the simulation", reason=reason)
        search.record(search.blueprint.recipe, replace(trial, unmeasured=True))
        for name in (DYNAMIC_INT8, INT4):
            search.confirm(name, proposals.uniform(name))


def _measure_best(search: GenerationSearch, best: Candidate, out: FilePath | None) -> None:
    """Move the best program's files to `out`, and add its per-layer errors if time allows."""
    program, run = search.best_program, search.run_of(best)
    if out is not None:
        blueprint = replace(search.blueprint, recipe=best.recipe)
        with build.make_folder(blueprint, out).discarded_on_failure() as folder:
            program = replace(program, built=program.built.copied_to(folder))
        files = program.built.artifacts.paths()
        run = Run(run.prefill.with_files(**files), run.decode.with_files(**files), run.transcript)
    if search.plan.errors and not search.stopped:
        search.plan.progress("Measuring the best program's layers")
        # The search is complete, so after an interrupt or a failure, keep the earlier measurement.
        with suppress(KeyboardInterrupt, EtprofError):
            run = search.measure(program, search.plan)
    search.runs[best.recipe.code] = run
    best.trial = search.with_figures(best.trial, run)


def _costs(search: GenerationSearch, candidate: Candidate) -> list[float]:
    trial = candidate.trial
    losses = [loss(name, trial.figures[name]) for name in on_accuracy(search.goal).names]
    return [trial.et_ms, trial.pte_bytes, *losses]


def _with_standing(search: GenerationSearch, candidate: Candidate, is_on_front: bool) -> Run:
    prefill, decode, transcript = search.run_of(candidate)
    is_met = not search.goal.missed(candidate.trial.figures)
    decode = decode.with_facts(pareto=is_on_front, meets_goal=is_met, chosen=candidate.trial.chosen)
    return Run(_reword_error_note(prefill), _reword_error_note(decode), transcript)


def _reword_error_note(phase: Built) -> Built:
    """Make the note on missing per-layer errors say how to get them for a language model."""
    notes = phase.measurement.notes
    return phase.with_fields(
        notes=tuple(_WITHOUT_ERRORS if note == NO_LAYER_ERRORS else note for note in notes)
    )


def _with_outcome(search: GenerationSearch, best: Candidate, run: Run) -> Run:
    trials = tuple(each.trial for each in search.candidates)
    decode = run.decode.with_fields(trials=trials, goal=search.goal)
    decode = decode.with_facts(
        target_met=not search.goal.missed(best.trial.figures), optimized=True
    )
    if search.stopped:
        decode = decode.with_facts(stopped=search.stopped)
    return Run(run.prefill, decode, run.transcript)
