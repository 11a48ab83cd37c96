"""`etprof.compare`: several recipes, thread counts or input sizes, timed in interleaved runs."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from etprof.analysis.comparison.variants import DEFAULT, named
from etprof.errors import EtprofError
from etprof.formats.files import FilePath
from etprof.lowering.built_program import Built
from etprof.records.device import Device
from etprof.records.values import takes_numpy_numbers
from etprof.results.comparison import Comparison
from etprof.results.profile import Profile
from etprof.workflows.scaling import options
from etprof.workflows.setup import arguments
from etprof.workflows.setup.request import Request, start


@takes_numpy_numbers
def compare(
    model: arguments.Model,
    args: arguments.Inputs = None,
    kwargs: arguments.Keywords = None,
    *,
    recipes: arguments.Recipes = DEFAULT,
    backend: arguments.BackendChoice = None,
    calibration: arguments.Batches = None,
    samples: arguments.Batches = None,
    dynamic_shapes: arguments.Shapes = None,
    method: str | None = None,
    threads: int | Iterable[int] | None = None,
    inputs: Mapping[str, arguments.Inputs] | None = None,
    runs: int | None = None,
    out: FilePath | None = None,
    reference: arguments.Reference = None,
    etrecord: FilePath | None = None,
    ptd: FilePath | Sequence[FilePath] | None = None,
    metrics: arguments.Metrics = None,
    class_scores: arguments.ClassScores = None,
    clock_hz: float | None = None,
    sram_budget: int | None = None,
    torch_compile: bool = False,
    device: Device | str | None = None,
    errors: bool = True,
) -> Comparison:
    """Profile a model with several recipes, thread counts or input sizes.

    A variant that fails still gets a row. Thread counts and sizes are compared on one build, so
    they take one recipe, which is "fp32" by default.

    Args:
        model: An `nn.Module`, an `ExportedProgram`, or the path of a .pt2. For thread counts and
            sizes, also a program that is already lowered, such as a .pte.
        args: The example input, which is used for timing: one tensor, or a tuple.
        kwargs: The example's keyword inputs.
        recipes: A list of what `etprof.profile` takes as a recipe, or a dict of them by name.
        backend: The backend for recipes that do not name one. The default is "xnnpack".
        calibration: Batches that set the quantization ranges. The default is the example.
        samples: Batches that errors are measured on. The default is the first 4 of `calibration`.
        dynamic_shapes: As for `torch.export.export`.
        method: The method of the module to use in place of `forward`, such as "encode".
        threads: How many threads the runtime and PyTorch use. The default is 1. With a list, each
            count is a variant.
        inputs: Inputs of different sizes by name, each a variant: a tensor, a tuple, or a dict of
            keyword inputs. If there is no example, the largest is used.
        runs: How many runs to time. By default, as many as the medians need, up to 50.
        out: A folder that keeps every variant's files. The default is a temporary one.
        reference: The float model of a lowered program. It adds PyTorch's times and the errors.
        etrecord: The ETRecord of a lowered program, which names its layers.
        ptd: The weights of a lowered program that stores them separately.
        metrics: Functions of (reference, actual) numpy arrays, by name, to add to `outputs`.
        class_scores: Which outputs are class scores, and so get top-1 figures: True for all, False
            for none, or their names. By default, this is inferred from the labels, the
            outputs' names and the last layer.
        clock_hz: The clock frequency, for the variants that target an NPU.
        sram_budget: The bytes of SRAM that such an NPU may use.
        torch_compile: Whether to time the model under `torch.compile` too.
        device: Where the program runs: an address such as "ssh://pi@board", or an `etprof.Device`.
            The default is this machine.
        errors: False skips every error column, and the extra lowering that measuring them needs.

    Example:
        >>> comparison = etprof.compare(model, x, recipes=["fp32", "int8"], calibration=batches)
        >>> comparison.table, comparison["int8"].layers
        >>> etprof.compare(model, x, threads=[1, 2]).plot.scaling()
    """
    request = Request.from_arguments(locals())
    counts = options.thread_counts(threads)
    if counts or inputs is not None:
        request = options.with_one_recipe(request, recipes, torch_compile)
        results = _compare_settings(model, request, counts, inputs)
    else:
        options.refuse_program_arguments(request)
        results = _compare_recipes(model, request, named(recipes), torch_compile)
    variants_by_name: dict[str, Profile | EtprofError] = {}
    for name, result in results.items():
        if isinstance(result, EtprofError):
            variants_by_name[name] = result
        else:
            variants_by_name[name] = Profile(result.measurement, result.artifacts)
    return Comparison(variants_by_name)


def _compare_settings(
    model: Any, request: Request, counts: list[int], inputs: Mapping[str, Any] | None
) -> dict[str, Built | EtprofError]:
    if inputs is not None:
        options.check_inputs(inputs, counts, request)
    if counts:
        request = replace(request, threads=counts[0])
    with start(request, steps=4) as plan, ExitStack() as stack:
        if counts:
            options.check_cores(counts, plan.connection)
        from etprof.workflows.scaling import run

        if inputs is None:
            return run.by_threads(model, request, counts, plan, stack)
        return run.by_size(model, request, inputs, plan, stack)


def _compare_recipes(
    model: Any, request: Request, recipes: Mapping[str, Any], torch_compile: bool
) -> dict[str, Built | EtprofError]:
    with start(request, steps=2 * len(recipes) + 3) as plan, ExitStack() as stack:
        from etprof.model import workload
        from etprof.workflows import compare_variants
        from etprof.workflows.setup import preparation

        compare_variants.refuse_lowered(model)
        choices = compare_variants.resolve(recipes, request.backend, request.options)
        first_recipe, _ = next(iter(compare_variants.successful(choices).values()))
        subject = preparation.open_model(model, request, first_recipe, plan, stack)
        work = workload.choose_workload(
            subject, request.calibration, request.samples, builds=len(recipes)
        )
        return compare_variants.build_and_measure(work, choices, plan, request.out, torch_compile)
