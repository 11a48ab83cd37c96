"""`etprof.sweep`: many models by many recipes, each result saved as it ends."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING

from etprof.analysis.comparison.variants import DEFAULT
from etprof.capture import jobs
from etprof.errors import EtprofError, stage
from etprof.formats import files, saved
from etprof.results.comparison import Comparison, profile_of
from etprof.results.profile import Profile
from etprof.results.sweep import Sweep
from etprof.workflows import arguments
from etprof.workflows.profile import profile

if TYPE_CHECKING:
    from distributed import Client


def sweep(
    models: Mapping[str, Sequence[object] | Mapping[str, object] | Callable[[], object]],
    recipes: arguments.Recipes = DEFAULT,
    *,
    out: files.FilePath,
    executor: "Executor | Client | None" = None,
    **options: object,
) -> Sweep:
    """Profile each model with each recipe. What fails keeps its row, and is tried again next time.

    Args:
        models: By name, each as `(model, args)`, as a dict of `etprof.profile`'s arguments, or as
            a function that returns either and is called where the work runs.
        recipes: A list of what `etprof.profile` takes as a recipe, or a mapping from names to such.
        out: The folder that each result is saved in. Those already there are not made again.
        executor: A `concurrent.futures.Executor` or a Dask `Client`. By default, work runs here.
        options: Keywords for every `etprof.profile` call.

    Example:
        >>> etprof.sweep({"small": (small, x), "large": (large, x)}, out="sweep", runs=30).table
    """
    known = signature(profile).parameters.keys() - {"recipe", "out"}
    planned = jobs.list_jobs(models, recipes, options, known)
    executor = jobs.choose_executor(executor)
    with stage("Preparing the output folder", "pass as out= a folder that you can write to"):
        folder = Path(out).expanduser()
        folder.mkdir(parents=True, exist_ok=True)

    results: dict[str, dict[str, Profile | EtprofError]] = {model: {} for model in models}
    failures = {}
    missing = [job for job in planned if not (folder / job.file_name).exists()]
    with jobs.submit(_run, missing, executor) as finished:
        for job, result in finished:
            try:
                with stage("Running the job", "run the sweep again"):
                    document = saved.loads(result())
            except EtprofError as error:
                failures[job.file_name] = error
            else:
                saved.write(folder / job.file_name, document)
    for job in planned:
        failure = failures.get(job.file_name)
        results[job.model][job.variant] = failure or profile_of(folder / job.file_name)
    return Sweep((model, Comparison(variants)) for model, variants in results.items())


def _run(job: jobs.Job) -> str:
    """The job's profile, as the text of a saved file."""
    entry = saved.SavedProfile(replace(job.run(profile).measurement, title=job.model))
    return saved.dumps(saved.Document("etprof", saved.VERSION, "profile", {"": entry}))
