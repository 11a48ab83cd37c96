"""Holds the best program so far, and the record of every recipe that was tried against it."""

import math
from dataclasses import replace

from etprof.analysis import words
from etprof.analysis.accuracy import quality
from etprof.analysis.tables import Tables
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
from etprof.search.benchmark import LEAST_GAIN, race
from etprof.search.data import worst_sqnr_db

_TRACED_RUNS = 2
_BETTER_DB = 3  # by which a program that misses the target must beat another that does
_UNEXPLAINED_DB = 6  # a runtime that is this far below the simulation may be computing wrongly


def _was_interrupted(result: Built | repair.Failure) -> bool:
    """Whether a build failed to run for a reason that is not its own."""
    return isinstance(result, repair.Failure) and result.error.kind in (
        Kind.KILLED,
        Kind.CONNECTION,
    )


class Contest:
    def __init__(
        self,
        blueprint: Blueprint,
        workload: Workload,
        searched: list[Batch],
        target_db: float,
        plan: Plan,
    ) -> None:
        self.blueprint, self.workload, self.searched = blueprint, workload, searched
        self.target_db, self.plan = target_db, plan
        self.trials: list[Trial] = []
        self.start: Built | None = None  # None if the starting recipe does not build
        self.best: Built | None = None
        self.best_db = -math.inf
        self.first_error: EtprofError | None = None

    @property
    def recipe(self) -> Recipe:
        """Of the best program, or the starting one until there is any."""
        return (self.best and self.best.artifacts.recipe) or self.blueprint.recipe

    def enter(self, change: str, recipe: Recipe, simulated_db: float = math.nan) -> Trial:
        """Try a recipe, and any way round a fault of the backend's that it meets."""
        self.plan.progress(f"Trying: {change}")
        trial = Trial(recipe.keep_float, math.nan, simulated_db, change=change)
        blueprint = replace(self.blueprint, recipe=recipe)
        built = repair.attempt(blueprint, self.plan)
        if _was_interrupted(built):
            built = repair.attempt(blueprint, self.plan)
        if isinstance(built, repair.Failure):
            mended = repair.mend(blueprint, built, self.plan)
            error = repair.explain(built, mended)
            self.first_error = self.first_error or error
            where = f" at {error.layer}" if error.layer else ""
            reason = f"{error.stage} failed{where}."
            self.trials.append(replace(trial, reason=reason, unmeasured=_was_interrupted(built)))
            if not mended.built:
                return self.trials[-1]
            built = mended.built
            trial = self._following(trial, recipe, built.artifacts.recipe)
        elif not self.trials:
            self.start = built

        trial = self._judge(trial, built)
        if way_round := self._way_round(trial, built):
            change = self._following(trial, built.artifacts.recipe, way_round).change
            return self.enter(change, way_round, simulated_db)
        return trial

    def trace(self, built: Built) -> Built:
        """A copy with a few traced runs, which say what each kernel covers and takes."""
        alone, briefly = Workload(self.workload.example), replace(self.plan, runs=_TRACED_RUNS)
        traced = timing_loop.add_times(alone, {"only": built}, briefly)["only"]
        return built if isinstance(traced, EtprofError) else traced

    def skip(self, trial: Trial) -> None:
        """Record one that was only simulated."""
        self.trials.append(trial)

    def _following(self, trial: Trial, old: Recipe | None, new: Recipe | None) -> Trial:
        """The trial of `new`, which is `old` with some layers taken out of harm's way."""
        assert old and new
        parts = [trial.change] if len(self.trials) > 1 else []
        parts += [name for name in new.rewrites if name not in old.rewrites]
        for name, fate in PLACES.items():
            if added := [each for each in getattr(new, name) if each not in getattr(old, name)]:
                parts.append(f"keep {words.places(added)} {fate}")
        return replace(trial, keep_float=new.keep_float, change="; ".join(parts))

    def _judge(self, trial: Trial, built: Built) -> Trial:
        summary = Tables(built.measurement).summary
        in_float = 100 - summary["quantized_macs_pct"]
        trial = replace(trial, pte_bytes=summary["pte_bytes"], float_macs_pct=in_float)
        try:
            try:
                trial = self._measure(trial, built)
            except EtprofError:  # it has run once, so the fault may be the machine's
                trial = self._measure(trial, built)
        except EtprofError as error:
            if not self.best:
                raise
            reason = f"{error.stage} failed twice: {error.cause.splitlines()[0]}"
            trial = replace(trial, reason=reason, unmeasured=True)
        if trial.kept:
            self.best, self.best_db = built, trial.sqnr_db
        self.trials.append(trial)
        return trial

    def _measure(self, trial: Trial, built: Built) -> Trial:
        return self._weigh(replace(trial, sqnr_db=self._measure_sqnr_db(built)), built)

    def _measure_sqnr_db(self, built: Built) -> float:
        """On the samples that were held back, and on those of the search too."""
        found = []
        for samples in (self.workload.samples, self.searched):
            workload = replace(self.workload, samples=samples)
            found.append(error_loop.add_errors(workload, replace(built, probed=False), self.plan))
            if self.searched is self.workload.samples:
                break
        return min(map(worst_sqnr_db, found))

    def _weigh(self, trial: Trial, built: Built) -> Trial:
        """Accuracy decides until the target is met, and time from then on."""
        if not self.best:
            return replace(trial, kept=True, reason="It builds." if self.trials else "")
        if trial.sqnr_db < min(self.target_db, self.best_db):
            return replace(trial, reason="It misses the target.")
        outcome = race(self.best, built, self.workload.example, self.plan)
        trial = replace(trial, et_ms=outcome.et_ms, speedup=outcome.speedup)
        if self.best_db < self.target_db <= trial.sqnr_db:
            return replace(trial, kept=True, reason="It meets the target.")
        if self.best_db < self.target_db and trial.sqnr_db > self.best_db + _BETTER_DB:
            return replace(trial, kept=True, reason="It is nearer the target.")
        if outcome.is_faster:
            return replace(trial, kept=True, reason="It is faster.")
        if outcome.speedup < 1 / LEAST_GAIN:
            return replace(trial, reason="It is not faster.")
        return replace(trial, reason="It gains nothing beyond noise.")

    def _way_round(self, trial: Trial, built: Built) -> Recipe | None:
        """The recipe that avoids a `backend-mismatch`, if the error is more than was foreseen."""
        recipe = built.artifacts.recipe
        assert recipe
        foreseen = trial.simulated_sqnr_db - _UNEXPLAINED_DB
        if math.isnan(foreseen):
            foreseen = quality.ROUNDING_DB if recipe.base == "fp32" else self.target_db
        is_rejected_rewrite = recipe.base == "fp32" and not trial.kept
        if not trial.sqnr_db < foreseen or is_rejected_rewrite:
            return None
        probed = error_loop.add_errors(self.workload, self.trace(built), self.plan)
        findings = Tables(probed.measurement).findings
        for cure in findings.loc[findings["code"] == "backend-mismatch", "recipe"]:
            if cure and cure.keep_portable != recipe.keep_portable:
                return recipe.adding(keep_portable=cure.keep_portable)
        return None
