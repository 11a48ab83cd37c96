import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etprof import background


def wait_for(file):
    deadline = time.monotonic() + 60
    while not file.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def in_helper(task, started):
    """Run `task` as the second of two, with the first holding on until a helper has taken it."""

    def announce_and_run():
        started.touch()
        return task()

    return background.run_all([partial(wait_for, started), announce_and_run], helpers=1)[1]


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


@settings(max_examples=15)
@given(st.lists(st.integers(), max_size=9), st.integers(0, 3))
def test_the_results_are_in_the_tasks_order(values, helpers):
    tasks = [partial(str, value) for value in values]
    assert background.run_all(tasks, helpers) == list(map(str, values))


def test_a_helper_does_the_second_task_while_this_process_does_the_first(tmp_path):
    assert in_helper(os.getpid, tmp_path / "started") != os.getpid()


@pytest.mark.parametrize("fault", ["raises", "is killed", "cannot pickle", "waits for a lock"])
def test_this_process_does_the_task_of_a_helper_that_fails(fault, tmp_path, monkeypatch):
    def task():
        if os.getpid() == parent:
            return "done here"
        if fault == "raises":
            raise ValueError
        if fault == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "waits for a lock":
            lock.acquire()
        return lock

    monkeypatch.setattr(background, "_STUCK_S", 0.3)
    parent, lock = os.getpid(), threading.Lock()
    with lock:
        assert in_helper(task, tmp_path / "started") == "done here"


def test_a_task_that_always_fails_raises_its_own_error(tmp_path):
    with pytest.raises(ZeroDivisionError):
        in_helper(lambda: 1 / 0, tmp_path / "started")


def test_an_interrupt_stops_the_helper_and_lets_it_remove_its_files(tmp_path):
    def interrupted():
        wait_for(draft)
        raise KeyboardInterrupt

    def long_task():
        try:
            draft.touch()
            time.sleep(600)
        finally:
            draft.unlink()

    draft = tmp_path / "draft"
    with pytest.raises(KeyboardInterrupt):
        background.run_all([interrupted, long_task], helpers=1)
    assert not draft.exists()


def test_stopping_a_helper_does_not_signal_this_process(tmp_path):
    def fail():
        wait_for(tmp_path / "started")
        raise ValueError

    def long_task():
        (tmp_path / "started").touch()
        time.sleep(600)

    async def serve():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, signals.append, "SIGTERM")
        with pytest.raises(ValueError):
            background.run_all([fail, long_task], helpers=1)
        await asyncio.sleep(0.1)

    signals = []
    # An event loop can handle signals only on the main thread, which pytest-xdist may not use.
    process = multiprocessing.get_context("fork").Process(
        target=lambda: (asyncio.run(serve()), os._exit(len(signals)))
    )
    process.start()
    process.join()
    assert process.exitcode == 0


def test_a_helper_ends_when_its_parent_is_killed():
    script = (
        "import os, time; from etprof import background\n"
        "def wait(): time.sleep(600)\n"
        "background.run_all([wait, lambda: (print(os.getpid(), flush=True), wait())], helpers=1)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        assert int(parent.stdout.readline()) != parent.pid
        parent.kill()
        assert parent.communicate(timeout=60)[0] == b""  # the helper has closed the pipe too


def test_helpers_need_spare_cores_and_memory_and_can_be_turned_off(monkeypatch):
    def count(cores, weight_bytes=0):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
        return background.count_helpers(weight_bytes)

    monkeypatch.delenv("ETPROF_HELPERS", raising=False)
    assert [count(1), count(2), count(2, weight_bytes=1 << 50)] == [0, 1, 0]
    assert background.run_all([partial(count, 2), partial(count, 2)], helpers=1) == [0, 0]
    monkeypatch.setenv("ETPROF_HELPERS", "0")
    assert count(2) == 0
