"""`profile` in two separate steps: write the .pte and ETRecord, then run it to get an ETDump."""

from contextlib import ExitStack
from pathlib import Path

from etprof.formats.files import FilePath
from etprof.formats.folder import Artifacts
from etprof.records.device import Device
from etprof.records.values import takes_numpy_numbers
from etprof.workflows.setup import arguments
from etprof.workflows.setup.request import Request, start


def generate_etrecord(
    model: arguments.FloatModel,
    args: arguments.Inputs = None,
    kwargs: arguments.Keywords = None,
    *,
    recipe: arguments.RecipeChoice = None,
    backend: arguments.BackendChoice = None,
    calibration: arguments.Batches = None,
    dynamic_shapes: arguments.Shapes = None,
    method: str | None = None,
    out: FilePath | None = None,
) -> Artifacts:
    """Export, quantize and lower a model, to a .pte and an ETRecord that the stock tools open.

    Args:
        model: An `nn.Module`, an `ExportedProgram`, or the path of a .pt2.
        args: The example input: one tensor, or a tuple.
        kwargs: The example's keyword inputs.
        recipe: "fp32" (the default), "int8", or any other that `etprof.profile` takes.
        backend: "xnnpack" (the default), or any other that `etprof.profile` takes.
        calibration: Batches that set the quantization ranges. The default is the example.
        dynamic_shapes: As for `torch.export.export`.
        method: The method of the module to use in place of `forward`, such as "encode".
        out: A folder for the files. Without it they last as long as the result does.

    Example:
        >>> files = etprof.generate_etrecord(model, x, out="build")
        >>> files.pte, files.etrecord
    """
    request = Request.from_arguments(locals())
    with start(request, steps=2) as plan, ExitStack() as stack:
        from etprof.lowering import build, recipes
        from etprof.model import workload
        from etprof.workflows.setup import preparation

        whole_recipe, builder = preparation.resolve_recipe(request)
        subject = preparation.open_model(model, request, whole_recipe, plan, stack)
        batches = workload.choose_workload(subject, calibration, None).calibration
        plan.progress("Lowering")
        return build.write_files(recipes.Blueprint(subject, whole_recipe, builder, batches), out)


@takes_numpy_numbers
def generate_etdump(
    pte: FilePath | Artifacts,
    args: arguments.Inputs = None,
    kwargs: arguments.Keywords = None,
    *,
    runs: int | None = None,
    threads: int | None = None,
    method: str | None = None,
    ptd: FilePath | None = None,
    out: FilePath | None = None,
    device: Device | str | None = None,
) -> Path:
    """Run a program with tracing on, and write a dump of its runs without the warm-up.

    Args:
        pte: The program's path, or the result of `generate_etrecord`.
        args: Its input: one tensor, or a tuple. The default is made up.
        kwargs: Its keyword inputs.
        runs: How many runs to record. The default is 50, or fewer for a slow model.
        threads: How many threads the runtime uses. The default is 1.
        method: Which method to run. The default is "forward".
        ptd: The weights of a program that stores them separately.
        out: A folder for the dump. Without it the dump lasts until Python exits.
        device: Where the program runs: an address such as "ssh://pi@board", or an `etprof.Device`.
            The default is this machine.

    Example:
        >>> dump = etprof.generate_etdump(files, x, runs=20)
        >>> etprof.inspect(dump, files.etrecord, files.pte)
    """
    with start(Request.from_arguments(locals()), steps=1) as plan:
        from etprof.measure.time import etdump_only
        from etprof.model import inputs

        runnable = etdump_only.read_runnable(pte, ptd, method)
        return etdump_only.write_dump(runnable, inputs.example(args, kwargs), plan, out)
