"""One program that is ready to be measured: built here from a recipe, or lowered by the user."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from etprof.analysis import calls, recipes
from etprof.capture import lowering
from etprof.capture.backends.backend import Runner
from etprof.capture.devices.runtime import Runtime
from etprof.capture.recipes import Blueprint
from etprof.delegates import programs
from etprof.errors import EtprofError
from etprof.formats.folder import Artifacts, Folder
from etprof.records.graph import Lowering
from etprof.records.measurement import Measurement


@dataclass
class Target:
    measurement: Measurement  # what is known before anything runs
    artifacts: Artifacts
    folder: Folder
    build: lowering.Build | None = None
    lowering: Lowering | None = (
        None  # of a program lowered elsewhere, if its layers are those of the reference
    )
    probed: bool = True  # False where only the outputs' errors are wanted
    runs: bool = True  # False where only the float model is left to measure

    def runner(self, threads: int) -> AbstractContextManager[Runner]:
        file, program = self.artifacts.pte, self.measurement.program
        assert file and program
        if self.build:
            return self.build.blueprint.backend.runner(self.build.manager, file, program, threads)
        return Runtime(file, program, threads, self.artifacts.ptd)


def built(blueprint: Blueprint, folder: Folder) -> Target:
    made, notes = lowering.build(blueprint), []
    file = lowering.write_pte(made.manager, folder)
    made.release()
    try:
        record = lowering.write_etrecord(made, folder)
    except EtprofError as error:
        record = None
        notes.append(
            f"There is no ETRecord, since ExecuTorch could not write one: {error.cause.splitlines()[-1]}"
        )
    lowering.free_memory()
    found, links, _ = calls.link(made.lowering)
    links = replace(
        links,
        refusals={
            call.id: made.refusals[call.node] for call in found if call.node in made.refusals
        },
    )

    notes += recipes.shortfalls(blueprint.recipe, made.lowering, found)
    recipe = blueprint.recipe.named()
    if recipe.base == "fp32" and (own := recipes.likely_recipe(made.lowering).base) != "fp32":
        recipe = replace(recipe, base=own)
        notes.append(
            f"The model is already {own}, and is its own reference. Pass reference= to compare it with float32."
        )
    measurement = Measurement(
        blueprint.subject.title, recipe, programs.read(file), found, links, notes=tuple(notes)
    )
    return Target(measurement, Artifacts(file, record, recipe=blueprint.recipe), folder, made)
