"""`etprof.tune` and `etprof.sensitivity`: which modules to keep in float, and what each costs."""

from etprof.formats.files import FilePath
from etprof.records.device import Device
from etprof.records.goal import FLOAT_MACS, Goal
from etprof.records.values import takes_numpy_numbers
from etprof.results.profile import Profile
from etprof.workflows.optimize import search_for
from etprof.workflows.setup import arguments
from etprof.workflows.setup.request import Request, check_target


@takes_numpy_numbers
def tune(
    model: arguments.FloatModel,
    args: arguments.Inputs = None,
    kwargs: arguments.Keywords = None,
    *,
    min_sqnr_db: float | None = 25,
    recipe: arguments.RecipeChoice = "int8",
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
    """Find a build that meets an accuracy target while keeping as few MACs as possible in float.

    In the result, `summary["target_met"]` is judged on the runtime, `recipe` builds the program
    again, `trials` holds what was tried, and `sensitivity` what each module costs.

    Args:
        model: An `nn.Module`, an `ExportedProgram`, or the path of a .pt2.
        args: The example input, which is used for timing: one tensor, or a tuple.
        kwargs: The example's keyword inputs.
        min_sqnr_db: The lowest SQNR, in dB, that any output may have. None changes nothing.
        recipe: "int8", "int8-per-tensor", "int8-dynamic", a PT2E `Quantizer`, or a `Recipe`.
        backend: "xnnpack" (the default), or any other that `etprof.profile` takes.
        calibration: Batches that set the quantization ranges, and that the search uses.
        samples: Held-out batches to validate the result on. The default is every second one of the
            first 16 in `calibration`, which the search then does not use.
        dynamic_shapes: As for `torch.export.export`.
        method: The method of the module to use in place of `forward`, such as "encode".
        threads: How many threads the runtime and PyTorch use. The default is 1.
        runs: How many runs to time. By default, as many as the medians need, up to 50.
        out: A folder that keeps the chosen build's files. The default is a temporary one.
        metrics: Functions of (reference, actual) numpy arrays, by name, to add to `outputs`.
        class_scores: Which outputs are class scores, and so get top-1 figures: True for all, False
            for none, or their names. By default, this is inferred from the labels, the
            outputs' names and the last layer.
        device: Where the program runs: an address such as "ssh://pi@board", or an `etprof.Device`.
            The default is this machine.

    Example:
        >>> best = etprof.tune(model, x, calibration=batches, min_sqnr_db=25)
        >>> best.summary["target_met"], best.recipe
    """
    if min_sqnr_db is not None:
        check_target(min_sqnr_db)
    request = Request.from_arguments(locals())
    limits = {} if min_sqnr_db is None else {"sqnr_db": min_sqnr_db}
    return search_for(model, request, Goal(FLOAT_MACS, limits))


def sensitivity(
    model: arguments.FloatModel,
    args: arguments.Inputs = None,
    kwargs: arguments.Keywords = None,
    **options: object,
) -> Profile:
    """Profile a recipe as it is, and simulate what quantizing each module costs.

    Args:
        model: An `nn.Module`, an `ExportedProgram`, or the path of a .pt2.
        args: The example input, which is used for timing: one tensor, or a tuple.
        kwargs: The example's keyword inputs.
        options: Any keywords of `etprof.tune` but `min_sqnr_db`, such as `recipe` (the default is
            "int8") and `calibration`.

    Example:
        >>> etprof.sensitivity(model, x, calibration=batches).sensitivity
    """
    return tune(model, args, kwargs, **options, min_sqnr_db=None)  # type: ignore[arg-type]
