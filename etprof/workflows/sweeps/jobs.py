"""A sweep's jobs: how they are listed, named and run, one at a time on each host."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Set
from concurrent.futures import Executor, Future, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from filelock import FileLock

from etprof.analysis.comparison import variants
from etprof.errors import EtprofError, stage
from etprof.measure.time import interleaving
from etprof.records.device import Device
from etprof.records.recipe import Recipe
from etprof.workflows.sweeps import job_settings
from etprof.workflows.sweeps.fingerprint import fingerprint
from etprof.workflows.sweeps.job_settings import DATA, MAKER, NO_OWN_SETTINGS, Settings

# Not under TMPDIR, because cluster schedulers give each job on a host a different one.
_LOCK = "/tmp/etprof-sweep.lock"
_READING = "Reading the arguments"
_MODEL_ADVICE = (
    "give each model as (model, args), as a dict of etprof.profile's arguments, or as a function "
    "for either"
)


@dataclass(frozen=True)
class Job:
    """One model with one recipe. It carries its data, so a worker needs no shared disk."""

    model: str
    variant: str
    source: Any = field(repr=False)
    recipe: Any = field(repr=False)
    options: Mapping[str, Any] = field(repr=False)
    earlier: Settings | None = field(default=None, repr=False)  # the saved result's settings

    @property
    def file_name(self) -> str:
        """The result's file name. A hash in it keeps different recipes and options apart."""
        recipe = self.recipe if isinstance(self.recipe, Recipe) else Recipe(self.recipe)
        named = str | int | float | Device
        plain = [each for each in self.options.items() if isinstance(each[1], named)]
        places = recipe.keep_float + recipe.dynamic + recipe.keep_portable
        places += tuple(f"{place}={name}" for place, name in recipe.formats.items())
        build = variants.name_of(recipe), places, sorted(plain)
        digest = hashlib.sha256(ascii((self.model, self.variant, *build)).encode()).hexdigest()
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", f"{self.model[:60]}--{self.variant[:60]}")
        return f"{stem}-{digest[:10]}.json"

    @property
    def is_done(self) -> bool:
        """Whether the saved result is up to date, judged without calling the model's factory."""
        if self.earlier is None:
            return False
        if not _is_maker(self.source):
            return self._is_up_to_date(self._arguments(self.source))
        if NO_OWN_SETTINGS in self.earlier and self._has_same_maker():
            return self._is_up_to_date(self.options, ignored=DATA.difference(self.options))
        return False

    def _has_same_maker(self) -> bool:
        """Whether the model's factory function is unchanged.

        If so, the model counts as unchanged, even though the function may draw new random weights
        each time.
        """
        if self.earlier is None or MAKER not in self.earlier:
            return False
        return self.earlier[MAKER] == fingerprint(self.source)

    def _is_up_to_date(
        self, arguments: Mapping[str, Any], ignored: frozenset[str] = frozenset()
    ) -> bool:
        assert self.earlier is not None
        settings = job_settings.settings_of(arguments, self.recipe)
        return job_settings.agree(self.earlier, settings, ignored)

    def _arguments(self, source: Any) -> dict[str, Any]:
        arguments = {**self.options, **_read_model(source)}
        if isinstance(self.recipe, Recipe) and self.recipe.backend is not None:
            arguments.pop("backend", None)
        return arguments

    def run(self, profile: Callable[..., Any]) -> tuple[Any, Settings]:
        """Return the profile and its settings. The profile is None if the saved one is up to date.

        The job locks the host throughout, because lowering would disturb another job's timing.
        """
        with stage("Taking this host's turn", f"make {_LOCK} a file that every user can write"):
            turn = FileLock(_LOCK, mode=0o666).acquire()
        with turn:
            has_same_maker = _is_maker(self.source) and self._has_same_maker()
            with stage("Making the model", _MODEL_ADVICE):
                source = self.source() if _is_maker(self.source) else self.source
                arguments = self._arguments(source)
            settings = job_settings.settings_of(arguments, self.recipe)
            ignored = DATA.intersection(_read_model(source)) if has_same_maker else frozenset()
            if self.earlier and job_settings.agree(self.earlier, settings, ignored):
                return None, settings
            if _is_maker(self.source):
                settings[MAKER] = fingerprint(self.source)
                if not isinstance(source, Mapping):  # so later sweeps need not call the function
                    settings[NO_OWN_SETTINGS] = ""
            return profile(**arguments, recipe=self.recipe), settings


def list_jobs(models: Any, recipes: Any, options: Mapping[str, Any], known: Set[str]) -> list[Job]:
    """Return the jobs, after checking for mistakes that would make all of them fail.

    `known` is the set of allowed argument names.
    """
    if not isinstance(models, Mapping):
        raise EtprofError(_READING, f"models is a {type(models).__name__}", "a mapping from names")
    variants.check_names(models, "models", _MODEL_ADVICE)
    interleaving.check_counts(options.get("runs"), options.get("threads"))
    given_directly = [_read_model(each) for each in models.values() if not _is_maker(each)]
    for arguments in (options, *given_directly):
        for name, value in arguments.items():
            if name not in known:
                advice = f"one of {', '.join(sorted(known))}"
                raise EtprofError(_READING, f"a sweep has no argument {name!r}", advice)
            if isinstance(value, Iterator):
                cause = f"{name} can be read only once, and a sweep reads it for each recipe"
                raise EtprofError(_READING, cause, "a list or a DataLoader")
    recipes = variants.named(recipes)
    return [
        Job(model, variant, source, recipe, options)
        for model, source in models.items()
        for variant, recipe in recipes.items()
    ]


def _is_maker(source: Any) -> bool:
    return callable(source) and not hasattr(source, "forward")


def _read_model(source: Any) -> dict[str, Any]:
    if isinstance(source, tuple | list) and len(source) in (2, 3):
        return dict(zip(("model", "args", "kwargs"), source))
    if not isinstance(source, Mapping) or "model" not in source:
        raise EtprofError(
            _READING, f"a model was given as a {type(source).__name__}", _MODEL_ADVICE
        )
    return dict(source)


def choose_executor(executor: Any) -> Executor | None:
    if hasattr(executor, "get_executor"):  # a Dask client
        executor = executor.get_executor(pure=False)
    if executor is not None and not isinstance(executor, Executor):
        advice = "a concurrent.futures.Executor, or a Dask Client"
        raise EtprofError(_READING, f"executor is a {type(executor).__name__}", advice)
    return executor


@contextmanager
def submit(
    run: Callable[[Job], str], jobs: list[Job], executor: Executor | None
) -> Iterator[Iterator[tuple[Job, Callable[[], str]]]]:
    """Yield each job as it finishes, with a function that returns its result.

    Leaving the `with` block cancels the jobs that have not started.
    """
    if executor is None:
        yield ((job, partial(run, job)) for job in jobs)
        return
    futures: dict[Future[str], Job] = {}
    try:
        advice = "an executor that is running, and models that it can pickle"
        with stage("Submitting the jobs", advice):
            for job in jobs:
                futures[executor.submit(partial(run, job))] = job
        yield map(partial(_take_result, futures), as_completed(futures))
    finally:
        for future in futures:
            future.cancel()


def _take_result(
    futures: dict[Future[str], Job], ended: Future[str]
) -> tuple[Job, Callable[[], str]]:
    """Return a job's result and release its future.

    While a future is referenced, Dask reruns the job if its worker dies.
    """
    job = futures.pop(ended)
    if ended.cancelled() or ended.exception():
        return job, ended.result
    text = ended.result()
    return job, lambda: text
