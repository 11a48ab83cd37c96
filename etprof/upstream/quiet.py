"""Silences the toolchain's prints, logs and warnings on this thread. Other threads' still show."""

import logging
import os
import re
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO
from unittest import mock


class _Muting:
    """Knows which thread is muted. Once it has ended none is, so whatever kept it is harmless."""

    def __init__(self) -> None:
        self._thread: int | None = threading.get_ident()

    def applies(self) -> bool:
        return threading.get_ident() == self._thread

    def end(self) -> None:
        self._thread = None

    def match(self, _message: str) -> bool:
        """It stands in for the pattern of a warnings filter, so that one asks for the thread."""
        return self.applies()

    def skip(self, owner: Any, name: str) -> Any:
        """A patch that makes a function do nothing on the muted thread."""
        function = getattr(owner, name)

        def unless_muted(*args: Any, **kwargs: Any) -> Any:
            return None if self.applies() else function(*args, **kwargs)

        return mock.patch.object(owner, name, unless_muted)


class _Stream:
    """Stands in for stdout or stderr. A log handler that is made meanwhile keeps it for good."""

    def __init__(self, stream: TextIO, muting: _Muting) -> None:
        self._stream = stream
        self._muting = muting

    def write(self, text: str) -> int:
        return len(text) if self._muting.applies() else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def this_thread() -> Iterator[None]:
    muting = _Muting()
    with ExitStack() as stack:
        stack.callback(muting.end)
        stack.enter_context(warnings.catch_warnings())
        warnings.filters.insert(0, ("ignore", muting, Warning, None, 0))  # type: ignore[attr-defined]
        stack.enter_context(muting.skip(logging.Logger, "isEnabledFor"))
        stack.enter_context(muting.skip(logging.Logger, "handle"))  # torch's traces skip the first
        # Importing executorch configures the root logger.
        stack.enter_context(muting.skip(logging, "basicConfig"))
        stack.enter_context(muting.skip(logging.root, "setLevel"))
        stack.enter_context(muting.skip(logging.root, "addHandler"))
        stack.enter_context(_replace_stream("stdout", muting))
        stack.enter_context(_replace_stream("stderr", muting))
        yield


@contextmanager
def _replace_stream(name: str, muting: _Muting) -> Iterator[None]:
    original = getattr(sys, name)
    stand_in = _Stream(original, muting)
    setattr(sys, name, stand_in)
    try:
        yield
    finally:
        if getattr(sys, name) is stand_in:  # if not, another thread has redirected it since
            setattr(sys, name, original)


@contextmanager
def native_lines(pattern: bytes) -> Iterator[None]:
    """Drop these lines from the process's own stderr, where C++ code writes.

    That file is every thread's, so all other lines are passed on when the block ends.
    """
    with tempfile.TemporaryFile() as caught, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(caught.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            caught.seek(0)
            stderr.writelines(line for line in caught if not re.search(pattern, line))
