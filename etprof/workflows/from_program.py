"""Profiles a program that is already lowered. Each further thing that is given adds its columns."""

import os
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from etprof.analysis import belonging, calls
from etprof.analysis.recipes import likely_recipe
from etprof.capture import accuracy, inputs, lowering
from etprof.capture.devices.runtime import Runtime
from etprof.capture.export import Subject
from etprof.delegates import programs
from etprof.errors import EtprofError
from etprof.formats import bundled, etrecord, files
from etprof.formats.folder import Artifacts, Folder
from etprof.records.graph import GraphNode, Lowering
from etprof.records.measurement import Measurement
from etprof.records.recipe import Recipe
from etprof.results.profile import Profile
from etprof.workflows import from_model, measure
from etprof.workflows.target import Target

MADE_UP = "No inputs were given, so they were made up: random floats, and zeros for integers. Pass args= for real ones."


def is_lowered(model: Any) -> bool:
    if isinstance(model, str | os.PathLike):
        return files.kind_of(model) != "pt2"
    return isinstance(model, Artifacts) or hasattr(model, "write_to_file")


def profile(
    model: Any,
    request: from_model.Request,
    reference: Any,
    record: files.FilePath | None,
    ptd: files.FilePath | None,
    method: str | None,
) -> Profile:
    if reference is None and (request.recipe is not None or request.backend is not None):
        cause = "the program is already lowered, so recipe= and backend= cannot change it"
        raise EtprofError("Reading the arguments", cause, "leave them out, or pass the nn.Module")
    title = Path(model).stem if isinstance(model, str | os.PathLike) else "program"
    with ExitStack() as stack:
        folder = stack.enter_context(Folder(request.out, title).discarded_on_failure())
        artifacts, cases = _files(model, folder)
        given = {"etrecord": record, "ptd": ptd}
        paths: dict[str, Any] = {
            k: files.expect(v, k).resolve() for k, v in given.items() if v is not None
        }
        artifacts = replace(artifacts, **paths)
        if request.recipe is not None or request.backend is not None:
            artifacts = replace(artifacts, recipe=request.resolved(request.recipe)[0])
        assert artifacts.pte
        program = programs.read(artifacts.pte, method)
        own = program.methods[0]
        lowered = etrecord.read(artifacts.etrecord, own.name) if artifacts.etrecord else None
        if lowered:
            belonging.check_record(lowered, own)
        elif hasattr(model, "write_to_file"):
            lowered = lowering.lowering_of(model, own.name)

        tests, notes = cases.get(own.name, []), []
        example = request.example or (
            inputs.example(tuple(tests[0].inputs), None) if tests else None
        )
        if example is None:
            example, notes = inputs.made_up(own), [MADE_UP] * bool(own.inputs)
        example = inputs.ordered(example, own)
        settings, subject = request.settings(example), None
        if reference is not None:
            subject = stack.enter_context(
                from_model.subject_of(reference, replace(request, example=example))
            )
            dynamic = any(value.dynamic for value in own.inputs)
            measure.choose_data(
                subject, settings, request.calibration, request.samples, dynamic=dynamic
            )
        title = subject.title if subject and title == "program" else title
        facts = {"inputs_made_up": True} if notes else {}
        made = linked(
            Measurement(title, program=program, notes=tuple(notes), facts=dict(facts)),
            artifacts,
            folder,
            lowered,
            subject,
        )
        if tests and not subject:
            _run_cases(made, tests, request)
        return measure.only(measure.measure(subject, {"": made}, settings))


def linked(
    measurement: Measurement,
    artifacts: Artifacts,
    folder: Folder,
    lowered: Lowering | None,
    subject: Subject | None,
) -> Target:
    """A target whose layers come from the ETRecord, and from the reference where the two agree."""
    reference: tuple[GraphNode, ...] = ()
    notes = list(measurement.notes)
    try:
        reference = subject.nodes if subject else ()
    except EtprofError as error:
        notes.append(
            f"There are no per-layer errors, because the reference does not export: {error.cause}"
        )
    if not lowered:
        return Target(
            replace(measurement, calls=calls.calls_of(reference), notes=tuple(notes)),
            artifacts,
            folder,
        )
    found, links, same = calls.link(lowered, reference)
    if reference and not same:
        notes.append(
            "There are no per-layer errors, because the reference's graph is not the one in the ETRecord."
        )
    recipe: Recipe = artifacts.recipe or likely_recipe(lowered)
    measurement = replace(
        measurement, recipe=recipe.named(), calls=found, links=links, notes=tuple(notes)
    )
    return Target(measurement, artifacts, folder, lowering=lowered if same else None)


def _files(model: Any, folder: Folder) -> tuple[Artifacts, dict[str, list[bundled.Case]]]:
    if isinstance(model, Artifacts):
        return replace(
            model, pte=model.need("pte", "Loading the program", "pass a model"), tensors=None
        ), {}
    if hasattr(model, "write_to_file"):
        with tempfile.TemporaryDirectory() as scratch:
            model.write_tensor_data_to_file(scratch)
            weights = next(Path(scratch).iterdir(), None)
            if weights:
                with folder.create(".ptd") as path:
                    shutil.move(weights, path)
        return Artifacts(lowering.write_pte(model, folder), ptd=weights and folder.file(".ptd")), {}
    if files.kind_of(model) == "bpte":
        program, cases = bundled.unpack(model, folder)
        return Artifacts(program), cases
    return Artifacts(files.expect(model, "pte").resolve()), {}


def _run_cases(made: Target, cases: list[bundled.Case], request: from_model.Request) -> None:
    assert made.artifacts.pte and made.measurement.program
    outputs = accuracy.Outputs(request.metrics)
    with Runtime(
        made.artifacts.pte, made.measurement.program, request.threads, made.artifacts.ptd
    ) as runtime:
        for case in cases:
            outputs.add(
                [(str(number), value) for number, value in enumerate(case.expected)],
                runtime.run(case.inputs),
            )
    note = f"Errors are against the expected outputs of the {len(cases)} bundled test cases."
    made.measurement = replace(
        made.measurement, outputs=outputs.result(), notes=(*made.measurement.notes, note)
    )
