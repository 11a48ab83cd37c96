"""Builds or adopts one program, and measures it at each thread count or input size."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from etprof.analysis.words import count
from etprof.errors import EtprofError
from etprof.lowering import runs_locally
from etprof.lowering.built_program import Built, Plan
from etprof.lowering.etrecord_file import add_etrecord
from etprof.measure import programs, scaling
from etprof.measure.error import error_loop
from etprof.measure.scaling import Variant
from etprof.model.workload import Workload
from etprof.records.measurement import INPUTS, THREADS
from etprof.search import repair
from etprof.search.cures import recipe_checks, rewrite_checks
from etprof.workflows.compare_variants import successful
from etprof.workflows.scaling import sized_inputs
from etprof.workflows.setup import preparation
from etprof.workflows.setup.request import Request

Results = dict[str, Built | EtprofError]


def by_threads(
    model: Any, request: Request, counts: list[int], plan: Plan, stack: ExitStack
) -> Results:
    for each in counts:
        plan.connection.expect_program(each)
    workload, built = _prepare(model, request, plan, stack)
    variants = {
        count(each, "thread"): Variant(built, workload, each, f"threads-{each}") for each in counts
    }
    results, known = _time(variants, THREADS, plan)
    if plan.errors:
        timed = successful(results)
        name, first = next(iter(timed.items()))
        own_plan = replace(plan, threads=variants[name].threads)
        first = error_loop.add_errors(workload, first, own_plan, known.get(name))
        first = recipe_checks.add_simulated_recipes(workload, first, own_plan)
        if first.measurement.outputs:
            first = first.with_notes(f"Errors were measured once, with {name}.")
        results |= {other: scaling.share_errors(first, each) for other, each in timed.items()}
    return _finish(variants, results, plan)


def by_size(
    model: Any, request: Request, inputs: Mapping[str, Any], plan: Plan, stack: ExitStack
) -> Results:
    request = sized_inputs.with_example(request, inputs)
    sized_inputs.refuse_static_model(model, request)
    plan.connection.expect_program(plan.threads, count=len(inputs))
    workload, built = _prepare(model, request, plan, stack)
    variants = sized_inputs.variants(inputs, workload, built, plan.threads)
    results, known = _time(variants, INPUTS, plan)
    if plan.errors and workload.subject:
        timed = successful(results)
        to_measure = {name: replace(variants[name], built=each) for name, each in timed.items()}
        for name, each in scaling.add_errors_by_size(to_measure, known, plan).items():
            results[name] = recipe_checks.add_simulated_recipes(variants[name].workload, each, plan)
    return _finish(variants, results, plan)


def _prepare(model: Any, request: Request, plan: Plan, stack: ExitStack) -> tuple[Workload, Built]:
    workload, built = preparation.prepare(model, request, plan, stack)
    if built.is_simulated:
        cause = "this backend's programs are simulated, so no thread count or size can be timed"
        raise EtprofError("Timing", cause, "etprof.profile, once for each size")
    if not runs_locally.check_host(built, plan).can_run:
        cause = "this machine's runtime lacks the program's delegate"
        raise EtprofError("Timing", cause, "pass device= with a runner that includes it")
    return workload, add_etrecord(built)


def _time(
    variants: Mapping[str, Variant], argument: str, plan: Plan
) -> tuple[Results, dict[str, error_loop.ProgramOutputs]]:
    results, known = scaling.add_times(variants, argument, plan)
    if all(isinstance(each, EtprofError) for each in results.values()):
        name, error = next(iter(results.items()))
        assert isinstance(error, EtprofError)
        raise repair.explain_run(error, variants[name].built, plan)
    return results, known


def _finish(variants: Mapping[str, Variant], results: Results, plan: Plan) -> Results:
    """Add the notes, and try the rewrites that the findings offer."""
    finished = dict(results)
    for name, built in successful(results).items():
        variant = variants[name]
        built = programs.add_notes(built, variant.workload, replace(plan, threads=variant.threads))
        finished[name] = rewrite_checks.add_checks(built)
    return finished
