"""Tries channels_last inputs on the runtime, before a finding offers them.

The layout spreads from the input to later tensors. Many portable kernels then refuse to run, some,
such as `flip`, return wrong values, and XNNPACK fails on a tensor with one channel. None of this
shows in a simulation, so the program is built.
"""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from etprof.analysis.accuracy import quality
from etprof.analysis.evidence import Evidence
from etprof.analysis.findings import speed
from etprof.errors import EtprofError, Kind
from etprof.lowering.built_program import Built, Plan
from etprof.lowering.recipes import Blueprint
from etprof.measure.error import error_loop
from etprof.model.inputs import Data
from etprof.model.workload import Workload
from etprof.records.measurement import LayoutCheck, Output
from etprof.search import repair
from etprof.search.benchmark import LEAST_GAIN, benchmark

_MOST_SAMPLES = 4
_MOST_DROP_DB = 3
_NOT_COMPARABLE = "its outputs could not be compared with the model's"


def add_check(
    workload: Workload, built: Built, plan: Plan, blueprint: Blueprint | None = None
) -> Built:
    """Try the layout if a finding would offer it. Pass `blueprint` if `built` has no graphs."""
    blueprint = built.graphs.blueprint if built.graphs else blueprint
    if not blueprint or not _can_judge(workload, built, blueprint):
        return built
    if not speed.could_gain_from_channels_last(Evidence(built.measurement)):
        return built
    plan.progress("Trying channels_last")
    quiet_plan = replace(plan, metrics={}, progress=lambda _: None)
    with suppress(EtprofError):  # the finding then says that the layout was not tried
        return built.with_fields(layout_check=_try(workload, built, blueprint, quiet_plan))
    return built


def _can_judge(workload: Workload, built: Built, blueprint: Blueprint) -> bool:
    """Zeros look the same in any layout, and a graph that was given keeps its own layout."""
    if not built.can_run or workload.is_blank or blueprint.subject.given:
        return False
    if blueprint.subject.stateful:  # a wrong value can wait in the state for any number of calls
        return False
    calibration = blueprint.calibration
    is_used_up = isinstance(calibration, Data) and calibration.is_one_shot
    return not (blueprint.calibrates and is_used_up)


def _try(workload: Workload, built: Built, blueprint: Blueprint, plan: Plan) -> LayoutCheck | None:
    """Return None if the trial says nothing about the layout."""
    recipe = blueprint.recipe.adding(options={"channels_last": True})
    subject = replace(blueprint.subject, channels_last=True, notes=[])
    changed = repair.attempt(replace(blueprint, subject=subject, recipe=recipe), plan)
    if isinstance(changed, repair.Failure):
        if changed.error.kind not in repair.AVOIDABLE:
            return None
        return LayoutCheck(failure="the program did not build or run")

    samples = [batch.copy() for batch in itertools.islice(workload.samples, _MOST_SAMPLES)]
    few = replace(workload, samples=samples)
    old_outputs = _outputs(few, built, plan)
    if not quality.readings(old_outputs):
        return None
    try:
        new_outputs = _outputs(few, changed, plan)
    except EtprofError as error:
        if error.kind not in (*repair.AVOIDABLE, Kind.OTHER):  # such as a lost connection
            raise
        return LayoutCheck(failure=_NOT_COMPARABLE)
    if failure := _loss_of_accuracy(old_outputs, new_outputs):
        return LayoutCheck(failure=failure)

    if built.is_simulated:
        before, after = (Evidence(each.measurement).summary for each in (built, changed))
        speedup = before["et_cycles"] / after["et_cycles"]
    else:
        speedup = benchmark(built, changed, workload.example, plan).speedup
    if not speedup >= LEAST_GAIN:
        return LayoutCheck(failure="the program was not measurably faster")
    return LayoutCheck(speedup)


def _outputs(workload: Workload, built: Built, plan: Plan) -> Sequence[Output]:
    return error_loop.add_errors(workload, replace(built, probed=False), plan).measurement.outputs


def _loss_of_accuracy(old_outputs: Sequence[Output], new_outputs: Sequence[Output]) -> str:
    """Judge each output, since one that was poor already would hide another's fall."""
    if len(quality.readings(new_outputs)) < len(quality.readings(old_outputs)):
        return _NOT_COMPARABLE
    for old, new in quality.paired(old_outputs, new_outputs):
        if new.sqnr_db < min(old.sqnr_db - _MOST_DROP_DB, quality.ROUNDING_DB):
            return f"the SQNR went from {old.sqnr_db:z.1f} to {new.sqnr_db:z.1f} dB"
    return ""
