"""Builds a program from a float model, and records what is known about it before it runs."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from etprof.analysis.attribution import calls
from etprof.analysis.findings.fallback import file_growth
from etprof.analysis.recipes import likely_recipe, shortfalls
from etprof.delegates import programs
from etprof.errors import EtprofError
from etprof.formats.files import FilePath
from etprof.formats.folder import Artifacts, Folder
from etprof.lowering import etrecord_file, rewrites, to_executorch
from etprof.lowering.built_program import Built
from etprof.lowering.corrections.notes import correction_notes
from etprof.lowering.etrecord_file import add_etrecord
from etprof.lowering.interface import with_interface
from etprof.lowering.recipes import Blueprint, obstacles
from etprof.lowering.weight_checksums import with_checksums
from etprof.model import counterparts
from etprof.model.inputs import Data
from etprof.records.graph import Lowering
from etprof.records.measurement import Fact, Measurement
from etprof.records.number_format import FORMATS
from etprof.records.recipe import DEFAULT_BACKEND, FOLD_CONSTANTS


def make_folder(blueprint: Blueprint, out: FilePath | None) -> Folder:
    return Folder(out, f"{blueprint.title}-{blueprint.recipe.named().base}")


def write_files(blueprint: Blueprint, out: FilePath | None) -> Artifacts:
    """Write only the .pte and the ETRecord, without a measurement."""
    with make_folder(blueprint, out).discarded_on_failure() as folder:
        pte, graphs = to_executorch.write_program(blueprint, folder)
        return Artifacts(pte, etrecord_file.write(graphs, folder), recipe=blueprint.recipe)


def build_against(blueprint: Blueprint, folder: Folder) -> Built:
    """`build_program` for a model that may be quantized already, with its float model's layers."""
    assert blueprint.reference
    program = blueprint.subject.program
    try:
        is_tied = counterparts.tie(program, blueprint.reference.program)
        reason = "some layers of the reference could not be paired with the model's"
    except EtprofError as error:
        is_tied, reason = False, f"the reference does not export: {error.cause.rstrip('.')}"
    built = build_program(replace(blueprint, is_tied=is_tied), folder)
    if is_tied:
        return built
    return replace(built, probed=False).with_notes(
        f"There are no per-layer errors, because {reason}."
    )


def build(blueprint: Blueprint, folder: Folder) -> Built:
    return build_methods({blueprint.subject.method: blueprint}, folder)


def build_methods(blueprints: Mapping[str, Blueprint], folder: Folder) -> Built:
    """Build one program with a method for each blueprint. Buffers of the same name are shared."""
    return add_etrecord(_build_without_etrecord(blueprints, folder))


def build_program(blueprint: Blueprint, folder: Folder) -> Built:
    """Leave the ETRecord for later. It is slow to write, and no measurement reads it."""
    return _build_without_etrecord({blueprint.subject.method: blueprint}, folder)


def _build_without_etrecord(blueprints: Mapping[str, Blueprint], folder: Folder) -> Built:
    pte, graphs = to_executorch.write_methods(blueprints, folder)
    methods = {name: _describe(name, each, pte, folder) for name, each in graphs.items()}
    first = methods.pop(next(iter(methods)))
    return replace(first, other_methods=methods, needs_etrecord=True)


def _describe(method: str, graphs: to_executorch.Graphs, pte: Path, folder: Folder) -> Built:
    """What is known about one method before it runs."""
    blueprint = graphs.blueprint
    notes = []
    found, links, _ = calls.link(graphs.lowering)
    refused = [call for call in found if call.node in graphs.refusals]
    links = replace(links, refusals={call.id: graphs.refusals[call.node] for call in refused})

    recipe = blueprint.applied_recipe()
    if blueprint.is_already_quantized:
        notes.append(
            f"The model is already quantized, so the recipe {recipe.base} changed nothing."
        )
    else:
        notes += shortfalls(recipe, graphs.lowering, found) + _calibration_notes(blueprint)
    float_graph = blueprint.subject.program.module(check_guards=False)
    for name in blueprint.recipe.rewrites:
        if name not in recipe.rewrites:
            notes.append(f"The rewrite {name} found nothing to change in this model.")
    has_data = blueprint.own_text is not None or isinstance(blueprint.calibration, Data)
    notes += correction_notes(blueprint.recipe.corrections, recipe.corrections, has_data)
    if FOLD_CONSTANTS in recipe.rewrites:
        growth = file_growth(rewrites.constants.added_bytes(float_graph.graph))
        notes += [growth] if growth else []
    survey = rewrites.survey(float_graph)
    rewritable = {call.id: survey[call.node] for call in found if call.node in survey}
    unquantizable = {}
    if recipe.format.is_quantized:
        is_xnnpack = recipe.backend == DEFAULT_BACKEND
        unquantizable = obstacles.survey(float_graph.graph, found, is_xnnpack)
    facts: dict[str, Fact] = {}
    if precision := _precision_as_given(blueprint, graphs.lowering):
        if precision in FORMATS:
            recipe = replace(recipe, base=precision)
        if not blueprint.reference:
            facts["reference_precision"] = precision
            notes.append(
                f"The model is already {precision}, and is its own reference, in PyTorch's "
                "times too. Pass reference= to etprof.profile to compare it with float32."
            )

    title, program = blueprint.title, programs.read(pte, method)
    program = with_interface(program, blueprint.subject, graphs.edge)
    measurement = Measurement(
        title,
        recipe.named(),
        program,
        found,
        links,
        facts=facts,
        notes=tuple(notes),
        rewritable=rewritable,
        unquantizable=unquantizable,
    )
    if graphs.simulator:
        measurement = graphs.simulator.estimate(measurement)
    measurement = with_checksums(measurement, blueprint.subject.program.state_dict)
    return Built(measurement, Artifacts(pte, recipe=recipe), folder, graphs)


def _precision_as_given(blueprint: Blueprint, record: Lowering) -> str:
    """The format that the model came in, such as "int8", if the recipe did not convert it.

    It is "" for a float32 model.
    """
    if not (blueprint.recipe.format.is_float32 or blueprint.is_already_quantized):
        return ""
    # Leave out the delegates' events: a delegate may compute a float32 model in float16.
    found = likely_recipe(replace(record, delegate_events={})).format
    if not found.is_float32:
        return found.name
    return "quantized" if blueprint.subject.has_torchao_weights else ""


def _calibration_notes(blueprint: Blueprint) -> list[str]:
    if not blueprint.calibrates:
        return []
    if not isinstance(blueprint.calibration, Data):
        return [
            "Quantization ranges were calibrated on the example input alone. "
            "Pass calibration= with real data."
        ]
    if dropped := blueprint.calibration.dropped:
        return [f"{dropped} calibration rows did not fill a batch, and were left out."]
    return []
