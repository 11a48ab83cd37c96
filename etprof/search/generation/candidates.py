"""Builds a language model's recipes, and measures each on the user's prompts."""

import math
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from etprof.analysis.generation.evidence import GenerationEvidence
from etprof.analysis.summary import ratio
from etprof.analysis.tables import Tables
from etprof.errors import EtprofError
from etprof.lowering.built_program import Built, Plan
from etprof.model.inputs import Batch
from etprof.records.generation import Transcript
from etprof.records.goal import MEMORY, SIZE, TIME, memory_figure
from etprof.records.measurement import Trial
from etprof.records.recipe import Recipe
from etprof.scenarios.generation import phases
from etprof.scenarios.generation.float_model import FloatModel
from etprof.scenarios.generation.program import LanguageProgram, build_program
from etprof.scenarios.generation.prompts import Task
from etprof.search import repair
from etprof.search.benchmark import benchmark
from etprof.search.candidates import Candidate, Search, cost_of
from etprof.search.cures import rewrite_checks
from etprof.search.generation.figures import ACCURACY, on_accuracy

# To replace the best candidate, another must cost less than this share of what the best costs.
WORTH_HAVING = {TIME: 0.95, SIZE: 0.98, MEMORY: 0.97}
_GAINS = {TIME: "is faster", SIZE: "is smaller", MEMORY: "takes less memory"}


class Run(NamedTuple):
    """One program's measurements on the prompts."""

    prefill: Built
    decode: Built
    transcript: Transcript

    @property
    def evidence(self) -> GenerationEvidence:
        prefill, decode = Tables(self.prefill.measurement), Tables(self.decode.measurement)
        return GenerationEvidence(prefill, decode, self.transcript)


@dataclass(kw_only=True)
class GenerationSearch(Search):
    """A search whose candidates are judged by their answers. A trial's time is a decode step's."""

    float_model: FloatModel
    task: Task
    runs: dict[str, Run] = field(default_factory=dict)  # by `Recipe.code`
    # Also by `Recipe.code`. Only the best candidate's program is kept, because graphs are large.
    programs: dict[str, LanguageProgram] = field(default_factory=dict)
    build_s: float = 0.0  # how long the last candidate took to build and measure

    @property
    def best_program(self) -> LanguageProgram:
        return self.programs[self.recipe.code]

    def run_of(self, candidate: Candidate) -> Run:
        return self.runs[candidate.recipe.code]

    def confirm(
        self, change: str, recipe: Recipe, simulated: dict[str, float] | None = None
    ) -> Candidate:
        """Build, measure and judge a recipe, unless that was done before."""
        if known := self.find(recipe):
            return known
        self.check_time(self.build_s)
        self.plan.progress(f"Trying: {change}")
        began = time.monotonic()
        figures = {f"simulated_{name}": value for name, value in (simulated or {}).items()}
        trial = Trial(recipe.keep_float, math.nan, math.nan, change=change, figures=figures)
        try:
            program, run = self._build_and_measure(recipe)
        except EtprofError as error:
            if not self.best:
                raise
            self.record(
                recipe, replace(trial, reason=self.describe_failure(error), unmeasured=True)
            )
            self.candidates[-1].has_failed = True
            return self.candidates[-1]
        self.build_s = time.monotonic() - began
        self.runs[recipe.code], self.programs[recipe.code] = run, program
        trial = self._judge_against_best(self.with_figures(trial, run), program)
        self.record(recipe, trial, run.decode)
        self.programs = {self.recipe.code: self.best_program}
        return self.candidates[-1]

    def _build_and_measure(self, recipe: Recipe) -> tuple[LanguageProgram, Run]:
        blueprint = replace(self.blueprint, recipe=recipe)
        with ExitStack() as stack:
            program = build_program(blueprint, None, stack)
            return program, self.measure(program, replace(self.plan, errors=False))

    def measure(self, program: LanguageProgram, plan: Plan) -> Run:
        try:
            prefill, decode, transcript = phases.measure(program, self.float_model, self.task, plan)
        except EtprofError as error:
            raise repair.explain_run(error, program.built, plan) from error.__cause__
        if plan.errors:  # the checks need the graphs, which a run does not keep
            prefill, decode = map(rewrite_checks.add_checks, (prefill, decode))
        return Run(replace(prefill, graphs=None), replace(decode, graphs=None), transcript)

    def with_figures(self, trial: Trial, run: Run) -> Trial:
        evidence = run.evidence
        summary, of_step = evidence.summary, evidence.decode.summary
        float_ms = self.candidates[0].trial.et_ms if self.candidates else math.nan
        names = [*ACCURACY, *self.goal.names]
        if self.goal.minimize == MEMORY:
            names.append(memory_figure(summary))
        return replace(
            trial,
            figures={**trial.figures, **{name: float(summary[name]) for name in names}},
            sqnr_db=of_step["sqnr_db"],
            et_ms=of_step["et_ms"],
            pte_bytes=summary["pte_bytes"],
            float_macs_pct=100 - of_step["quantized_macs_pct"],
            speedup=ratio(float_ms, of_step["et_ms"]),
        )

    def _judge_against_best(self, trial: Trial, program: LanguageProgram) -> Trial:
        """Compare by nearness to the goal until it is met, and by its cost after that."""
        if not self.best:
            return replace(trial, kept=True)
        goal, best = self.goal, self.best.trial
        own_gaps, best_gaps = (
            (on_accuracy(goal).shortfall(each.figures), goal.shortfall(each.figures))
            for each in (trial, best)
        )
        if own_gaps > best_gaps:
            return replace(trial, reason="It misses the target.")
        if own_gaps < best_gaps:
            reason = "It is nearer the target." if any(own_gaps) else "It meets the target."
            return replace(trial, kept=True, reason=reason)
        if self._costs_less(trial, program):
            return replace(trial, kept=True, reason=f"It {_GAINS[goal.minimize]}.")
        return replace(trial, reason=f"It saves no {goal.minimize} worth having.")

    def _costs_less(self, trial: Trial, program: LanguageProgram) -> bool:
        assert self.best
        if self.goal.minimize != TIME:
            least_gain = WORTH_HAVING[self.goal.minimize]
            return cost_of(trial, self.goal) < least_gain * cost_of(self.best.trial, self.goal)
        # The trials' own times are from separate runs. Time a decode step of both, interleaved.
        prompt = self.task.prompts[0]
        _, inputs = program.convention.step(prompt[-1:], len(prompt))
        step = Batch(tuple(map(torch.from_numpy, inputs)))
        return benchmark(self.best_program.built, program.built, step, self.plan).is_faster
