"""Builds every variant from one export, then measures them together."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from etprof.capture import recipes
from etprof.capture.backends.backend import Backend
from etprof.errors import EtprofError, stage
from etprof.records.recipe import Recipe
from etprof.results.profile import Profile
from etprof.workflows import from_model, from_program, measure
from etprof.workflows.baselines import Baselines
from etprof.workflows.from_model import Request


def measured(
    model: Any, named: Mapping[str, Any], request: Request, torch_compile: bool
) -> dict[str, Profile | EtprofError]:
    if from_program.is_lowered(model):
        advice = "pass the float model; or profile each program, and give the profiles to etprof.Comparison"
        raise EtprofError(
            "Reading the model", "it is already lowered, so no recipe can be applied to it", advice
        )
    results: dict[str, Profile | EtprofError] = {}
    plans = {}
    for name, recipe in named.items():
        try:
            plans[name] = _resolved(recipe, request)
        except EtprofError as error:
            results[name] = error
    _raise_if_all_failed(results, named)
    if unused := request.options.keys() - {
        option for _, backend in plans.values() for option in backend.options
    }:
        raise EtprofError(
            "Reading the arguments", f"no variant's backend takes {min(unused)}=", "leave it out"
        )

    request.progress("Exporting")
    with ExitStack() as stack:
        subject = stack.enter_context(
            from_model.subject_of(model, request, next(iter(plans.values()))[0])
        )
        settings = request.settings(subject.example)
        calibration = measure.choose_data(
            subject, settings, request.calibration, request.samples, len(plans)
        )
        # The input's layout is fixed by the export, so a recipe with the other layout needs one of its own.
        layouts, shared = {subject.channels_last: subject}, list(dict.fromkeys(subject.notes))
        _ = subject.program
        targets = {}
        for name, (recipe, backend) in plans.items():
            folder = stack.enter_context(
                from_model.folder_for(subject, request, recipe).discarded_on_failure()
            )
            try:
                with stage("Building the variant", "profile this recipe alone"):
                    last = bool(recipe.options.get("channels_last"))
                    if last not in layouts:
                        layouts[last] = replace(subject, channels_last=last, notes=list(shared))
                    own = layouts[last]
                    made = from_model.build(
                        own, request, recipes.Blueprint(own, recipe, backend, calibration), folder
                    )
            except EtprofError as error:
                results[name] = error
                folder.discard()
            else:
                notes = tuple(dict.fromkeys([*own.notes, *made.measurement.notes]))
                targets[name] = replace(made, measurement=replace(made.measurement, notes=notes))
        _raise_if_all_failed(results, named)

        request.progress("Preparing baselines")
        baselines = Baselines(subject, targets, request.threads, torch_compile, stack)
        settings.baselines = baselines.timers
        subject.notes.clear()  # each variant has those of its own export
        for name, result in measure.measure(subject, targets, settings).items():
            if isinstance(result, Profile):
                result = Profile(baselines.settled(name, result.measurement), result.artifacts)
            else:
                targets[name].folder.discard()
            results[name] = result
        _raise_if_all_failed(results, named)
    return {name: results[name] for name in named}


def _resolved(recipe: Any, request: Request) -> tuple[Recipe, Backend]:
    """What a recipe states outranks the call's arguments, and an option goes only to the backends that read it."""
    backend = None if isinstance(recipe, Recipe) and recipe.backend is not None else request.backend
    with stage("Choosing the recipe", "check the recipe's backend and options"):
        plain, made = recipes.resolve(recipe, backend)
        options = {key: value for key, value in request.options.items() if key in made.options}
        return (
            recipes.resolve(replace(plain, options={**options, **plain.options}), None)
            if options
            else (plain, made)
        )


def _raise_if_all_failed(
    results: Mapping[str, Profile | EtprofError], named: Mapping[str, Any]
) -> None:
    errors = {name: each for name in named if isinstance(each := results.get(name), EtprofError)}
    if len(errors) < len(named):
        return
    first = next(iter(errors.values()))
    if len(set(map(str, errors.values()))) == 1:
        raise first
    causes = "".join(f"\n{name}: {error.stage}: {error.cause}" for name, error in errors.items())
    raise EtprofError("Comparing", f"no variant succeeded.{causes}", first.advice) from first
