"""`etprof.profile_pipeline`: a model that does not export whole, profiled by its parts."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from etprof.formats.files import FilePath
from etprof.records.device import Device
from etprof.records.values import takes_numpy_numbers
from etprof.results.pipeline import Pipeline
from etprof.workflows.setup import arguments
from etprof.workflows.setup.request import Request, start

if TYPE_CHECKING:
    from torch import nn


@takes_numpy_numbers
def profile_pipeline(
    model: "nn.Module",
    inputs: arguments.Batches,
    parts: Sequence[str] | None = None,
    recipe: "arguments.RecipeChoice | Mapping[str, arguments.RecipeChoice]" = None,
    call: Callable[..., object] | None = None,
    *,
    backend: arguments.BackendChoice = None,
    metrics: arguments.Metrics = None,
    device: Device | str | None = None,
    threads: int | None = None,
    runs: int | None = None,
    out: FilePath | None = None,
    errors: bool = True,
) -> Pipeline:
    """Profile a model whose parts run on ExecuTorch, while the code around them stays in PyTorch.

    Args:
        model: An `nn.Module`. It need not export.
        inputs: A list of batches, each a tensor, a tuple of arguments or a dict of keywords. Only
            the first is timed. All of them calibrate the parts, and count towards the errors.
        parts: The names of the submodules to run on ExecuTorch, or of their methods, such as
            "vae.decode". The default is the largest submodules that export and have weights.
        recipe: As for `etprof.profile`; or a mapping from parts to recipes, in which a part that
            is left out gets the default. A recipe names modules as the whole model does.
        call: Your own code, called as `call(model, *batch)` in place of `model(*batch)`. It runs
            several times, with the same random numbers.
        backend: As for `etprof.profile`, for each part.
        metrics: Functions of (reference, actual) numpy arrays, by name, for each output of the
            final result. The two may differ in shape. Each becomes a column of `outputs`.
        device: Where the parts run: an address such as "ssh://pi@board", or an `etprof.Device`.
            The rest always runs on this machine.
        threads: How many threads the runtime and PyTorch use. The default is 1.
        runs: How many runs to time. By default, as many as the medians need, up to 50.
        out: A folder that keeps each part's .pte, ETRecord and ETDump.
        errors: False skips every error column, and the extra lowering that measuring them needs.

    Example:
        >>> run = etprof.profile_pipeline(detector, [([image],)], recipe={"backbone": "int8"})
        >>> run.parts, run.outputs, run["backbone"].layers
    """
    request = Request(
        threads=threads, runs=runs, out=out, metrics=metrics, device=device, errors=errors
    )
    with start(request, steps=4) as plan, ExitStack() as stack:
        from etprof.scenarios.pipeline import application, choosing, part_recipes
        from etprof.workflows.pipeline_parts import PartsOnRuntime

        batches = application.read_batches(inputs)
        code = stack.enter_context(application.open_application(model, batches, call))
        named = None if parts is None else choosing.find_sites(code.model, parts)
        recipes = part_recipes.PartRecipes(recipe, backend, code.model)
        if named:
            recipes.check_parts(named)
        plan.progress("Recording the calls")
        return PartsOnRuntime(code, named, recipes, plan, out, stack).profile()
