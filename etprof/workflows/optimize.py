"""`etprof.optimize`: searches for the fastest program that meets an accuracy target."""

from contextlib import ExitStack

from etprof.formats.files import FilePath
from etprof.records.device import Device
from etprof.records.values import takes_numpy_numbers
from etprof.results.profile import Profile
from etprof.search.goal import TIME, Goal
from etprof.workflows.setup import arguments
from etprof.workflows.setup.request import Request, check_target, start


@takes_numpy_numbers
def optimize(
    model: arguments.FloatModel,
    args: arguments.Inputs = None,
    kwargs: arguments.Keywords = None,
    *,
    min_sqnr_db: float = 80,
    recipe: arguments.RecipeChoice = None,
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
    device: Device | str | None = None,
) -> Profile:
    """Find the fastest program that meets an accuracy target, and measure what each change gained.

    It tries graph rewrites, and works around layers that the backend cannot build or computes
    wrongly. A change is kept only if interleaved runs show it to be faster beyond timing noise. In
    the result, `recipe` rebuilds the program, `artifacts.pte` is the program, and `trials` lists
    what was tried.

    Args:
        model: An `nn.Module`, an `ExportedProgram`, or the path of a .pt2.
        args: The example input, which is used for timing: one tensor, or a tuple.
        kwargs: The example's keyword inputs.
        min_sqnr_db: The lowest SQNR, in dB, that any output may have. 80 allows only rounding
            error. A lower target also tries fp16, dynamic and static int8, and mixed precision.
        recipe: The starting point. The default is "fp32".
        backend: "xnnpack" (the default), or any other whose programs run here or on `device`.
        calibration: Batches that set the quantization ranges, and that the search uses.
        samples: Held-out batches to validate the result on. The default is every second one of the
            first 16 in `calibration`, which the search then does not use.
        dynamic_shapes: As for `torch.export.export`.
        method: The method of the module to use in place of `forward`, such as "encode".
        threads: How many threads the runtime and PyTorch use. The default is 1.
        runs: How many runs of the result to time. The default is 50, or fewer for a slow model.
        out: A folder that keeps the chosen build's files. The default is a temporary one.
        metrics: Functions of (reference, actual) numpy arrays, by name, to add to `outputs`.
        class_scores: Which outputs are class scores, and so get top-1 figures: True for all, False
            for none, or their names. By default, this is inferred from the labels, the
            outputs' names and the last layer.
        device: Where the programs are timed: an address such as "ssh://pi@board", or an
            `etprof.Device`. The default is this machine.

    Example:
        >>> best = etprof.optimize(model, x, calibration=batches, min_sqnr_db=25)
        >>> best.recipe, best.artifacts.pte, best.trials
    """
    check_target(min_sqnr_db)
    request = Request.from_arguments(locals())
    return search_for(model, request, Goal(TIME, {"sqnr_db": min_sqnr_db}))


def search_for(model: arguments.FloatModel, request: Request, goal: Goal) -> Profile:
    with start(request, steps=24 if goal.minimize == TIME else 8) as plan, ExitStack() as stack:
        from etprof.search.run import run_search
        from etprof.workflows.setup import preparation

        best = run_search(
            preparation.prepare_search(model, request, goal, plan, stack), request.out
        )
    return Profile(best.measurement, best.artifacts)
