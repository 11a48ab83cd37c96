"""`etprof.profile`: one call on any model or program."""

from typing import Any

from etprof.formats.files import FilePath
from etprof.results.profile import Profile
from etprof.workflows.session import started


def profile(
    model: Any,
    args: Any = None,
    kwargs: Any = None,
    *,
    recipe: Any = None,
    backend: Any = None,
    calibration: Any = None,
    samples: Any = None,
    dynamic_shapes: Any = None,
    threads: int | None = None,
    runs: int | None = None,
    out: FilePath | None = None,
    reference: Any = None,
    etrecord: FilePath | None = None,
    ptd: FilePath | None = None,
    method: str | None = None,
    metrics: Any = None,
    clock_hz: float | None = None,
    sram_budget: int | None = None,
) -> Profile:
    """Profile a model on ExecuTorch, layer by layer, next to PyTorch.

    `model` is an `nn.Module`, an `ExportedProgram`, an `ExecutorchProgramManager`, the result of
    `generate_etrecord`, or a path to a .pt2, .pte or .bpte. For a program that is already lowered, `reference` is
    the float model. docs/reference.md describes every argument.
    """
    with started(
        4,
        args,
        kwargs,
        recipe=recipe,
        backend=backend,
        calibration=calibration,
        samples=samples,
        dynamic_shapes=dynamic_shapes,
        threads=threads,
        runs=runs,
        out=out,
        metrics=metrics,
        clock_hz=clock_hz,
        sram_budget=sram_budget,
    ) as request:
        from etprof.workflows import from_model, from_program

        if from_program.is_lowered(model):
            return from_program.profile(model, request, reference, etrecord, ptd, method)
        from_model.refuse(
            etrecord=etrecord, ptd=ptd, method=None if method == "forward" else method
        )
        return from_model.profile(model, request, reference)
