"""The arguments of one call, and how every workflow that runs a model starts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

from etprof import devices, interrupts
from etprof.analysis import words
from etprof.analysis.accuracy.metrics import Metric
from etprof.errors import EtprofError, stage
from etprof.formats.files import FilePath
from etprof.formats.folder import check_out
from etprof.lowering.built_program import Plan
from etprof.measure.time import interleaving
from etprof.records.device import Device
from etprof.upstream import toolchain
from etprof.workflows.setup import arguments
from etprof.workflows.setup.isolation import isolate


@dataclass(frozen=True)
class Request:
    """The arguments of one call. The docstring of `etprof.profile` explains each field."""

    args: arguments.Inputs = None
    kwargs: arguments.Keywords = None
    recipe: arguments.RecipeChoice = None
    backend: arguments.BackendChoice = None
    calibration: arguments.Batches = None
    samples: arguments.Batches = None
    dynamic_shapes: arguments.Shapes = None
    threads: int | None = None
    runs: int | None = None
    out: FilePath | None = None
    reference: arguments.Reference = None
    etrecord: FilePath | None = None
    ptd: FilePath | Sequence[FilePath] | None = None
    method: str | None = None
    metrics: arguments.Metrics = None
    class_scores: arguments.ClassScores = None
    clock_hz: float | None = None
    sram_budget: int | None = None
    device: Device | str | None = None
    errors: bool = True

    @classmethod
    def from_arguments(cls, given: Mapping[str, Any]) -> "Request":
        """Make a request from a public function's `locals()`. Other names are ignored."""
        return cls(**{each.name: given[each.name] for each in fields(cls) if each.name in given})

    @property
    def options(self) -> dict[str, Any]:
        """The recipe options that were passed directly as arguments, such as `clock_hz`."""
        given = {"clock_hz": self.clock_hz, "sram_budget": self.sram_budget}
        return {name: value for name, value in given.items() if value is not None}


@contextmanager
def start(request: Request, steps: int) -> Iterator[Plan]:
    """Validate the arguments, then import torch, which is slow, and yield the `Plan`.

    To keep that order, a workflow imports the modules that need torch inside this block. `steps` is
    the length of the progress bar.
    """
    toolchain.check_system()
    interleaving.check_counts(request.runs, request.threads)
    threads, metrics = request.threads or 1, name_metrics(request.metrics)
    scores = _read_class_scores(request.class_scores)
    check_out(request.out)
    with interrupts.deferred(), devices.connect(request.device) as connection:
        connection.find_runtime()
        with isolate(steps, threads) as progress:
            yield Plan(connection, threads, request.runs, metrics, progress, request.errors, scores)


def check_target(min_sqnr_db: object) -> None:
    if not isinstance(min_sqnr_db, int | float) or math.isnan(min_sqnr_db):
        cause = f"min_sqnr_db is {min_sqnr_db!r}"
        raise EtprofError("Reading the arguments", cause, "a number of decibels, such as 25")


def _read_class_scores(given: arguments.ClassScores) -> bool | tuple[str, ...] | None:
    if given is None or isinstance(given, bool):
        return given
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        advice = "True, False, or the names of outputs as in profile.outputs, such as '0'"
        raise EtprofError("Reading the arguments", f"class_scores is {given!r}", advice)
    return tuple(names) or False


def name_metrics(metrics: arguments.Metrics) -> dict[str, Metric]:
    advice = "give metrics= a mapping from names to functions of (reference, actual)"
    with stage("Reading the arguments", advice):
        listed = [metrics] if callable(metrics) else metrics or ()
        if not isinstance(listed, Mapping):
            listed = words.numbered((each.__name__, each) for each in listed)
        if not all(map(callable, listed.values())):
            raise TypeError("a metric is not a function")
    return dict(listed)
