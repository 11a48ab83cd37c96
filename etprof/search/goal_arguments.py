"""Checks the arguments that state a goal, before any slow work starts."""

import difflib
import math
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

from etprof.errors import EtprofError
from etprof.records.goal import MEMORY, SIZE, TIME, Goal

STAGE = "Reading the goal"


def read_goal(minimize: Any, at_least: Any, at_most: Any, known: Collection[str]) -> Goal:
    """Return the goal that the arguments state. `known` are the figures that can have limits."""
    if not isinstance(minimize, str) or minimize not in (TIME, SIZE, MEMORY):
        raise EtprofError(STAGE, f"minimize is {minimize!r}", f"{TIME!r}, {SIZE!r} or {MEMORY!r}")
    lower, upper = (
        _read_limits("at_least", at_least, known),
        _read_limits("at_most", at_most, known),
    )
    for name, least in lower.items():
        if least > upper.get(name, math.inf):
            cause = f"{name} cannot be at least {least:g} and at most {upper[name]:g}"
            raise EtprofError(STAGE, cause, "leave one of the two limits out")
    return Goal(minimize, lower, upper)


def check_time_limit(time_limit_s: Any) -> None:
    if time_limit_s is not None and not (_is_number(time_limit_s) and time_limit_s > 0):
        cause = f"time_limit_s is {time_limit_s!r}"
        raise EtprofError(STAGE, cause, "a positive number of seconds, such as 300")


def _read_limits(argument: str, given: Any, known: Collection[str]) -> dict[str, float]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        advice = "a mapping from the names of figures to numbers"
        raise EtprofError(STAGE, f"{argument} is {given!r}", advice)
    for name, bound in given.items():
        if name not in known:
            choices = difflib.get_close_matches(str(name), known) or known
            cause = f"{argument} names {name!r}, and there is no such figure"
            raise EtprofError(STAGE, cause, f"one of {', '.join(choices)}")
        if not _is_number(bound):
            raise EtprofError(STAGE, f"{argument} gives {name} the limit {bound!r}", "a number")
    return {name: float(bound) for name, bound in given.items()}


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and not math.isnan(value)
