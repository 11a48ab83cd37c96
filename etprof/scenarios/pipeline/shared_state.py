"""Finds the parts that leave something in a buffer or an attribute for other code to read.

A program keeps its state to itself, so it cannot stand in for such a part. A copy of the part does
the same. So the user's code runs with copies in place of the parts, to see if its result changes.
"""

from collections.abc import Callable, Mapping
from typing import Any

from etprof.errors import EtprofError
from etprof.scenarios.pipeline.application import Application, Site
from etprof.scenarios.pipeline.recording import Recorder, copy_module
from etprof.scenarios.pipeline.result_errors import Result, are_equal, read_result

CAUSE = "other code reads a buffer or an attribute that it writes, which a program would not share"


class _OnACopy:
    """A handler that runs a copy of the part, and starts afresh wherever the part was reset."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._resets = (call.was_reset for call in recorder.calls)
        self._copy: Any = None

    def __call__(self, _function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        original = self._recorder.module
        assert original is not None
        if next(self._resets, False):  # the first call counts as one
            self._copy = copy_module(original, original.parameters())
        return getattr(self._copy, self._recorder.site.method)(*args, **kwargs)


def parts_that_share(application: Application, recorders: Mapping[Site, Recorder]) -> list[Site]:
    expected = _results(application, {})

    def is_result_kept(sites: list[Site]) -> bool:
        try:
            results = _results(application, {site: _OnACopy(recorders[site]) for site in sites})
        except EtprofError:  # as when the attribute is still None
            return False
        return all(map(are_equal, expected, results))

    # If the result varies even with no copy, a change in it shows nothing.
    if is_result_kept(list(recorders)) or not is_result_kept([]):
        return []
    return [site for site in recorders if not is_result_kept([site])]


def _results(application: Application, handlers: Mapping[Site, _OnACopy]) -> list[Result]:
    application.reset()
    return [read_result(application.run(handlers, batch)) for batch in application.batches]
