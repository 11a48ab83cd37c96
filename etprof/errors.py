"""`EtprofError`, the exception that users see, and `stage`, which wraps other exceptions in it."""

import errno
import os
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from typing import Any

_CAUSE_LINES = 6
_CAUSE_CHARACTERS = 900
_NO_SPACE = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))


class Kind(StrEnum):
    """What sort of failure an `EtprofError` is. Code branches on this, and never on the message."""

    LOWERING = "lowering"  # ExecuTorch or a backend could not turn the graph into a program
    MISSING_KERNEL = "missing-kernel"  # the runtime lacks one of the program's kernels or delegates
    REFUSED = "refused"  # the runtime returned an error while it loaded or ran the program
    CRASHED = "crashed"  # the runtime aborted or faulted while it loaded or ran the program
    KILLED = "killed"  # the worker process ended for another reason, such as a lack of memory
    TIMEOUT = "timeout"  # one run took longer than the limit
    SIMULATOR = "simulator"  # a backend's simulator failed; the program may still run on a board
    CONNECTION = "connection"  # the device could not be reached, or the connection was lost
    NO_SPACE = "no-space"  # a disk is full
    OTHER = "other"


class EtprofError(Exception):
    """A failure that a user can cause. Its message joins its first three attributes.

    Args:
        stage: What etprof was doing, such as "Export".
        cause: What went wrong.
        advice: The next thing to try, or "" if there is none.
        layer: The id of the layer at which lowering, loading or running failed; "" if not found.
        recipe: A `Recipe` that etprof built and ran in place of the one that failed, or None.
        kind: What sort of failure it is, such as "lowering", "refused" or "connection".
        operator: The operator or delegate that the runtime lacks, if `kind` is "missing-kernel".

    Example:
        try:
            etprof.profile(model, x)
        except etprof.EtprofError as error:
            print(error.stage, error.advice)
    """

    def __init__(
        self,
        stage: str,
        cause: str,
        advice: str = "",
        layer: str = "",
        recipe: Any = None,
        *,
        kind: Kind = Kind.OTHER,
        operator: str = "",
    ) -> None:
        super().__init__(stage, cause, advice)
        self.stage, self.cause, self.advice = stage, cause, advice
        self.layer, self.recipe = layer, recipe
        self.kind, self.operator = kind, operator

    def __str__(self) -> str:
        message = f"{self.stage} failed: {self.cause}"
        return f"{message}\nTry: {self.advice}" if self.advice else message

    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of a traceback."""
        return _traceback_lines(self, f"EtprofError: {self}")


def show_briefly(stop: KeyboardInterrupt, message: str) -> None:
    """Have IPython show `message` in place of the traceback."""
    vars(stop).setdefault("_render_traceback_", partial(_traceback_lines, stop, message))


def _traceback_lines(error: BaseException, message: str) -> list[str]:
    """Return `message` the first time, and the full traceback when `%tb` shows the error again."""
    if vars(error).get("_was_shown"):
        return "".join(traceback.format_exception(error)).splitlines()
    vars(error)["_was_shown"] = True
    return [*message.splitlines(), "Run %tb for the whole traceback."]


def cause_of(error: BaseException) -> str:
    """Return the start of an exception's message, which can be pages long, and its root cause."""
    texts = []
    for each in chain_of(error):
        if isinstance(each, EtprofError):
            texts.append(each.cause)
            break
        lines = [line for line in str(each).splitlines() if line.strip()][:_CAUSE_LINES]
        texts.append(f"{type(each).__name__}: " + "\n".join(lines)[:_CAUSE_CHARACTERS])
    return "\n".join(texts)


def chain_of(error: BaseException) -> list[BaseException]:
    """The error, its cause, that one's cause and so on. An error can be its own cause."""
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    return chain


@contextmanager
def stage(name: str, advice: str, kind: Kind = Kind.OTHER) -> Iterator[None]:
    """Turn whatever the block raises into an `EtprofError`, even a tool's `SystemExit`."""
    try:
        yield
    except EtprofError:
        raise
    except (Exception, SystemExit) as error:
        cause = cause_of(error)
        # torch reports a full disk as a RuntimeError with no errno, so check the message.
        if any(words in cause for words in _NO_SPACE):
            advice, kind = space_advice(), Kind.NO_SPACE
        raise EtprofError(name, cause, advice, kind=kind) from error


def space_advice() -> str:
    # Avoid `gettempdir()`: it writes a test file, which fails on a full disk.
    folder = tempfile.tempdir or "/tmp"
    return (
        f"free some space where the file goes, and in the temporary folder, {folder}; "
        "or set TMPDIR to a folder with room"
    )
