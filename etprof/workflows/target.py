"""One program that is ready to be measured: built here from a recipe, or lowered by the user."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from etprof.analysis import calls
from etprof.analysis.recipes import likely_recipe
from etprof.capture import lowering
from etprof.capture.backends.backend import Runner
from etprof.capture.recipes import Job
from etprof.capture.runtime import Runtime
from etprof.errors import EtprofError
from etprof.formats import pte
from etprof.formats.folder import Artifacts, Folder
from etprof.records.graph import Lowering
from etprof.records.measurement import Measurement

_LITTLE_PCT = 50


@dataclass
class Target:
    measurement: Measurement  # what is known before anything runs
    artifacts: Artifacts
    folder: Folder
    build: lowering.Build | None = None
    lowering: Lowering | None = None  # of a program lowered elsewhere, if its layers are those of the reference
    probed: bool = True  # False where only the outputs' errors are wanted
    runs: bool = True  # False where only the float model is left to measure

    def runner(self, threads: int) -> AbstractContextManager[Runner]:
        file, program = self.artifacts.pte, self.measurement.program
        assert file and program
        if self.build:
            return self.build.job.backend.runner(self.build.manager, file, program, threads)
        return Runtime(file, program, threads, self.artifacts.ptd)


def built(job: Job, folder: Folder) -> Target:
    made, notes = lowering.build(job), []
    file = lowering.write_pte(made.manager, folder)
    made.release()
    try:
        record = lowering.write_etrecord(made, folder)
    except EtprofError as error:
        record = None
        notes.append(f"There is no ETRecord, since ExecuTorch could not write one: {error.cause.splitlines()[-1]}")
    lowering.free_memory()
    found, links, _ = calls.link(made.lowering)
    links = replace(links, refusals={call.id: made.refusals[call.node] for call in found if call.node in made.refusals})

    if job.recipe.base not in ("fp32", "fp16"):
        total = sum(call.macs for call in found if call.macs > 0 and call.precision)
        share = 100 * sum(call.macs for call in found if call.precision == "quantized" and call.macs > 0) / (total or 1)
        if not any(node.target.startswith(("quantized_decomposed", "torchao")) for node in made.lowering.edge):
            notes.append(f"The recipe {job.recipe.label} changed nothing: it quantized no operator of this model.")
        elif total and share < _LITTLE_PCT:
            notes.append(f"The recipe {job.recipe.label} changed little: it quantized {share:.0f}% of the MACs.")
    elif (
        job.recipe.base == "fp16"
        and made.lowering.source
        and not any(n.dtype == "float32" for n in made.lowering.source)
    ):
        notes.append("The recipe fp16 changed nothing: the model has no float32 tensor.")
    recipe = job.recipe.named()
    if recipe.base == "fp32" and (own := likely_recipe(made.lowering).base) != "fp32":
        recipe = replace(recipe, base=own)
        notes.append(
            f"The model is already {own}, and is its own reference. Pass reference= to compare it with float32."
        )
    measurement = Measurement(job.subject.title, recipe, pte.read(file), found, links, notes=tuple(notes))
    return Target(measurement, Artifacts(file, record, recipe=job.recipe), folder, made)
