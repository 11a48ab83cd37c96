"""Takes in a program that was lowered elsewhere, and matches its layers with its float model."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from etprof.analysis.attribution import calls, sizes
from etprof.analysis.recipes import likely_recipe
from etprof.devices import local
from etprof.devices.runtime import stamp_of
from etprof.errors import EtprofError
from etprof.formats import bundled, etdump, files
from etprof.formats.folder import Artifacts, Folder
from etprof.lowering import to_executorch
from etprof.lowering.built_program import Built
from etprof.lowering.given import initial_state, program_files, weight_files
from etprof.lowering.given.program_files import ProgramFiles
from etprof.model import inputs
from etprof.model.export import Subject
from etprof.model.inputs import Batch
from etprof.records.graph import GraphNode
from etprof.records.measurement import HOST

_MADE_UP = (
    "No inputs were given, so they were made up: random floats, and zeros for integers. "
    "Pass args= for real ones."
)


def is_lowered(model: Any) -> bool:
    if is_path(model):
        return files.kind_of(model) != "pt2"
    return isinstance(model, Artifacts | ProgramFiles) or _is_manager(model)


def _is_manager(model: Any) -> bool:
    """Whether it is an `ExecutorchProgramManager`."""
    return hasattr(model, "write_to_file")


def title_of(model: Any) -> str:
    if isinstance(model, ProgramFiles):
        return model.measurement.title
    return Path(model).stem if is_path(model) else "program"


def is_path(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)


def adopt(model: Any, folder: Folder, method: str | None, **extra: Any) -> Built:
    """`model` is anything for which `is_lowered` is true. `extra` may hold `etrecord` and `ptd`."""
    given = model if isinstance(model, ProgramFiles) else _read(model, folder, method, extra)
    measurement = replace(given.measurement, title=title_of(model))
    built = Built(measurement, given.artifacts, folder, cases=given.cases)
    return replace(built, lowering=given.lowering, recorded=given.lowering)


def _read(model: Any, folder: Folder, method: str | None, extra: dict[str, Any]) -> ProgramFiles:
    cases: dict[str, list[bundled.Case]] = {}
    if isinstance(model, Artifacts):
        pte = model.need("pte", "Loading the program", "pass a model")
        artifacts = Artifacts(pte, model.etrecord, ptd=model.ptd, recipe=model.recipe)
    elif _is_manager(model):
        artifacts = Artifacts(
            to_executorch.write_pte(model, folder), ptd=weight_files.write(model, folder)
        )
    elif files.kind_of(model) == "bpte":
        pte, cases = bundled.unpack(model, folder)
        artifacts = Artifacts(pte)
    else:
        artifacts = Artifacts(**program_files.check_kinds(pte=model))

    if isinstance(extra.get("ptd"), list | tuple):
        extra["ptd"] = weight_files.join(extra["ptd"], folder)
    artifacts = replace(artifacts, **program_files.check_kinds(**extra))
    given = program_files.read(artifacts, method, to_run=True)
    assert given.measurement.method
    method = given.measurement.method.name
    if _is_manager(model) and not given.lowering:
        given = replace(given, lowering=to_executorch.read_manager(model, method))
    return replace(given, cases=tuple(cases.get(method, ())))


def choose_example(built: Built, given: Batch | None) -> tuple[Built, Batch | None]:
    """Use the user's example input, or else the first bundled test case, or else make one up."""
    method = built.measurement.method
    if method is None:
        return built, given
    if given is None and built.cases:
        given = inputs.example(tuple(built.cases[0].inputs), None)
    if given is not None:
        return built, inputs.ordered(given, method)
    if built.artifacts.debug_buffer:  # recorded tensors are comparable only on the recorded inputs
        return built, None
    if method.inputs:
        built = built.with_notes(_MADE_UP).with_facts(inputs_made_up=True)
    return built, inputs.made_up(method)


def link(built: Built, subject: Subject | None, example: Batch | None) -> Built:
    """Attach layer names to the program, from its ETRecord.

    If the reference model's graph agrees with the ETRecord, the layers are taken from the reference
    instead. Dynamic sizes are those of `example`, which the program is assumed to run on.
    """
    if subject and built.measurement.method:
        built = built.with_fields(lost_state=initial_state.lost(built.measurement.method, subject))
    reference: tuple[GraphNode, ...] = ()
    try:
        reference = subject.nodes if subject else ()
    except EtprofError as error:
        built = built.with_notes(
            f"There are no per-layer errors, because the reference does not export: {error.cause}"
        )
    if not built.lowering:
        return built.with_fields(calls=calls.calls_of(reference))

    # Made-up inputs do not tell us the sizes that an ETDump was recorded with.
    is_size_unknown = built.measurement.trace and built.measurement.facts.get("inputs_made_up")
    shapes = example.shapes() if example and not is_size_unknown else None
    sized = sizes.resize_lowering(built.lowering, shapes)
    found, links, agree = calls.link(sized, reference)
    if shapes is None and sizes.is_dynamic(sized):
        unsized = {call.node for call in calls.link(sized)[0] if call.shape is None}
        found = tuple(
            replace(call, shape=None, macs=math.nan) if call.node in unsized else call
            for call in found
        )
        built = built.with_notes(sizes.UNKNOWN)
    recipe = built.artifacts.recipe or likely_recipe(sized)
    built = built.with_fields(recipe=recipe.named(), calls=found, links=links)
    if reference and not agree:
        built = built.with_notes(
            "There are no per-layer errors, because the reference's graph is not the one in the "
            "ETRecord."
        )
    return built if agree else replace(built, lowering=None)


def claim_own_dump(built: Built, threads: int) -> Built:
    """Mark an ETDump that `generate_etdump` made on this machine as comparable with runs here."""
    trace, artifacts = built.measurement.trace, built.artifacts
    if not (trace and artifacts.etdump and artifacts.pte) or artifacts.debug_buffer:
        return built
    machine = local.describe(threads)
    if trace.unit != "ms" or etdump.stamp(artifacts.etdump) != stamp_of(machine):
        return built
    return built.with_fields(trace=replace(trace, origin=HOST, machine=machine))
