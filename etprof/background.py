"""Shares independent tasks between this process and forked copies of it, one for each spare core.

Lowering is pure Python, so threads would not speed it up, and its graphs cannot be pickled, so a
fresh process could not be given them. A forked helper has them already.

A helper only ever saves time. If it fails in any way, this process does its task after all, and
so raises the same error that it would have raised without helpers.
"""

import ctypes
import gc
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, NoReturn

import psutil

Task = Callable[[], Any]

_MOST_HELPERS = 3
_BYTES_FOR_ANY_TASK = 1 << 30
_COPIES_OF_WEIGHTS = 6  # quantizing and lowering hold about this many at their peak
_STUCK_S = 10  # how long a helper may go without using the CPU
_STOP_S = 3  # how long a helper gets to remove its files
_POLL_S = 0.2
_PR_SET_PDEATHSIG = 1  # from linux/prctl.h

_is_sharing = False  # tasks that are shared already have all the cores


def count_helpers(weight_bytes: int) -> int:
    """How many helpers the cores and the free memory allow, for a model of this size."""
    # On macOS, system libraries may crash in a forked process.
    if sys.platform != "linux" or _is_sharing or os.environ.get("ETPROF_HELPERS") == "0":
        return 0
    task_bytes = _BYTES_FOR_ANY_TASK + _COPIES_OF_WEIGHTS * weight_bytes
    tasks_at_once = min(
        len(os.sched_getaffinity(0)), psutil.virtual_memory().available // task_bytes
    )
    return max(0, min(tasks_at_once - 1, _MOST_HELPERS))


def run_all(tasks: Sequence[Task], helpers: int) -> list[Any]:
    """Return the result of each task. No helper is left running afterwards.

    The first task always runs in this process. Any other may run in a helper, so it must return a
    value that can be pickled, may change nothing but files of its own, and may be run twice.
    """
    global _is_sharing
    helpers = min(helpers, len(tasks) - 1)
    if helpers < 1:
        return [task() for task in tasks]
    _is_sharing = True
    try:
        results = _share(tasks, helpers)
    finally:
        _is_sharing = False
    return [results[n] if n in results else task() for n, task in enumerate(tasks)]


def _share(tasks: Sequence[Task], helpers: int) -> dict[int, Any]:
    """Return the results of the tasks that were finished, by their number."""
    with ExitStack() as stack:
        queue = stack.enter_context(_make_queue(range(1, len(tasks))))
        files = {}
        with suppress(OSError):  # there may be no memory or no room for another helper
            for _ in range(helpers):
                file = stack.enter_context(tempfile.TemporaryFile())
                helper = _start_helper(tasks, queue, file)
                stack.callback(_stop, helper)
                files[helper] = file

        results = {0: tasks[0]()}
        for number in _take_from(queue):
            results[number] = tasks[number]()
        for helper, file in files.items():
            _wait_unless_stuck(helper)
            results.update(_read_results(file))
        return results


def _make_queue(numbers: range) -> IO[bytes]:
    """A pipe with the tasks' numbers. Each process takes the next one by reading it."""
    reader, writer = os.pipe()
    with os.fdopen(writer, "wb") as stream:
        stream.writelines(number.to_bytes(2) for number in numbers)
    return os.fdopen(reader, "rb", buffering=0)


def _take_from(queue: IO[bytes]) -> Iterator[int]:
    while number := queue.read(2):
        yield int.from_bytes(number)


def _start_helper(tasks: Sequence[Task], queue: IO[bytes], file: IO[bytes]) -> psutil.Process:
    """Ctrl-C stays blocked in the helper. It reaches this process, which then stops the helper."""
    parent = os.getpid()
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    try:
        pid = os.fork()
        if pid == 0:
            _work_and_exit(tasks, queue, file, parent)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    return psutil.Process(pid)


def _work_and_exit(
    tasks: Sequence[Task], queue: IO[bytes], file: IO[bytes], parent: int
) -> NoReturn:
    """All that a helper does. It never returns, since the callers' cleanup is not its to run."""
    try:
        _end_with(parent)
        _keep_out_of_the_way()
        for number in _take_from(queue):
            with suppress(Exception):
                file.write(pickle.dumps((number, tasks[number]())))
                file.flush()
    finally:
        os._exit(0)


def _end_with(parent: int) -> None:
    """End on SIGTERM, which the parent sends, or which Linux sends if the parent dies."""
    signal.set_wakeup_fd(-1)  # or the parent's event loop would take this signal for its own
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `finally` blocks run
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() != parent:
        sys.exit()


def _keep_out_of_the_way() -> None:
    gc.freeze()  # collecting the parent's objects would copy every page that holds one
    with suppress(OSError):  # if memory runs out, the system should end a helper first
        Path("/proc/self/oom_score_adj").write_text("1000")
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # a fork does not copy the threads of OpenMP's pool


def _wait_unless_stuck(helper: psutil.Process) -> None:
    """A helper waits forever if it needs a lock that another thread held at the fork."""
    used, last_progress = 0.0, time.monotonic()
    while not _has_ended(helper, _POLL_S):
        if (now_used := _cpu_seconds(helper)) != used:
            used, last_progress = now_used, time.monotonic()
        elif time.monotonic() - last_progress > _STUCK_S:
            _stop(helper)


def _cpu_seconds(helper: psutil.Process) -> float:
    """It includes the helper's own workers, since the helper is idle while they run."""
    seconds = 0.0
    with suppress(psutil.NoSuchProcess):
        for process in (helper, *helper.children()):
            seconds += sum(process.cpu_times()[:2])
    return seconds


def _has_ended(helper: psutil.Process, wait_s: float) -> bool:
    with suppress(psutil.TimeoutExpired):
        helper.wait(wait_s)
        return True
    return False


def _stop(helper: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        helper.terminate()
        if not _has_ended(helper, _STOP_S):
            helper.kill()
            helper.wait()


def _read_results(file: IO[bytes]) -> Iterator[tuple[int, Any]]:
    file.seek(0)
    with suppress(Exception):  # the file ends, perhaps in the middle of a result
        while True:
            yield pickle.load(file)
