"""Measures programs, and then checks the advice that their findings would give the user."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from etprof.errors import EtprofError
from etprof.lowering.built_program import Built, Plan
from etprof.lowering.etrecord_file import add_etrecord
from etprof.measure import programs
from etprof.measure.error import error_loop
from etprof.measure.time import timing_loop
from etprof.measure.time.timing_loop import Baseline
from etprof.model.workload import Workload
from etprof.search import repair
from etprof.search.cures import layout_check, recipe_checks, rewrite_checks


def measure_and_advise(
    workload: Workload, builds: Mapping[str, Built], plan: Plan, baselines: Sequence[Baseline] = ()
) -> dict[str, Built | EtprofError]:
    """Measure each build and check its suggested fixes. If it fails, find the layer at fault."""
    results = programs.measure(workload, builds, plan, baselines)
    for name, result in results.items():
        if isinstance(result, EtprofError):
            results[name] = repair.explain_run(result, builds[name], plan)
        elif result.probed:  # skip a search's losing candidates, whose findings are not shown
            result = recipe_checks.add_simulated_recipes(workload, result, plan)
            result = layout_check.add_check(workload, result, plan)
            results[name] = rewrite_checks.add_checks(result)
    return results


def measure_untimed(workload: Workload, built: Built, plan: Plan) -> Built:
    """Do all that needs the program's graphs, so that `measure_and_advise` only has to time it.

    The probe must know which layers the runtime fuses. One traced run shows that, and its times
    are then dropped, so other work may run meanwhile.
    """
    if not plan.errors:
        return programs.add_notes(built, workload, plan)
    traced = timing_loop.add_times(
        Workload(workload.example), {"only": built}, replace(plan, runs=1)
    )
    if isinstance(traced["only"], EtprofError):
        raise traced["only"]
    built = error_loop.add_errors(workload, traced["only"], plan)
    built = recipe_checks.add_simulated_recipes(workload, built, plan)
    built = built.with_fields(trace=None, timings={}, fixed_workload=None, environment={})
    return programs.add_notes(built, workload, plan).with_files(etdump=None)


def measure_one(workload: Workload, built: Built, plan: Plan) -> Built:
    result = measure_and_advise(workload, {"only": built}, plan)["only"]
    if isinstance(result, EtprofError):
        raise result
    return add_etrecord(result)
