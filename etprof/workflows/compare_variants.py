"""Builds a comparison's variants from one export. If one fails, the others still finish."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from etprof.errors import EtprofError, stage
from etprof.formats.files import FilePath
from etprof.formats.folder import Folder
from etprof.lowering import build, recipes
from etprof.lowering.backends.backend import Backend
from etprof.lowering.built_program import Built, Plan
from etprof.lowering.given import adopt
from etprof.lowering.recipes import Blueprint
from etprof.measure.time import baselines
from etprof.model.workload import Workload, wants_channels_last
from etprof.records.recipe import Recipe
from etprof.search import advice, ahead, repair
from etprof.search.cures import layout_check, rewrite_checks

Choice = tuple[Recipe, Backend]
Result = TypeVar("Result")


def refuse_lowered(model: Any) -> None:
    if adopt.is_lowered(model):
        raise EtprofError(
            "Reading the model",
            "it is already lowered, so no recipe can be applied to it",
            "pass the float model; or profile each program, and give those to etprof.Comparison",
        )


def resolve(
    named: Mapping[str, Any], backend: Any, options: Mapping[str, Any]
) -> dict[str, Choice | EtprofError]:
    """Return each variant's complete recipe and backend.

    `backend` and `options` are the defaults that were passed to `compare`.
    """
    choices: dict[str, Choice | EtprofError] = {}
    for name, recipe in named.items():
        try:
            choices[name] = _resolve_one(recipe, backend, options)
        except EtprofError as error:
            choices[name] = error
    read = {option for _, chosen in successful(choices).values() for option in chosen.options}
    if unused := options.keys() - read:
        cause = f"no variant's backend takes {min(unused)}="
        raise EtprofError("Reading the arguments", cause, "leave it out")
    return choices


def _resolve_one(recipe: Any, backend: Any, options: Mapping[str, Any]) -> Choice:
    """A recipe's own settings override the defaults. A backend gets only the options it accepts."""
    if isinstance(recipe, Recipe) and recipe.backend is not None:
        backend = None
    with stage("Choosing the recipe", "check the recipe's backend and options"):
        recipe, chosen = recipes.resolve(recipe, backend)
        taken = {name: value for name, value in options.items() if name in chosen.options}
        return recipes.resolve(replace(recipe, options={**taken, **recipe.options}), None)


def build_and_measure(
    workload: Workload,
    choices: Mapping[str, Choice | EtprofError],
    plan: Plan,
    out: FilePath | None,
    torch_compile: bool,
) -> dict[str, Built | EtprofError]:
    assert workload.subject
    blueprints = _make_blueprints(workload, successful(choices))
    plan.progress("Lowering")
    ready = _build_ahead(workload, blueprints, plan)

    outcomes: dict[str, Built | EtprofError] = {
        name: each for name, each in choices.items() if isinstance(each, EtprofError)
    }
    folders = {}
    with ExitStack() as stack:
        for name, blueprint in blueprints.items():
            if name in ready and out is None:
                folders[name] = ready[name].folder
            else:
                folders[name] = build.make_folder(blueprint, out)
            stack.enter_context(folders[name].discarded_on_failure())
            plan.progress("Lowering")
            try:
                with (
                    stage("Building the variant", "profile this recipe alone"),
                    repair.naming_layer(blueprint, plan),
                ):
                    outcomes[name] = _build(blueprint, folders[name], ready.get(name))
            except EtprofError as error:
                outcomes[name] = error

        builds = successful({name: outcomes[name] for name in choices})
        plan.progress("Preparing baselines")
        plan.connection.expect_program(plan.threads, len(builds))
        others = baselines.prepare(workload.subject, builds, plan, torch_compile, stack)
        outcomes |= advice.measure_and_advise(workload, builds, plan, others)
        outcomes = {name: outcomes[name] for name in choices}
        measured = successful(outcomes)
        for name in ready.keys() & measured.keys():
            checked = layout_check.add_check(workload, measured[name], plan, blueprints[name])
            outcomes[name] = rewrite_checks.add_checks(checked, blueprints[name])
        for name in folders.keys() - measured.keys():
            folders[name].discard()
    return outcomes


def _make_blueprints(workload: Workload, choices: Mapping[str, Choice]) -> dict[str, Blueprint]:
    subject = workload.subject
    assert subject
    # An export has a fixed memory layout, so a recipe with the other layout is exported again.
    subjects, notes_before_export = {subject.channels_last: subject}, list(subject.notes)
    subject.program  # noqa: B018  (export now, so that a failure ends the whole call)
    blueprints = {}
    for name, (recipe, backend) in choices.items():
        layout = wants_channels_last(recipe)
        if layout not in subjects:
            subjects[layout] = replace(subject, channels_last=layout, notes=notes_before_export)
        blueprints[name] = Blueprint(subjects[layout], recipe, backend, workload.calibration)
    return blueprints


def _build_ahead(
    workload: Workload, blueprints: Mapping[str, Blueprint], plan: Plan
) -> dict[str, Built]:
    """Build the variants side by side, and measure their errors. They are timed afterwards."""
    if plan.metrics or not ahead.is_in_memory(workload.samples):
        return {}  # the user's functions and data sources run only in the user's process
    names = [name for name, each in blueprints.items() if each.subject is workload.subject]
    names.sort(key=lambda name: blueprints[name].recipe.format.is_float)  # the slowest go first
    step = partial(advice.measure_untimed, workload)
    ready = ahead.build_all({name: blueprints[name] for name in names}, plan, step)
    return {name: replace(built, probed=False) for name, built in ready.items()}


def _build(blueprint: Blueprint, folder: Folder, ready: Built | None) -> Built:
    if ready is None:
        return build.build(blueprint, folder)
    return ready if ready.folder is folder else ready.copied_to(folder)


def successful(results: Mapping[str, Result | EtprofError]) -> dict[str, Result]:
    """Return the variants that have not failed. Raise an error if all of them have."""
    errors = {name: each for name, each in results.items() if isinstance(each, EtprofError)}
    if len(errors) < len(results):
        return {name: each for name, each in results.items() if not isinstance(each, EtprofError)}
    first = next(iter(errors.values()))
    if all(str(error) == str(first) for error in errors.values()):
        raise first
    causes = "".join(f"\n{name}: {error.stage}: {error.cause}" for name, error in errors.items())
    raise EtprofError("Comparing", f"no variant succeeded.{causes}", first.advice) from first
