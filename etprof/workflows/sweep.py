"""`etprof.sweep`: profiles many models with many recipes, and saves each result as it finishes."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING

from etprof.analysis.comparison.variants import DEFAULT
from etprof.errors import EtprofError, stage
from etprof.formats import files, saved
from etprof.formats.folder import check_out
from etprof.records.values import takes_numpy_numbers
from etprof.results.comparison import Comparison, Result, result_of
from etprof.results.sweep import Sweep
from etprof.workflows.profile import profile
from etprof.workflows.setup import arguments
from etprof.workflows.sweeps import job_settings, jobs

if TYPE_CHECKING:
    from distributed import Client


@takes_numpy_numbers
def sweep(
    models: Mapping[str, Sequence[object] | Mapping[str, object] | Callable[[], object]],
    recipes: arguments.Recipes = DEFAULT,
    *,
    out: files.FilePath,
    executor: "Executor | Client | None" = None,
    **options: object,
) -> Sweep:
    """Profile each model with each recipe.

    A job that fails still gets a row in the result, and the next sweep tries it again.

    Args:
        models: By name, each as `(model, args)`, as a dict of `etprof.profile`'s arguments, or as
            a function that returns either and is called where the work runs.
        recipes: A list of what `etprof.profile` takes as a recipe, or a dict of them by name.
        out: The folder that each result is saved in. A saved result is profiled again only
            if its model, data, recipe or a setting has changed.
        executor: A `concurrent.futures.Executor` or a Dask `Client`. By default, work runs here.
        options: Keywords for every `etprof.profile` call.

    Example:
        >>> etprof.sweep({"small": (small, x), "large": (large, x)}, out="sweep", runs=30).table
    """
    known = signature(profile).parameters.keys() - {"recipe", "out"}
    planned = jobs.list_jobs(models, recipes, options, known)
    executor = jobs.choose_executor(executor)
    check_out(out)
    with stage("Preparing the output folder", "pass as out= a folder that you can write to"):
        folder = files.expanded(out)
        folder.mkdir(parents=True, exist_ok=True)

    results: dict[str, dict[str, Result | EtprofError]] = {model: {} for model in models}
    failures = {}
    planned = [replace(job, earlier=_saved_settings(folder / job.file_name)) for job in planned]
    missing = [job for job in planned if not job.is_done]
    with jobs.submit(_run, missing, executor) as finished:
        for job, result in finished:
            try:
                with stage("Running the job", "run the sweep again"):
                    text = result()
                    document = saved.loads(text) if text else None
            except EtprofError as error:
                failures[job.file_name] = error
            else:
                if document:
                    saved.write(folder / job.file_name, document)
    for job in planned:
        failure = failures.get(job.file_name)
        results[job.model][job.variant] = failure or result_of(folder / job.file_name)
    return Sweep((model, Comparison(variants)) for model, variants in results.items())


def _saved_settings(file: Path) -> job_settings.Settings | None:
    if not file.exists():
        return None
    entry = saved.read_profile(file)
    return entry.settings or job_settings.inferred_from(entry.measurement)


def _run(job: jobs.Job) -> str:
    """Run a job and return its profile as JSON, or "" if the saved result is still up to date."""
    made, settings = job.run(profile)
    if made is None:
        return ""
    entry = saved.SavedProfile(replace(made.measurement, title=job.model), settings=settings)
    return saved.dumps(saved.Document("etprof", saved.VERSION, "profile", {"": entry}))
