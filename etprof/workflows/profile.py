"""`etprof.profile`: one call on any model or program."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from etprof.formats.files import FilePath
from etprof.records.device import Device
from etprof.records.values import takes_numpy_numbers
from etprof.results.profile import Profile
from etprof.workflows.setup import arguments
from etprof.workflows.setup.request import Request, start


@takes_numpy_numbers
def profile(
    model: arguments.Model,
    args: arguments.Inputs = None,
    kwargs: arguments.Keywords = None,
    *,
    recipe: arguments.RecipeChoice = None,
    backend: arguments.BackendChoice = None,
    calibration: arguments.Batches = None,
    samples: arguments.Batches = None,
    dynamic_shapes: arguments.Shapes = None,
    threads: int | None = None,
    runs: int | None = None,
    out: FilePath | None = None,
    reference: arguments.Reference = None,
    etrecord: FilePath | None = None,
    ptd: FilePath | Sequence[FilePath] | None = None,
    method: str | None = None,
    metrics: arguments.Metrics = None,
    class_scores: arguments.ClassScores = None,
    clock_hz: float | None = None,
    sram_budget: int | None = None,
    device: Device | str | None = None,
    errors: bool = True,
) -> Profile:
    """Profile a model on ExecuTorch, layer by layer, next to PyTorch.

    Args:
        model: An `nn.Module` or an `ExportedProgram`; a program that is already lowered, such as
            the result of `generate_etrecord`; or the path of a .pt2, .pte or .bpte.
        args: The example input, which is used for timing: one tensor, or a tuple. It is optional
            for a file: the file's own example is used, or one is generated.
        kwargs: The example's keyword inputs.
        recipe: "fp32" (the default), "fp16", "int8" (the default on an NPU), "int8-per-tensor",
            "int8-dynamic", "8da4w", a PT2E `Quantizer`, or an `etprof.Recipe`.
        backend: "xnnpack" (the default), "portable", "vulkan", "coreml", "cortex-m", an NPU such as
            "ethos-u55-128", or a list of names and partitioners, which fall back in order.
        calibration: Batches that set the quantization ranges, such as a list or a `DataLoader`.
            The default is the example.
        samples: Batches that errors are measured on. The default is the first 4 of `calibration`.
        dynamic_shapes: As for `torch.export.export`.
        threads: How many threads the runtime and PyTorch use. The default is 1.
        runs: How many runs to time. By default, as many as the medians need, up to 50.
        out: A folder that keeps the .pte, ETRecord and ETDump. The default is a temporary one.
        reference: The float model, where `model` is already lowered or quantized. It adds
            PyTorch's times and the errors.
        etrecord: The ETRecord of a lowered program, which names its layers.
        ptd: The weights of a lowered program that stores them separately: one file, or a list.
        method: Which method of the module or the program to run. The default is "forward".
        metrics: Functions of (reference, actual) numpy arrays, by name. Each becomes a column of
            `outputs`.
        class_scores: Which outputs are class scores, and so get top-1 figures: True for all, False
            for none, or their names. By default, this is inferred from the labels, the
            outputs' names and the last layer.
        clock_hz: The clock of an NPU.
        sram_budget: The bytes of SRAM that an NPU may use.
        device: Where the program runs: an address such as "ssh://pi@board", or an `etprof.Device`.
            The default is this machine.
        errors: False skips every error column, and the extra lowering that measuring them needs.

    Example:
        >>> result = etprof.profile(model, x, recipe="int8", calibration=batches)
        >>> result.layers, result.findings
        >>> result.to_html("report.html")
    """
    return run(model, Request.from_arguments(locals()))


def run(model: Any, request: Request) -> Profile:
    with start(request, steps=4) as plan, ExitStack() as stack:
        from etprof.search import advice
        from etprof.workflows.setup import preparation

        workload, built = preparation.prepare(model, request, plan, stack)
        built = advice.measure_one(workload, built, plan)
    return Profile(built.measurement, built.artifacts)
