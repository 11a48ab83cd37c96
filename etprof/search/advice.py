"""Measures programs for the user to see, and tries the advice that their results would give."""

from collections.abc import Mapping, Sequence

from etprof.errors import EtprofError
from etprof.lowering.built_program import Built, Plan
from etprof.measure import programs
from etprof.measure.time.timing_loop import Baseline
from etprof.model.workload import Workload
from etprof.search import cure_checks, repair, rewrite_checks


def measure_and_advise(
    workload: Workload, builds: Mapping[str, Built], plan: Plan, baselines: Sequence[Baseline] = ()
) -> dict[str, Built | EtprofError]:
    """Each build's measurement with its cures tried, or its error with the layer at fault."""
    results = programs.measure(workload, builds, plan, baselines)
    for name, result in results.items():
        if isinstance(result, EtprofError):
            results[name] = repair.explain_run(result, builds[name], plan)
        elif result.probed:  # a search's other candidates are not, and no user sees them
            result = cure_checks.add_simulated_recipes(workload, result, plan)
            results[name] = rewrite_checks.add_checks(result)
    return results


def measure_one(workload: Workload, built: Built, plan: Plan) -> Built:
    result = measure_and_advise(workload, {"only": built}, plan)["only"]
    if isinstance(result, EtprofError):
        raise result
    return result
