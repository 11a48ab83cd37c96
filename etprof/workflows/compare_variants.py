"""Builds a comparison's variants from one export. If one fails, the others still finish."""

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
    subject = workload.subject
    assert subject
    # An export has a fixed memory layout, so a recipe with the other layout is exported again.
    subjects, notes_before_export = {subject.channels_last: subject}, list(subject.notes)
    subject.program  # noqa: B018  (export now, so that a failure ends the whole call)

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

        builds = successful(results)
        plan.progress("Preparing baselines")
        others = baselines.prepare(subject, builds, plan, torch_compile, stack)
        results |= advice.measure_and_advise(workload, builds, plan, others)
        for name in folders.keys() - successful(results).keys():
            folders[name].discard()
    return results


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
