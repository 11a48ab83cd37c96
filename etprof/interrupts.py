"""Delays a KeyboardInterrupt (Stop, or Ctrl-C) while it would leave the process broken.

A library whose import is interrupted cannot be imported again: by then torch, pandas and executorch
have registered things that they refuse to register twice. A `with` block that is interrupted while
it starts or ends leaves its patches applied. In a notebook, the kernel keeps running in that broken
state.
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
    """In this block, delay Ctrl-C until any import or cleanup in progress has finished.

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
        yield  # only the main thread receives interrupts
        return
    if not hasattr(signal, "pthread_kill"):  # Windows cannot resend the signal later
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
    """Whether a library is entering a `with` block. etprof's own are skipped: they can be slow."""
    for caller, _ in traceback.walk_stack(frame):
        if caller.f_globals.get("__name__", "").startswith("etprof."):
            return False
        if caller.f_code.co_name == "__enter__":
            return True
    return False
