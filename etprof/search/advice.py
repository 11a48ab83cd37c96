"""Measures programs, and then checks the advice that their findings would give the user."""

from collections.abc import Mapping, Sequence

from etprof.errors import EtprofError
from etprof.lowering.built_program import Built, Plan
from etprof.measure import programs
from etprof.measure.time.timing_loop import Baseline
from etprof.model.workload import Workload
from etprof.search import recipe_checks, repair, rewrite_checks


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
            results[name] = rewrite_checks.add_checks(result)
    return results


def measure_one(workload: Workload, built: Built, plan: Plan) -> Built:
    result = measure_and_advise(workload, {"only": built}, plan)["only"]
    if isinstance(result, EtprofError):
        raise result
    return result
