"""Looks for layers that the backend computes wrongly, when a candidate's error is unexpected."""

import math
from collections.abc import Iterable
from dataclasses import replace

from etprof.analysis.accuracy import quality
from etprof.analysis.evidence import Evidence
from etprof.analysis.findings.accuracy.wrong_values import backend_mismatch
from etprof.lowering.built_program import Built, Plan
from etprof.measure.error import error_loop
from etprof.model.inputs import Batch
from etprof.model.workload import Workload
from etprof.records.goal import Goal
from etprof.records.measurement import Trial
from etprof.records.recipe import Recipe

# If the runtime's SQNR is this far below the simulation's, it may be computing a layer wrongly.
_UNEXPLAINED_DB = 6
_PROBED_SAMPLES = 4


def is_error_unexpected(recipe: Recipe, trial: Trial, goal: Goal) -> bool:
    is_float = recipe.format.is_float32
    expected_db = min(trial.simulated_sqnr_db, quality.ROUNDING_DB) - _UNEXPLAINED_DB
    if math.isnan(trial.simulated_sqnr_db):
        expected_db = quality.ROUNDING_DB if is_float else goal.min_sqnr_db
    is_rejected_rewrite = is_float and not trial.kept
    return trial.sqnr_db < expected_db and not is_rejected_rewrite


def find_workaround(recipe: Recipe, traced: Built, workload: Workload, plan: Plan) -> Recipe | None:
    """The recipe with the wrong layers kept out of the delegate, if there are any."""
    few = replace(workload, samples=_samples_to_probe(workload, traced))
    probed = error_loop.add_errors(few, replace(traced, probed=True), plan)
    for finding in backend_mismatch(Evidence(probed.measurement)):
        if finding.recipe and finding.recipe.keep_portable != recipe.keep_portable:
            return recipe.adding(keep_portable=finding.recipe.keep_portable)
    return None


def _samples_to_probe(workload: Workload, built: Built) -> Iterable[Batch]:
    """The first few samples and each output's worst, since probing every layer is slow."""
    if workload.subject and workload.subject.stateful:
        return workload.samples
    worst = {output.metrics["worst_sample"] for output in built.measurement.outputs}
    numbered = enumerate(workload.samples)
    return [batch.copy() for n, batch in numbered if n < _PROBED_SAMPLES or n in worst]
