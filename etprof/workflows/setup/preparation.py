"""Turns the user's model, program or dump into a `Workload` and a `Built`, ready to measure."""

from contextlib import ExitStack
from typing import Any

from etprof.errors import EtprofError
from etprof.formats.folder import Folder
from etprof.lowering import build, recipes
from etprof.lowering.backends.backend import Backend
from etprof.lowering.built_program import Built, Plan
from etprof.lowering.given import adopt, rebuild
from etprof.model import inputs, plain_model
from etprof.model.export import Subject
from etprof.model.workload import Workload, choose_workload, open_subject
from etprof.records.goal import Goal
from etprof.records.program import DEFAULT_METHOD
from etprof.records.recipe import Recipe
from etprof.scenarios.pipeline.suggestion import suggesting_parts
from etprof.search import data, repair
from etprof.search.candidates import Search
from etprof.workflows import compare_variants
from etprof.workflows.setup.request import Request


def prepare(model: Any, request: Request, plan: Plan, stack: ExitStack) -> tuple[Workload, Built]:
    """Lower the model, or adopt a program that is already lowered.

    A program that is lowered here still needs its ETRecord.
    Closing `stack` restores the user's model and, after a failure, removes the files that were
    written.
    """
    if adopt.is_lowered(model):
        return _prepare_program(model, request, plan, stack)

    _refuse_program_arguments(request)
    recipe, backend = resolve_recipe(request)
    subject = open_model(model, request, recipe, plan, stack)
    reference = None
    if request.reference is not None and request.reference is not model:
        reference = _open_reference(request, subject.example, subject.method, stack)
    workload = choose_workload(
        reference or subject, request.calibration, request.samples, dynamic=subject.dynamic
    )
    blueprint = recipes.Blueprint(subject, recipe, backend, workload.calibration, reference)
    folder = stack.enter_context(build.make_folder(blueprint, request.out).discarded_on_failure())
    plan.progress("Lowering")
    plan.connection.expect_program(plan.threads)
    with repair.naming_layer(blueprint, plan):
        if reference:
            return workload, build.build_against(blueprint, folder)
        return workload, build.build_program(blueprint, folder)


def prepare_search(
    model: Any, request: Request, goal: Goal, plan: Plan, stack: ExitStack
) -> Search:
    compare_variants.refuse_lowered(model)
    recipe, backend = resolve_recipe(request)
    subject = open_model(model, request, recipe, plan, stack)
    workload, searched = data.split_data(
        subject, request.calibration, request.samples, goal, plan.metrics
    )
    start = recipes.Blueprint(subject, recipe, backend, workload.calibration)
    return Search(start, workload, searched, goal, plan)


def resolve_recipe(request: Request) -> tuple[Recipe, Backend]:
    return recipes.resolve(Recipe(request.recipe, options=request.options), request.backend)


def open_model(
    model: Any, request: Request, recipe: Recipe, plan: Plan, stack: ExitStack
) -> Subject:
    plan.progress("Exporting")
    example = inputs.example(request.args, request.kwargs)
    method = request.method or DEFAULT_METHOD
    is_dynamic = request.dynamic_shapes is not None
    stack.enter_context(suggesting_parts(model, example, method, is_dynamic, plan.progress))
    return stack.enter_context(open_subject(model, example, request.dynamic_shapes, recipe, method))


def _open_reference(
    request: Request, example: inputs.Batch | None, method: str | None, stack: ExitStack
) -> Subject:
    """The reference's own method of that name is used. If it has none, its `forward` is."""
    if method is None or not plain_model.has_method(request.reference, method):
        method = DEFAULT_METHOD
    opening = open_subject(request.reference, example, request.dynamic_shapes, Recipe(), method)
    return stack.enter_context(opening)


def _refuse_program_arguments(request: Request) -> None:
    for name, value in {"etrecord": request.etrecord, "ptd": request.ptd}.items():
        if value is not None:
            cause = f"{name}= is for a program that is already lowered, and this model is not"
            raise EtprofError("Reading the arguments", cause, f"leave {name}= out")


def _prepare_program(
    model: Any, request: Request, plan: Plan, stack: ExitStack
) -> tuple[Workload, Built]:
    states_recipe = request.recipe is not None or request.backend is not None
    if states_recipe and request.reference is None:
        cause = "the program is already lowered, so recipe= and backend= cannot change it"
        raise EtprofError("Reading the arguments", cause, "leave them out, or pass the nn.Module")
    folder = stack.enter_context(Folder(request.out, adopt.title_of(model)).discarded_on_failure())
    built = adopt.adopt(model, folder, request.method, etrecord=request.etrecord, ptd=request.ptd)
    if states_recipe:
        built = built.with_files(recipe=resolve_recipe(request)[0])
    built, example = adopt.choose_example(built, inputs.example(request.args, request.kwargs))
    if request.reference is None:
        assert example
        return Workload(example), adopt.link(built, None, example)

    method = built.measurement.method
    subject = _open_reference(request, example, method.name if method else request.method, stack)
    if not plan.connection.address:
        built = adopt.claim_own_dump(built, plan.threads)
    built = adopt.link(built, subject, example)
    if not adopt.is_path(model):
        built = built.with_fields(title=subject.title)
    if method is None or built.artifacts.debug_buffer:  # the program will not be run
        return Workload(subject.example, subject), built
    dynamic = any(value.dynamic for value in method.inputs)
    workload = choose_workload(subject, request.calibration, request.samples, dynamic=dynamic)
    if rebuild.needs_simulator(built):
        built = rebuild.build_again(workload, built)
    return workload, built
