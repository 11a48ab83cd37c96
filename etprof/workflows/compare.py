"""`etprof.compare`: several recipes for one model, timed in interleaved runs with one baseline."""

from contextlib import ExitStack

from etprof.analysis.comparison.variants import DEFAULT, named
from etprof.errors import EtprofError
from etprof.formats.files import FilePath
from etprof.records.device import Device
from etprof.records.values import takes_numpy_numbers
from etprof.results.comparison import Comparison
from etprof.results.profile import Profile
from etprof.workflows.setup import arguments
from etprof.workflows.setup.request import Request, start


@takes_numpy_numbers
def compare(
    model: arguments.FloatModel,
    args: arguments.Inputs = None,
    kwargs: arguments.Keywords = None,
    *,
    recipes: arguments.Recipes = DEFAULT,
    backend: arguments.BackendChoice = None,
    calibration: arguments.Batches = None,
    samples: arguments.Batches = None,
    dynamic_shapes: arguments.Shapes = None,
    method: str | None = None,
    threads: int | None = None,
    runs: int | None = None,
    out: FilePath | None = None,
    metrics: arguments.Metrics = None,
    class_scores: arguments.ClassScores = None,
    clock_hz: float | None = None,
    sram_budget: int | None = None,
    torch_compile: bool = False,
    device: Device | str | None = None,
    errors: bool = True,
) -> Comparison:
    """Profile a float model with several recipes. A recipe that fails still gets a row.

    Args:
        model: An `nn.Module`, an `ExportedProgram`, or the path of a .pt2.
        args: The example input, which is used for timing: one tensor, or a tuple.
        kwargs: The example's keyword inputs.
        recipes: A list of what `etprof.profile` takes as a recipe, or a dict of them by name.
        backend: The backend for recipes that do not name one. The default is "xnnpack".
        calibration: Batches that set the quantization ranges. The default is the example.
        samples: Batches that errors are measured on. The default is the first 4 of `calibration`.
        dynamic_shapes: As for `torch.export.export`.
        method: The method of the module to use in place of `forward`, such as "encode".
        threads: How many threads the runtime and PyTorch use. The default is 1.
        runs: How many runs to time. The default is 50, or fewer for a slow model.
        out: A folder that keeps every variant's files. The default is a temporary one.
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
    """
    recipes = named(recipes)
    request = Request.from_arguments(locals())
    with start(request, steps=2 * len(recipes) + 3) as plan, ExitStack() as stack:
        from etprof.model import workload
        from etprof.workflows import compare_variants
        from etprof.workflows.setup import preparation

        compare_variants.refuse_lowered(model)
        choices = compare_variants.resolve(recipes, backend, request.options)
        first_recipe, _ = next(iter(compare_variants.successful(choices).values()))
        subject = preparation.open_model(model, request, first_recipe, plan, stack)
        work = workload.choose_workload(subject, calibration, samples, builds=len(recipes))
        results = compare_variants.build_and_measure(work, choices, plan, out, torch_compile)
    variants_by_name: dict[str, Profile | EtprofError] = {}
    for name, result in results.items():
        if isinstance(result, EtprofError):
            variants_by_name[name] = result
        else:
            variants_by_name[name] = Profile(result.measurement, result.artifacts)
    return Comparison(variants_by_name)
