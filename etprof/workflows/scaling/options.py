"""Checks the arguments of a comparison of thread counts or sizes, before any slow work."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from etprof.analysis.comparison.variants import DEFAULT, check_names, named
from etprof.analysis.words import count
from etprof.devices.session import Connection
from etprof.errors import EtprofError
from etprof.measure.time import interleaving
from etprof.records.values import plain
from etprof.workflows.setup.request import Request

_STAGE = "Reading the arguments"


def thread_counts(threads: Any) -> list[int]:
    """The counts to compare, in rising order. There are none if `threads` is a single number."""
    if not isinstance(threads, Iterable) or isinstance(threads, str | bytes):
        return []
    counts = [plain(each) for each in threads]
    advice = "a list of different thread counts, such as [1, 2, 4]"
    if not counts or None in counts:
        raise EtprofError(_STAGE, f"threads is {counts}", advice)
    for each in counts:
        interleaving.check_counts(None, each)
    if len(set(counts)) < len(counts):
        raise EtprofError(_STAGE, f"threads is {counts}, which repeats a count", advice)
    return sorted(counts)


def check_inputs(inputs: Any, counts: list[int], request: Request) -> None:
    advice = 'a dict that maps each name, such as "128 tokens", to an input of that size'
    if not isinstance(inputs, Mapping):
        raise EtprofError(_STAGE, f"inputs is a {type(inputs).__name__}", advice)
    check_names(inputs, "inputs", advice)
    if counts:
        cause = "both the thread count and the input vary, and a comparison varies one thing"
        raise EtprofError(_STAGE, cause, "one number as threads=, or leave inputs= out")
    if request.samples is not None:
        cause = "with inputs=, the error at each size is measured on that input"
        raise EtprofError(_STAGE, cause, "leave samples= out")


def with_one_recipe(request: Request, recipes: Any, torch_compile: bool) -> Request:
    if torch_compile:
        cause = "torch.compile is not timed at several thread counts or sizes"
        raise EtprofError(_STAGE, cause, "leave torch_compile= out")
    if recipes is DEFAULT:
        return request
    recipe, *others = named(recipes).values()
    if others:
        cause = f"thread counts and sizes are compared on one build, not {len(others) + 1} recipes"
        raise EtprofError(_STAGE, cause, 'one recipe in each call, as in recipes=["int8"]')
    return replace(request, recipe=recipe)


def refuse_program_arguments(request: Request) -> None:
    """These describe one program, so they mean nothing to a comparison of recipes."""
    for name in ("reference", "etrecord", "ptd"):
        if getattr(request, name) is not None:
            cause = f"{name}= is only for a comparison of thread counts or input sizes"
            raise EtprofError(_STAGE, cause, f"leave {name}= out")


def check_cores(counts: list[int], connection: Connection) -> None:
    cores = connection.usable_cores()
    if cores and max(counts) > cores:
        place = connection.address or "this machine"
        cause = f"threads has {max(counts)}, and etprof may use {count(cores, 'core')} on {place}"
        raise EtprofError(_STAGE, cause, f"thread counts up to {cores}")
