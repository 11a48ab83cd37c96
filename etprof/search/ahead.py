"""Builds programs ahead of time on the spare cores, before anything is timed.

A program from a helper comes without its graphs. One that is missing from the result could not be
built ahead, or failed, so the caller builds it in the usual way, and sees its error then.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from etprof import background, devices
from etprof.errors import EtprofError, stage
from etprof.formats.folder import Artifacts, Folder
from etprof.lowering import build
from etprof.lowering.built_program import Built, Plan
from etprof.lowering.recipes import Blueprint
from etprof.model.inputs import Batch, Data
from etprof.records.measurement import Measurement
from etprof.records.program import PORTABLE
from etprof.records.recipe import DEFAULT_BACKEND, Recipe

Step = Callable[[Built, Plan], Built]  # what is done with a program while it has its graphs
_Parcel = tuple[Measurement, dict[str, Path], Recipe | None]


def is_in_memory(batches: Iterable[Batch]) -> bool:
    """Two processes must not read from one iterator, open file or `DataLoader`."""
    return batches.is_in_memory if isinstance(batches, Data) else isinstance(batches, list)


def can_build(blueprint: Blueprint, plan: Plan) -> bool:
    """A helper shares no connection or state, and runs no quantizer or pass of the user's."""
    recipe = blueprint.recipe
    is_stock = isinstance(recipe.base, str) and not recipe.passes
    runs_here = recipe.backend in (DEFAULT_BACKEND, PORTABLE) and not plan.connection.address
    if not is_stock or not runs_here or blueprint.subject.stateful:
        return False
    return is_in_memory(blueprint.calibration)


def build_all(
    blueprints: Mapping[str, Blueprint],
    plan: Plan,
    step: Step,
    meanwhile: Callable[[], object] | None = None,
) -> dict[str, Built]:
    """Build into temporary folders. `meanwhile` always runs here, and must time nothing."""
    chosen = {name: each for name, each in blueprints.items() if can_build(each, plan)}
    subjects = [each.subject for each in chosen.values()]
    helpers = background.count_helpers(subjects[0].weight_bytes) if subjects else 0
    own_tasks = [meanwhile] if meanwhile else []
    if not helpers or len(own_tasks) + len(chosen) < 2:
        background.run_all(own_tasks, helpers=0)
        return {}

    for subject in subjects:
        subject.program  # noqa: B018  (export once, before the fork)
    with ExitStack() as stack:
        folders = {
            name: stack.enter_context(build.make_folder(each, None).discarded_on_failure())
            for name, each in chosen.items()
        }
        tasks = [partial(_build, chosen[name], folders[name], plan, step) for name in chosen]
        parcels = background.run_all([*own_tasks, *tasks], helpers)[len(own_tasks) :]
    results = {}
    for (name, folder), parcel in zip(folders.items(), parcels):
        if parcel:
            measurement, paths, recipe = parcel
            results[name] = Built(measurement, Artifacts(**paths, recipe=recipe), folder)
    return results


def _build(blueprint: Blueprint, folder: Folder, plan: Plan, step: Step) -> _Parcel | None:
    """The workers and the progress bar of `plan` belong to the parent, so this uses neither."""
    try:
        with stage("Building ahead", ""), devices.connect(None) as connection:
            connection.expect_program(plan.threads)
            own_plan = replace(plan, connection=connection, progress=lambda _: None)
            built = step(build.build(blueprint, folder), own_plan)
    except EtprofError:
        return None
    return built.measurement, built.artifacts.paths(), built.artifacts.recipe
