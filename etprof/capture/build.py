"""The stage that builds a program from a float model, and says what is known before it runs."""

from dataclasses import replace

from etprof.analysis import calls
from etprof.analysis.recipes import likely_recipe, shortfalls
from etprof.capture import lowering, recipes
from etprof.capture.built import Built
from etprof.capture.inputs import Data
from etprof.capture.recipes import Blueprint
from etprof.delegates import programs
from etprof.errors import EtprofError
from etprof.formats.files import FilePath
from etprof.formats.folder import Artifacts, Folder
from etprof.records.measurement import Measurement


def make_folder(blueprint: Blueprint, out: FilePath | None) -> Folder:
    return Folder(out, f"{blueprint.subject.title}-{blueprint.recipe.named().base}")


def write_files(blueprint: Blueprint, out: FilePath | None) -> Artifacts:
    """The .pte and the ETRecord, where they are all that is wanted."""
    with make_folder(blueprint, out).discarded_on_failure() as folder:
        pte, graphs = lowering.write_program(blueprint, folder)
        return Artifacts(pte, lowering.write_etrecord(graphs, folder), recipe=blueprint.recipe)


def build(blueprint: Blueprint, folder: Folder) -> Built:
    pte, graphs = lowering.write_program(blueprint, folder)
    notes = []
    try:
        record = lowering.write_etrecord(graphs, folder)
    except EtprofError as error:
        record = None
        reason = error.cause.splitlines()[-1]
        notes.append(f"There is no ETRecord, since ExecuTorch could not write one: {reason}")
    lowering.free_memory()

    found, links, _ = calls.link(graphs.lowering)
    refused = [call for call in found if call.node in graphs.refusals]
    links = replace(links, refusals={call.id: graphs.refusals[call.node] for call in refused})

    notes += shortfalls(blueprint.recipe, graphs.lowering, found)
    recipe, actual_base = blueprint.recipe.named(), likely_recipe(graphs.lowering).base
    if recipe.base == "fp32" and actual_base != "fp32":
        recipe = replace(recipe, base=actual_base)
        notes.append(
            f"The model is already {actual_base}, and is its own reference. "
            "Pass reference= to compare it with float32."
        )
    notes += _calibration_notes(blueprint)

    title, program = blueprint.subject.title, programs.read(pte)
    measurement = Measurement(title, recipe, program, found, links, notes=tuple(notes))
    if graphs.simulator:
        measurement = graphs.simulator.estimate(measurement)
    return Built(measurement, Artifacts(pte, record, recipe=blueprint.recipe), folder, graphs)


def _calibration_notes(blueprint: Blueprint) -> list[str]:
    if not recipes.calibrates(blueprint.recipe):
        return []
    if not isinstance(blueprint.calibration, Data):
        return [
            "Quantization ranges were calibrated on the example input alone. "
            "Pass calibration= with real data."
        ]
    if dropped := blueprint.calibration.dropped:
        return [f"{dropped} calibration rows did not fill a batch, and were left out."]
    return []
