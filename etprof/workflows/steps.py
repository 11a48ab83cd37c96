"""`profile`, step by step: write the program and its ETRecord, then run it for an ETDump."""

import atexit
from pathlib import Path
from typing import Any

from etprof.capture import timing, toolchain
from etprof.formats import files
from etprof.formats.folder import Artifacts, Folder
from etprof.workflows.session import started


def generate_etrecord(
    model: Any,
    args: Any = None,
    kwargs: Any = None,
    *,
    recipe: Any = None,
    backend: Any = None,
    calibration: Any = None,
    dynamic_shapes: Any = None,
    out: files.FilePath | None = None,
) -> Artifacts:
    """Export, quantize and lower `model`. The result's `pte` and `etrecord` are files that the stock tools open."""
    with started(
        2, args, kwargs, backend=backend, dynamic_shapes=dynamic_shapes, out=out
    ) as request:
        from etprof.capture import lowering, recipes
        from etprof.workflows import from_model

        recipe, made_by = request.resolved(recipe)
        request.progress("Exporting")
        with (
            from_model.subject_of(model, request, recipe) as subject,
            from_model.folder_for(subject, request, recipe).discarded_on_failure() as folder,
        ):
            data = (
                [subject.example]
                if calibration is None
                else subject.data("calibration", calibration)
            )
            request.progress("Lowering")
            made = lowering.build(recipes.Blueprint(subject, recipe, made_by, data))
            return Artifacts(
                lowering.write_pte(made.manager, folder),
                lowering.write_etrecord(made, folder),
                recipe=recipe,
            )


def generate_etdump(
    pte: files.FilePath | Artifacts,
    args: Any = None,
    kwargs: Any = None,
    *,
    runs: int | None = None,
    threads: int | None = None,
    method: str | None = None,
    ptd: files.FilePath | None = None,
    out: files.FilePath | None = None,
) -> Path:
    """Run a program with tracing on, and return the path of a dump that holds the timed runs, without the warm-up.

    Without `out` the dump lasts until Python exits.
    """
    threads = timing.check(runs, threads)
    with toolchain.session(1) as progress:
        from etprof.capture import inputs
        from etprof.capture.devices.runtime import Runtime
        from etprof.delegates.programs import read

        file = (
            pte.need("pte", "Loading the program", "pass a path")
            if isinstance(pte, Artifacts)
            else files.existing(pte)
        )
        program = read(file, method)
        example = inputs.example(args, kwargs) or inputs.made_up(program.methods[0])
        values = [
            inputs.to_numpy(leaf) for leaf in inputs.ordered(example, program.methods[0]).flat()
        ]
        progress("Timing")
        with (
            Folder(out, file.stem, only=".etdp").discarded_on_failure() as folder,
            Runtime(
                file, program, threads, None if ptd is None else files.expect(ptd, "ptd")
            ) as runtime,
        ):
            runtime.time(
                values, runs or timing.default_runs(runtime.time(values, 1)[0]), traced=True
            )
            with folder.create(".etdp") as path:
                runtime.dump(path)
    if out is None:
        atexit.register(folder.discard)
    return folder.file(".etdp")
