"""Holds back Stop (Ctrl-C) for as long as it would leave the process broken.

A library whose import is cut short cannot be imported again: torch, pandas and executorch have by
then registered things that they refuse to register twice. A `with` block that is cut short while it
starts or ends leaves its patches on. A notebook's kernel lives on with either.
"""

import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from etprof.errors import show_briefly

_RETRY_SECONDS = 0.02
_IMPORTING = "_find_and_load"  # importlib runs every import under this function


@contextmanager
def deferred() -> Iterator[None]:
    """In this block, Stop waits for any import or cleanup that is under way, and no longer.

    A notebook then shows one line in place of the traceback.
    """
    try:
        with _held_back_while_fragile():
            yield
    except KeyboardInterrupt as stop:
        show_briefly(stop, "etprof was stopped.")
        raise


@contextmanager
def _held_back_while_fragile() -> Iterator[None]:
    previous = signal.getsignal(signal.SIGINT)
    main = threading.main_thread()
    if threading.current_thread() is not main or not callable(previous):
        yield  # only the main thread is ever interrupted
        return
    if not hasattr(signal, "pthread_kill"):  # Windows cannot send Stop again later
        yield
        return
    outside = _fragile_calls(sys._getframe())  # the block itself may run within an import
    retries: list[threading.Timer] = []

    def cancel_retries() -> None:
        while retries:
            retries.pop().cancel()

    def handle(number: int, frame: FrameType | None) -> None:
        cancel_retries()
        if _fragile_calls(frame) <= outside and not _is_entering(frame):
            previous(number, frame)
            return
        retries.append(threading.Timer(_RETRY_SECONDS, signal.pthread_kill, (main.ident, number)))
        retries[-1].start()

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        is_pending = bool(retries)
        cancel_retries()
        signal.signal(signal.SIGINT, previous)
        if is_pending:
            previous(signal.SIGINT, None)


def _fragile_calls(frame: FrameType | None) -> int:
    callers = traceback.walk_stack(frame)
    return sum(caller.f_code.co_name in (_IMPORTING, "__exit__") for caller, _ in callers)


def _is_entering(frame: FrameType | None) -> bool:
    """Whether a library is starting a `with` block. etprof's own can start with long work."""
    for caller, _ in traceback.walk_stack(frame):
        if caller.f_globals.get("__name__", "").startswith("etprof."):
            return False
        if caller.f_code.co_name == "__enter__":
            return True
    return False
