"""Builds and measures each recipe that a search proposes, and keeps track of the best so far."""

import math
from dataclasses import dataclass, replace

from etprof.analysis import words
from etprof.analysis.accuracy import quality
from etprof.analysis.evidence import Evidence
from etprof.analysis.findings.accuracy.wrong_values import backend_mismatch
from etprof.errors import EtprofError, Kind
from etprof.lowering.built_program import Built, Plan
from etprof.lowering.recipes import Blueprint
from etprof.measure.error import error_loop
from etprof.measure.time import timing_loop
from etprof.model.inputs import Batch
from etprof.model.workload import Workload
from etprof.records.measurement import Trial
from etprof.records.recipe import PLACES, Recipe
from etprof.search import repair
from etprof.search.benchmark import LEAST_GAIN, benchmark
from etprof.search.goal import TIME, Goal, worst_sqnr_db

_TRACED_RUNS = 2
# While the target is missed, a candidate this much more accurate wins even if it is slower.
_BETTER_DB = 3
# If the runtime's SQNR is this far below the simulation's, it may be computing a layer wrongly.
_UNEXPLAINED_DB = 6


@dataclass
class Candidate:
    """A recipe, its row in the `trials` table, and its built program if still needed."""

    recipe: Recipe
    trial: Trial
    built: Built | None = None


@dataclass
class Search:
    """The state of one search. The first candidate is the starting point."""

    blueprint: Blueprint  # the starting point's model and recipe
    workload: Workload  # candidates are confirmed on its samples
    searched: list[Batch]  # the batches that simulations run on
    goal: Goal
    plan: Plan

    def __post_init__(self) -> None:
        self.candidates: list[Candidate] = []
        self.first_error: EtprofError | None = None

    @property
    def best(self) -> Candidate | None:
        """The best candidate so far, or None until some recipe has built and run."""
        return next((each for each in reversed(self.candidates) if each.trial.kept), None)

    @property
    def recipe(self) -> Recipe:
        """The recipe that the next change starts from."""
        return self.best.recipe if self.best else self.blueprint.recipe

    @property
    def is_goal_met(self) -> bool:
        return self.best is not None and self.best.trial.sqnr_db >= self.goal.min_sqnr_db

    def record(self, recipe: Recipe, trial: Trial, built: Built | None = None) -> Trial:
        """Add a candidate. Without `built`, it was only simulated, or it failed."""
        self.candidates.append(Candidate(recipe, replace(trial, recipe=recipe.named()), built))
        return trial

    def try_recipe(self, change: str, recipe: Recipe, simulated_db: float = math.nan) -> Trial:
        """Build, measure and judge a recipe. If the backend fails on a layer, work around it."""
        self.plan.progress(f"Trying: {change}")
        trial = Trial(recipe.keep_float, math.nan, simulated_db, change=change)
        blueprint = replace(self.blueprint, recipe=recipe)
        built = repair.attempt(blueprint, self.plan)
        if _was_interrupted(built):
            built = repair.attempt(blueprint, self.plan)
        if isinstance(built, repair.Failure):
            repaired = repair.work_around(blueprint, built, self.plan)
            error = repair.explain(built, repaired)
            self.first_error = self.first_error or error
            reason = f"{error.stage} failed{f' at {error.layer}' if error.layer else ''}."
            failed = replace(trial, reason=reason, unmeasured=_was_interrupted(built))
            self.record(recipe, failed)
            if not repaired.built:
                return failed
            built, change = repaired.built, self._describe_workaround(change, recipe, error.recipe)
            recipe = error.recipe
            trial = replace(trial, keep_float=recipe.keep_float, change=change)

        trial = self._judge(trial, built)
        # A search for speed has already timed this program. Other searches time all programs at the
        # end.
        is_needed = trial.kept or self.goal.minimize != TIME
        self.record(recipe, trial, built if is_needed else None)
        if workaround := self._avoid_wrong_layers(recipe, trial, built):
            change = self._describe_workaround(change, recipe, workaround)
            return self.try_recipe(change, workaround, simulated_db)
        return trial

    def trace(self, built: Built) -> Built:
        """Return `built` with a few traced runs added, which give each layer's time."""
        example_only, short_plan = (
            Workload(self.workload.example),
            replace(self.plan, runs=_TRACED_RUNS),
        )
        traced = timing_loop.add_times(example_only, {"only": built}, short_plan)["only"]
        return built if isinstance(traced, EtprofError) else traced

    def _describe_workaround(self, change: str, old: Recipe, new: Recipe) -> str:
        parts = [change] if len(self.candidates) > 1 else []
        parts += [name for name in new.rewrites if name not in old.rewrites]
        for field, outcome in PLACES.items():
            if added := [each for each in getattr(new, field) if each not in getattr(old, field)]:
                parts.append(f"keep {words.places(added)} {outcome}")
        return "; ".join(parts)

    def _judge(self, trial: Trial, built: Built) -> Trial:
        """Fill in the trial's measurements, and decide whether it is the new best."""
        summary = Evidence(built.measurement).summary
        in_float = 100 - summary["quantized_macs_pct"]
        trial = replace(trial, pte_bytes=summary["pte_bytes"], float_macs_pct=in_float)
        try:
            try:
                return self._compare_with_best(trial, built)
            # the program has run before, so retry in case the machine was at fault
            except EtprofError:
                return self._compare_with_best(trial, built)
        except EtprofError as error:
            if not self.best:
                raise
            reason = f"{error.stage} failed twice: {error.cause.splitlines()[0]}"
            return replace(trial, reason=reason, unmeasured=True)

    def _measure_sqnr_db(self, built: Built) -> float:
        """Return the lower of the SQNRs on the samples and on the search's own batches."""
        workloads = [self.workload]
        if self.searched is not self.workload.samples:
            workloads.append(replace(self.workload, samples=self.searched))
        outputs_only = replace(built, probed=False)
        return min(
            worst_sqnr_db(error_loop.add_errors(each, outputs_only, self.plan))
            for each in workloads
        )

    def _compare_with_best(self, trial: Trial, built: Built) -> Trial:
        """Compare by accuracy until the target is met, and by time after that."""
        trial = replace(trial, sqnr_db=self._measure_sqnr_db(built))
        if not self.best:
            return replace(trial, kept=True, reason="It builds." if self.candidates else "")
        target_db, best_db = self.goal.min_sqnr_db, self.best.trial.sqnr_db
        if trial.sqnr_db < min(target_db, best_db) or trial.sqnr_db == -math.inf:
            return replace(trial, reason="It misses the target.")

        is_faster, needed_db = False, best_db
        if self.goal.minimize == TIME:
            assert self.best.built
            outcome = benchmark(self.best.built, built, self.workload.example, self.plan)
            trial = replace(trial, et_ms=outcome.et_ms, speedup=outcome.speedup)
            is_faster, needed_db = outcome.is_faster, best_db + _BETTER_DB
        if best_db < target_db <= trial.sqnr_db:
            return replace(trial, kept=True, reason="It meets the target.")
        if best_db < target_db and trial.sqnr_db > needed_db:
            return replace(trial, kept=True, reason="It is nearer the target.")
        if is_faster:
            return replace(trial, kept=True, reason="It is faster.")
        if trial.speedup < 1 / LEAST_GAIN:
            return replace(trial, reason="It is not faster.")
        return replace(trial, reason="It gains nothing beyond noise.")

    def _avoid_wrong_layers(self, recipe: Recipe, trial: Trial, built: Built) -> Recipe | None:
        """If the error is far larger than expected, look for layers that the backend gets wrong."""
        is_float = recipe.format.is_float32
        expected_db = trial.simulated_sqnr_db - _UNEXPLAINED_DB
        if math.isnan(expected_db):
            expected_db = quality.ROUNDING_DB if is_float else self.goal.min_sqnr_db
        is_rejected_rewrite = is_float and not trial.kept
        if not trial.sqnr_db < expected_db or is_rejected_rewrite:
            return None
        probed = error_loop.add_errors(self.workload, self.trace(built), self.plan)
        for finding in backend_mismatch(Evidence(probed.measurement)):
            if finding.recipe and finding.recipe.keep_portable != recipe.keep_portable:
                return recipe.adding(keep_portable=finding.recipe.keep_portable)
        return None


def _was_interrupted(result: Built | repair.Failure) -> bool:
    """Return whether the run failed for an outside reason: a killed worker or lost connection."""
    if not isinstance(result, repair.Failure):
        return False
    return result.error.kind in (Kind.KILLED, Kind.CONNECTION)
