"""Builds the variants of a comparison from one export. One that fails costs the others nothing."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar

from etprof.errors import EtprofError, stage
from etprof.formats.files import FilePath
from etprof.lowering import build, recipes
from etprof.lowering.backends.backend import Backend
from etprof.lowering.built_program import Built, Plan
from etprof.lowering.given import adopt
from etprof.measure.time import baselines
from etprof.model.workload import Workload, wants_channels_last
from etprof.records.recipe import Recipe
from etprof.search import advice, repair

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
    """Each variant's complete recipe. `backend` and `options` are the call's own."""
    choices: dict[str, Choice | EtprofError] = {}
    for name, recipe in named.items():
        try:
            choices[name] = _resolve_one(recipe, backend, options)
        except EtprofError as error:
            choices[name] = error
    read = {option for _, chosen in survivors(choices).values() for option in chosen.options}
    if unused := options.keys() - read:
        cause = f"no variant's backend takes {min(unused)}="
        raise EtprofError("Reading the arguments", cause, "leave it out")
    return choices


def _resolve_one(recipe: Any, backend: Any, options: Mapping[str, Any]) -> Choice:
    """What a recipe states outranks the call. An option goes only to the backends that read it."""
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
    subject = workload.subject
    assert subject
    # The export fixes the input's layout, so a recipe with the other layout needs one of its own.
    subjects, notes_before_export = {subject.channels_last: subject}, list(subject.notes)
    subject.program  # noqa: B018  (if the export fails, the call does, and not each variant)

    results: dict[str, Built | EtprofError] = {}
    folders = {}
    with ExitStack() as stack:
        for name, choice in choices.items():
            if isinstance(choice, EtprofError):
                results[name] = choice
                continue
            recipe, backend = choice
            layout = wants_channels_last(recipe)
            if layout not in subjects:
                subjects[layout] = replace(subject, channels_last=layout, notes=notes_before_export)
            blueprint = recipes.Blueprint(subjects[layout], recipe, backend, workload.calibration)
            folders[name] = build.make_folder(blueprint, out)
            stack.enter_context(folders[name].discarded_on_failure())
            plan.progress("Lowering")
            try:
                with (
                    stage("Building the variant", "profile this recipe alone"),
                    repair.naming_layer(blueprint, plan),
                ):
                    results[name] = build.build(blueprint, folders[name])
            except EtprofError as error:
                results[name] = error

        builds = survivors(results)
        plan.progress("Preparing baselines")
        others = baselines.prepare(subject, builds, plan, torch_compile, stack)
        results |= advice.measure_and_advise(workload, builds, plan, others)
        for name in folders.keys() - survivors(results).keys():
            folders[name].discard()
    return results


def survivors(results: Mapping[str, Result | EtprofError]) -> dict[str, Result]:
    """The variants that have not failed. Raises if there is none."""
    errors = {name: each for name, each in results.items() if isinstance(each, EtprofError)}
    if len(errors) < len(results):
        return {name: each for name, each in results.items() if not isinstance(each, EtprofError)}
    first = next(iter(errors.values()))
    if all(str(error) == str(first) for error in errors.values()):
        raise first
    causes = "".join(f"\n{name}: {error.stage}: {error.cause}" for name, error in errors.items())
    raise EtprofError("Comparing", f"no variant succeeded.{causes}", first.advice) from first
