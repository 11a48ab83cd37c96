"""`etprof.sweep`: many models by many recipes, each result saved as it ends."""

import fcntl
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Executor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

from etprof.analysis.comparison import variants
from etprof.capture import timing
from etprof.errors import EtprofError, cause_of, stage
from etprof.formats import files, saved
from etprof.records.recipe import Recipe
from etprof.results.comparison import Comparison, profile_of
from etprof.results.profile import Profile
from etprof.results.sweep import Sweep
from etprof.workflows.profile import profile

# Not under TMPDIR, which schedulers set to another folder for each job on one host.
_LOCK = "/tmp/etprof-sweep.lock"
_ARGUMENTS = signature(profile).parameters.keys() - {"recipe", "out"}
_MODEL_ADVICE = "give each model as (model, args), as a dict of etprof.profile's arguments, or as a function for either"


@dataclass(frozen=True)
class Job:
    """One model and one recipe. It takes and returns values, so a worker needs no shared disk."""

    model: str
    variant: str
    source: Any = field(repr=False)
    recipe: Any = field(repr=False)
    options: Mapping[str, Any] = field(repr=False)

    @property
    def file_name(self) -> str:
        """Another recipe or setting under the same names is another result."""
        recipe = self.recipe if isinstance(self.recipe, Recipe) else Recipe(self.recipe)
        settings = sorted(
            (key, value)
            for key, value in self.options.items()
            if isinstance(value, str | int | float)
        )
        identity = self.model, self.variant, variants.name_of(recipe), recipe.keep_float, settings
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", f"{self.model[:60]}--{self.variant[:60]}")
        return f"{stem}-{hashlib.sha256(ascii(identity).encode()).hexdigest()[:10]}.json"

    def run(self) -> str:
        with _alone_on_this_host():
            with stage("Making the model", _MODEL_ADVICE):
                arguments = {
                    **self.options,
                    **_arguments(self.source() if _is_maker(self.source) else self.source),
                }
            if isinstance(self.recipe, Recipe) and self.recipe.backend is not None:
                arguments.pop("backend", None)
            measurement = replace(
                profile(**arguments, recipe=self.recipe).measurement, title=self.model
            )
        return saved.dumps(
            saved.Document(
                "etprof", saved.VERSION, "profile", {"": saved.SavedProfile(measurement)}
            )
        )


def sweep(
    models: Mapping[str, Any],
    recipes: Any = variants.DEFAULT,
    *,
    out: files.FilePath,
    executor: Any = None,
    **options: Any,
) -> Sweep:
    """Profile each model with each recipe, and save each result in the folder `out`. Those already there are kept.

    A model is `(model, args)`, a dict of `etprof.profile`'s arguments, or a function that returns either and is
    called where the work runs. `executor` is a `concurrent.futures.Executor` or a Dask `Client`; without one the
    work runs here. `options` go to every `etprof.profile` call. What fails keeps its row, and is tried again next time.
    """
    jobs = _jobs(models, variants.named(recipes), options)
    executor = executor.get_executor(pure=False) if hasattr(executor, "get_executor") else executor
    if executor is not None and not isinstance(executor, Executor):
        advice = "a concurrent.futures.Executor, or a Dask Client"
        raise EtprofError(
            "Reading the arguments", f"executor is a {type(executor).__name__}", advice
        )
    with stage("Preparing the output folder", "pass as out= a folder that you can write to"):
        folder = Path(out).expanduser()
        folder.mkdir(parents=True, exist_ok=True)

    results: dict[str, Profile | EtprofError] = {
        job.file_name: profile_of(folder / job.file_name)
        for job in jobs
        if (folder / job.file_name).exists()
    }
    with _started([job for job in jobs if job.file_name not in results], executor) as finished:
        for job, outcome in finished:
            try:
                document = saved.loads(outcome())
            except EtprofError as error:
                results[job.file_name] = error
            except (Exception, CancelledError) as error:
                results[job.file_name] = EtprofError(
                    "Running the job", cause_of(error), "run the sweep again"
                )
            else:
                results[job.file_name] = profile_of(saved.write(folder / job.file_name, document))
    return Sweep(
        (
            model,
            Comparison({job.variant: results[job.file_name] for job in jobs if job.model == model}),
        )
        for model in models
    )


def _jobs(
    models: Mapping[str, Any], recipes: Mapping[str, Any], options: Mapping[str, Any]
) -> list[Job]:
    if not isinstance(models, Mapping):
        raise EtprofError(
            "Reading the arguments", f"models is a {type(models).__name__}", "a mapping from names"
        )
    variants.check_names(models, "models", _MODEL_ADVICE)
    timing.check(options.get("runs"), options.get("threads"))
    for given in (
        options,
        *(_arguments(source) for source in models.values() if not _is_maker(source)),
    ):
        _check(given)
        if spent := [name for name, value in given.items() if isinstance(value, Iterator)]:
            cause = f"{spent[0]} can be read only once, and a sweep reads it for each recipe"
            raise EtprofError("Reading the arguments", cause, "a list or a DataLoader")
    return [
        Job(m, v, source, recipe, options)
        for m, source in models.items()
        for v, recipe in recipes.items()
    ]


def _is_maker(source: Any) -> bool:
    return callable(source) and not hasattr(source, "forward")


def _arguments(source: Any) -> dict[str, Any]:
    if isinstance(source, tuple | list) and len(source) in (2, 3):
        return dict(zip(("model", "args", "kwargs"), source))
    if not isinstance(source, Mapping) or "model" not in source:
        raise EtprofError(
            "Reading the arguments",
            f"a model was given as a {type(source).__name__}",
            _MODEL_ADVICE,
        )
    _check(source)
    return dict(source)


def _check(arguments: Mapping[str, Any]) -> None:
    if unknown := [name for name in arguments if name not in _ARGUMENTS]:
        advice = f"one of {', '.join(sorted(_ARGUMENTS))}"
        raise EtprofError(
            "Reading the arguments", f"a sweep has no argument {unknown[0]!r}", advice
        )


@contextmanager
def _started(
    jobs: list[Job], executor: Executor | None
) -> Iterator[Iterator[tuple[Job, Callable[[], str]]]]:
    """Each job as it ends, with a function that gives its result. Leaving cancels what has not begun."""
    if executor is None:
        yield ((job, job.run) for job in jobs)
        return
    futures = {}
    try:
        with stage(
            "Submitting the jobs", "an executor that is running, and models that it can pickle"
        ):
            for job in jobs:
                futures[executor.submit(partial(Job.run, job))] = job
        yield ((futures[future], future.result) for future in as_completed(futures))
    finally:
        for future in futures:
            future.cancel()


@contextmanager
def _alone_on_this_host() -> Iterator[None]:
    """For the whole job, since one's lowering would disturb another's timing. A killed holder frees the lock."""
    with stage("Taking this host's turn", f"make {_LOCK} a file that every user can read"):
        # Linux refuses O_CREAT on another user's file in /tmp, even where it exists.
        descriptor = os.open(
            _LOCK,
            os.O_RDONLY | os.O_NOFOLLOW | (0 if os.path.lexists(_LOCK) else os.O_CREAT),
            0o644,
        )
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
