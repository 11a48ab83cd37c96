"""Builds and measures each recipe that a search proposes, and keeps track of the best so far."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from etprof.analysis import words
from etprof.analysis.evidence import Evidence
from etprof.errors import EtprofError, Kind
from etprof.formats.trial_log import TrialLog
from etprof.lowering import build, interface, recipes
from etprof.lowering.built_program import Built, Plan
from etprof.lowering.etrecord_file import add_etrecord_during
from etprof.lowering.recipes import Blueprint
from etprof.measure.error import error_loop
from etprof.measure.time import timing_loop
from etprof.model.inputs import Batch
from etprof.model.workload import Workload
from etprof.records.goal import FLOAT_MACS, MEMORY, SIZE, SQNR, TIME, Goal, memory_figure
from etprof.records.measurement import SAMPLES, Trial
from etprof.records.recipe import EMBEDDING_BITS, FLOAT32, PLACES, Recipe
from etprof.search import ahead, repair, wrong_layers
from etprof.search import goal as goals
from etprof.search.benchmark import LEAST_GAIN, benchmark

Result = TypeVar("Result")

_TRACED_RUNS, _TIMED_RUNS = 2, 9
# While the goal is missed, a candidate wins with this share of the shortfall, even if it is slower.
_NEARER = 0.9
_SMALLER = {SIZE: 0.99, MEMORY: 0.97}  # a candidate must take less than this share of the best's
_LEAST_PATIENCE_S = 2


class OutOfTime(BaseException):
    """`time_limit_s` has passed. Like KeyboardInterrupt, it gets past every handler of errors."""


@dataclass
class Candidate:
    """A recipe, its row in the `trials` table, and its program if one was built."""

    recipe: Recipe
    trial: Trial
    built: Built | None = None
    has_failed: bool = False  # it did not build, or did not run
    is_for_comparison: bool = False  # it is for another backend, so it cannot be the result


@dataclass
class Search:
    """The state of one search. The first candidate is the starting point."""

    blueprint: Blueprint  # the starting point's model and recipe
    workload: Workload  # candidates are confirmed on its samples
    searched: list[Batch]  # the batches that simulations run on
    goal: Goal
    plan: Plan
    deadline: float = math.inf  # by `time.monotonic`
    log: TrialLog | None = None

    def __post_init__(self) -> None:
        self.candidates: list[Candidate] = []
        self.first_error: EtprofError | None = None
        self.stopped = ""  # why the search ended early, if it did
        self._ready: dict[str, Built] = {}  # the programs that were built ahead, by recipe code
        self._trial_s = 0.0  # how long the starting point took to build and measure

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
        return self.best is not None and not self.goal.missed(self.best.trial.figures)

    @property
    def float_candidate(self) -> Candidate | None:
        """The first float32 program that was built."""
        built = (each for each in self.candidates if each.built)
        return next((each for each in built if each.recipe.is_all_float32), None)

    @property
    def has_own_samples(self) -> bool:
        """Whether the user gave both kinds of data, so that no build ever reads the samples."""
        return self.workload.source == SAMPLES and not isinstance(self.workload.calibration, list)

    @property
    def patience_s(self) -> float:
        """About how long the simulations of single layers may take."""
        return max(self._trial_s, _LEAST_PATIENCE_S)

    def check_time(self, needed_s: float = 0) -> None:
        if self.best and time.monotonic() + needed_s > self.deadline:
            raise OutOfTime

    @contextmanager
    def ending_early(self) -> Iterator[None]:
        """The time limit or Stop ends this block, and the search goes on with the best so far."""
        try:
            yield
        except OutOfTime:
            self.stopped = "time limit"
        except KeyboardInterrupt:
            if not self.best:
                raise
            self.stopped = "interrupted"

    def without_formats(self) -> Recipe:
        """The best recipe in float32, with only the starting recipe's own choices for layers."""
        start = self.blueprint.recipe
        return replace(
            start.with_base(FLOAT32),
            rewrites=self.recipe.rewrites,
            keep_portable=self.recipe.keep_portable,
            corrections=start.corrections,
            options=self.recipe.options,
        )

    def can_build(self, recipe: Recipe) -> bool:
        """Whether the backend accepts the recipe's formats."""
        try:
            recipes.resolve(recipe, None)
        except EtprofError:
            return False
        return True

    def find(self, recipe: Recipe) -> Candidate | None:
        """The candidate that was built from this recipe, or that failed to build."""
        tried = (each for each in self.candidates if each.built or each.has_failed)
        return next((each for each in tried if each.recipe == recipe), None)

    def record(self, recipe: Recipe, trial: Trial, built: Built | None = None) -> Trial:
        """Add a candidate. Without `built`, it was only simulated, or it failed."""
        self.candidates.append(Candidate(recipe, replace(trial, recipe=recipe.named()), built))
        self.write_log()
        return trial

    def write_log(self) -> None:
        if self.log:
            self.log.write(each.trial for each in self.candidates)

    @staticmethod
    def describe_failure(error: EtprofError) -> str:
        return f"{error.stage} failed: {error.cause.splitlines()[0]}"

    def try_once(self, change: str, recipe: Recipe, simulated_db: float = math.nan) -> Candidate:
        """Like `try_recipe`, but a recipe that was tried before is not built again."""
        if known := self.find(recipe):
            return known
        self.try_recipe(change, recipe, simulated_db)
        return self.candidates[-1]

    def try_recipe(self, change: str, recipe: Recipe, simulated_db: float = math.nan) -> Trial:
        """Build, measure and judge a recipe. If the backend fails on a layer, work around it."""
        # fp32 is always among the candidates, so it is built whatever the time.
        if self.float_candidate or not recipe.is_all_float32:
            self.check_time(self._trial_s)
        self.plan.progress(f"Trying: {change}")
        began = time.monotonic()
        trial = Trial(recipe.keep_float, math.nan, simulated_db, change=change)
        blueprint = replace(self.blueprint, recipe=recipe)
        built = self._ready.pop(recipe.code, None) or repair.attempt(blueprint, self.plan)
        if _was_interrupted(built):
            built = repair.attempt(blueprint, self.plan)
        if isinstance(built, repair.Failure):
            repaired = repair.work_around(blueprint, built, self.plan)
            error = repair.explain(built, repaired)
            self.first_error = self.first_error or error
            reason = f"{error.stage} failed{f' at {error.layer}' if error.layer else ''}."
            failed = replace(trial, reason=reason, unmeasured=_was_interrupted(built))
            self.record(recipe, failed)
            self.candidates[-1].has_failed = True
            if not repaired.built:
                return failed
            built, change = repaired.built, self._describe_workaround(change, recipe, error.recipe)
            recipe = error.recipe
            trial = replace(trial, keep_float=recipe.keep_float, change=change)

        trial, measured = self._judge(trial, built)
        self._trial_s = self._trial_s or time.monotonic() - began
        self.record(recipe, trial, measured if trial.kept else _without_graphs(measured))
        if workaround := measured and self._avoid_wrong_layers(recipe, trial, measured):
            change = self._describe_workaround(change, recipe, workaround)
            return self.try_recipe(change, workaround, simulated_db)
        return trial

    def build_during(self, task: Callable[[], Result], coming: Sequence[Recipe]) -> Result:
        """Run `task`, which must time nothing, while spare cores build recipes that will be tried.

        That pays for those that will probably lose. The winner is built again, for its graphs.
        """

        def run_once(built: Built, plan: Plan) -> Built:
            repair.run_example(built, self.blueprint, plan)
            return _without_graphs(built) or built

        has_time = time.monotonic() + 2 * self._trial_s < self.deadline
        wanted = {each.code: replace(self.blueprint, recipe=each) for each in coming if has_time}
        results = []
        self._ready |= ahead.build_all(wanted, self.plan, run_once, lambda: results.append(task()))
        return results[0]

    def try_float(self) -> None:
        """Build fp32. Where the backend cannot run it, build it for the default one, to compare."""
        if self.float_candidate:
            return
        start = self.without_formats()
        options = {name: value for name, value in start.options.items() if name != EMBEDDING_BITS}
        recipe = replace(start, keep_float=(), formats={}, corrections=(), options=options)
        is_simulated = any(each.built and each.built.is_simulated for each in self.candidates)
        if self.can_build(recipe) and not is_simulated:
            self.try_once(FLOAT32, recipe)
            return
        self.plan.progress("Building fp32, for comparison")
        layout = {name: value for name, value in options.items() if name == "channels_last"}
        recipe, backend = recipes.resolve(Recipe(FLOAT32, options=layout), None)
        trial = Trial((), math.nan, math.nan, change=f"{FLOAT32} on {recipe.backend}")
        built = repair.attempt(replace(self.blueprint, recipe=recipe, backend=backend), self.plan)
        if isinstance(built, repair.Failure):
            self.record(recipe, replace(trial, reason=self.describe_failure(built.error)))
            return
        trial, built = self._measure(trial, built)
        self.record(recipe, replace(trial, reason="It is only for comparison."), built)
        self.candidates[-1].is_for_comparison = True

    def trace(self, built: Built) -> Built:
        """Return `built` with a few traced runs added, which give each layer's time."""
        return self.trace_together({"only": built}, _TRACED_RUNS).get("only", built)

    def trace_together(
        self, builds: Mapping[str, Built], runs: int = _TIMED_RUNS
    ) -> dict[str, Built]:
        """Time the programs in interleaved runs. One that fails is left out."""
        workload = self.workload
        if not {"speedup", "torch_ms"}.intersection(self.goal.names):
            workload = Workload(workload.example)  # so that PyTorch is not timed
        traced = timing_loop.add_times(workload, builds, replace(self.plan, runs=runs))
        return {name: each for name, each in traced.items() if isinstance(each, Built)}

    def _describe_workaround(self, change: str, old: Recipe, new: Recipe) -> str:
        parts = [change] if len(self.candidates) > 1 else []
        parts += [name for name in new.rewrites if name not in old.rewrites]
        for field, outcome in PLACES.items():
            if added := [each for each in getattr(new, field) if each not in getattr(old, field)]:
                parts.append(f"keep {words.places(added)} {outcome}")
        return "; ".join(parts)

    def _judge(self, trial: Trial, built: Built) -> tuple[Trial, Built | None]:
        """Fill in the trial's measurements, and decide whether it is the new best."""

        def measure_and_compare() -> tuple[Trial, Built]:
            measured, with_errors = self._measure(trial, built)
            return self._compare_with_best(measured, with_errors), with_errors

        try:
            try:
                return measure_and_compare()
            # the program has run before, so retry in case the machine was at fault
            except EtprofError:
                return measure_and_compare()
        except EtprofError as error:
            if not self.best:
                raise
            reason = f"{error.stage} failed twice: {error.cause.splitlines()[0]}"
            return replace(trial, reason=reason, unmeasured=True), None

    def _measure(self, trial: Trial, built: Built) -> tuple[Trial, Built]:
        """Measure what the goal needs. The program is returned with the errors of its outputs."""
        add_errors = partial(error_loop.add_errors, self.workload, plan=self.plan)
        built = add_etrecord_during(add_errors, replace(built, probed=False))
        needs_run = self.goal.minimize == MEMORY or self.goal != goals.on_accuracy(self.goal)
        timed = self.trace_together({"only": built}).get("only", built) if needs_run else built
        figures = goals.figures_of(timed.measurement, self.goal)
        # A limit on the SQNR must hold on the search's own batches too.
        if SQNR in self.goal.names and self.searched is not self.workload.samples:
            own = replace(self.workload, samples=self.searched)
            plan = replace(self.plan, metrics={})
            outputs = error_loop.add_errors(own, built, plan).measurement.outputs
            figures[SQNR] = min(figures[SQNR], goals.worst_sqnr_db(outputs))
        summary = Evidence(built.measurement).summary
        trial = replace(trial, figures=figures, sqnr_db=figures[SQNR])
        in_float = 100 - summary["quantized_macs_pct"]
        return replace(trial, pte_bytes=summary["pte_bytes"], float_macs_pct=in_float), built

    def _compare_with_best(self, trial: Trial, built: Built) -> Trial:
        """Compare by nearness to the goal until it is met, and by its cost after that."""
        if not self.best:
            return replace(trial, kept=True, reason="It builds." if self.candidates else "")
        best, minimize = self.best.trial, self.goal.minimize
        own_gaps = goals.shortfalls(self.goal, trial.figures)
        best_gaps = goals.shortfalls(self.goal, best.figures)
        if own_gaps > best_gaps or trial.sqnr_db == -math.inf:
            return replace(trial, reason="It misses the target.")

        is_faster = False
        if minimize == TIME or self._is_rewrite(built):
            assert self.best.built
            outcome = benchmark(self.best.built, built, self.workload.example, self.plan)
            trial = replace(trial, et_ms=outcome.et_ms, speedup=outcome.speedup)
            is_faster = outcome.is_faster
        if any(best_gaps) and not any(own_gaps):
            return replace(trial, kept=True, reason="It meets the target.")
        share = 1 if minimize == FLOAT_MACS else _NEARER
        if any(own < share * gap for own, gap in zip(own_gaps, best_gaps)):
            return replace(trial, kept=True, reason="It is nearer the target.")
        if minimize in _SMALLER:
            own_cost, best_cost = cost_of(trial, self.goal), cost_of(best, self.goal)
            noun = "is smaller" if minimize == SIZE else "takes less memory"
            if own_cost < _SMALLER[minimize] * best_cost:
                return replace(trial, kept=True, reason=f"It {noun}.")
            if not is_faster or own_cost * _SMALLER[minimize] > best_cost:
                least = f"{1 - _SMALLER[minimize]:.0%}"
                return replace(trial, reason=f"It does not save {least} of the {minimize}.")
        if is_faster:
            return replace(trial, kept=True, reason="It is faster.")
        if trial.speedup < 1 / LEAST_GAIN:
            return replace(trial, reason="It is not faster.")
        return replace(trial, reason="It gains nothing beyond noise.")

    def _is_rewrite(self, built: Built) -> bool:
        """Whether the program has more rewrites than the best, and so was tried for its speed."""
        added = set(built.measurement.recipe.rewrites) - set(self.recipe.rewrites)
        return bool(added) and self.goal.minimize != FLOAT_MACS and not built.is_simulated

    def _avoid_wrong_layers(self, recipe: Recipe, trial: Trial, built: Built) -> Recipe | None:
        if not wrong_layers.is_error_unexpected(recipe, trial, self.goal):
            return None
        self.check_time(self._trial_s)
        if not built.graphs:  # it was built ahead
            blueprint = replace(self.blueprint, recipe=recipe)
            again = build.build_program(blueprint, build.make_folder(blueprint, None))
            built = again.with_fields(outputs=built.measurement.outputs)
        return wrong_layers.find_workaround(recipe, self.trace(built), self.workload, self.plan)


def cost_of(trial: Trial, goal: Goal) -> float:
    """The value of what the goal minimizes."""
    if goal.minimize == MEMORY:
        return trial.figures.get(memory_figure(trial.figures), math.nan)
    costs = {TIME: trial.et_ms, SIZE: trial.pte_bytes, FLOAT_MACS: trial.float_macs_pct}
    return costs[goal.minimize]


def _without_graphs(built: Built | None) -> Built | None:
    """Free the copy of the weights that a rejected program's graphs hold. It can still be timed."""
    if built is None or built.graphs is None or built.is_simulated or not built.measurement.method:
        return built
    changes = interface.describe_changes(built.graphs.blueprint.subject, built.measurement.method)
    return replace(built.with_fields(interface_changes=changes), graphs=None)


def _was_interrupted(result: Built | repair.Failure) -> bool:
    """Return whether the run failed for an outside reason: a killed worker or lost connection."""
    if not isinstance(result, repair.Failure):
        return False
    return result.error.kind in (Kind.KILLED, Kind.CONNECTION)
