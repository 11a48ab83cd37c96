"""Silences the prints, logs and warnings of torch and ExecuTorch, on the calling thread only."""

import os
import re
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

from etprof.upstream.patching import wrap

# What ExecuTorch's attention operator prints on each call from PyTorch.
ATTENTION_LOG = rb"No temp allocator provided"
_LOGGING_FUNCTIONS = (
    "Logger.isEnabledFor",
    "Logger.handle",  # torch's trace logs call this without asking `isEnabledFor`
    "basicConfig",  # importing executorch configures the root logger with these three
    "root.setLevel",
    "root.addHandler",
)


class _Muting:
    """Knows which thread is muted. After `end` none is, so a leftover reference is harmless."""

    def __init__(self) -> None:
        self._thread: int | None = threading.get_ident()

    def applies(self) -> bool:
        return threading.get_ident() == self._thread

    def end(self) -> None:
        self._thread = None

    def match(self, _message: str) -> bool:
        """Lets this object be the pattern of a warnings filter that matches on one thread."""
        return self.applies()

    def skip(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Call `function`, unless this is the muted thread."""
        return None if self.applies() else function(*args, **kwargs)


class _Stream:
    """Wraps stdout or stderr. A new log handler may keep it, so it works after muting ends."""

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
        for name in _LOGGING_FUNCTIONS:
            stack.enter_context(wrap(f"logging:{name}", muting.skip))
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
    """Drop the lines that match `pattern` from the process's stderr, where C++ code writes.

    All threads share that file, so all other lines are passed on when the block ends.
    """
    with tempfile.TemporaryFile() as caught, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(caught.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            caught.seek(0)
            stderr.writelines(line for line in caught if not re.search(pattern, line))
