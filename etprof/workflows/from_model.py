"""Profiles a float model: export, quantize, lower, measure."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from etprof.analysis.metrics import Metric
from etprof.capture import export, recipes, toolchain
from etprof.capture.backends.backend import Backend
from etprof.capture.export import Subject
from etprof.capture.inputs import Batch
from etprof.errors import EtprofError
from etprof.formats import files
from etprof.formats.folder import Folder
from etprof.records.recipe import Recipe
from etprof.results.profile import Profile
from etprof.workflows import measure, target


@dataclass
class Request:
    """The arguments that the workflows share, checked. `session.started` makes it."""

    example: Batch | None
    progress: toolchain.Progress
    recipe: Any = None
    backend: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)  # added to the recipe's
    calibration: Any = None
    samples: Any = None
    dynamic_shapes: Any = None
    threads: int = 1
    runs: int | None = None
    out: files.FilePath | None = None
    metrics: Mapping[str, Metric] = field(default_factory=dict)

    def resolved(self, recipe: Any) -> tuple[Recipe, Backend]:
        return recipes.resolve(Recipe(recipe, options=self.options), self.backend)

    def settings(self, example: Batch) -> measure.Settings:
        return measure.Settings(
            example, self.threads, self.runs, self.progress, metrics=self.metrics
        )


def refuse(**arguments: Any) -> None:
    if given := [name for name, value in arguments.items() if value is not None]:
        cause = f"{given[0]}= is for a program that is already lowered, and this model is not"
        raise EtprofError("Reading the arguments", cause, f"leave {given[0]}= out")


@contextmanager
def subject_of(model: Any, request: Request, recipe: Recipe | None = None) -> Iterator[Subject]:
    """`model` may also be the path of a .pt2."""
    title = ""
    if isinstance(model, str | os.PathLike):
        file, title = files.expect(model, "pt2"), Path(model).stem
        with (
            files.reading(file, "save it again with torch.export.save, in this version of torch"),
            file.open("rb") as stream,
        ):
            model = torch.export.load(stream)
    channels_last = bool(recipe and recipe.options.get("channels_last"))
    with export.subject(
        model,
        request.example,
        title,
        dynamic_shapes=request.dynamic_shapes,
        channels_last=channels_last,
    ) as made:
        yield made


def profile(model: Any, request: Request, reference: Any) -> Profile:
    recipe, backend = request.resolved(request.recipe)
    if reference is not None and reference is not model:
        return _against_reference(model, request, reference)
    request.progress("Exporting")
    with subject_of(model, request, recipe) as subject:
        return profile_subject(subject, request, recipe, backend)


def profile_subject(
    subject: Subject, request: Request, recipe: Recipe, backend: Backend
) -> Profile:
    settings = request.settings(subject.example)
    calibration = measure.choose_data(subject, settings, request.calibration, request.samples)
    with folder_for(subject, request, recipe).discarded_on_failure() as folder:
        made = build(
            subject, request, recipes.Blueprint(subject, recipe, backend, calibration), folder
        )
        return measure.only(measure.measure(subject, {"": made}, settings))


def folder_for(subject: Subject, request: Request, recipe: Recipe) -> Folder:
    return Folder(request.out, f"{subject.title}-{recipe.named().base}")


def build(
    subject: Subject, request: Request, blueprint: recipes.Blueprint, folder: Folder
) -> target.Target:
    _ = subject.program
    request.progress("Lowering")
    made = target.built(blueprint, folder)
    notes = (
        *made.measurement.notes,
        *measure.calibration_notes(blueprint.recipe, blueprint.calibration),
    )
    made.measurement = replace(made.measurement, notes=notes)
    return made


def _against_reference(model: Any, request: Request, reference: Any) -> Profile:
    """An exported program, perhaps already quantized, is lowered as it is and then compared with `reference`."""
    from etprof.workflows import from_program

    recipe, backend = request.resolved(request.recipe)
    with ExitStack() as stack:
        subject = stack.enter_context(subject_of(model, request, recipe))
        folder = stack.enter_context(folder_for(subject, request, recipe).discarded_on_failure())
        if request.calibration is not None:
            request.calibration = subject.data("calibration", request.calibration)
        made = build(
            subject,
            request,
            recipes.Blueprint(subject, recipe, backend, request.calibration or [subject.example]),
            folder,
        )
        artifacts = replace(made.artifacts, recipe=None)
        rest = replace(
            request,
            example=subject.example,
            recipe=None,
            backend=None,
            options={},
            calibration=None,
        )
        return from_program.profile(artifacts, rest, reference, None, None, None)
