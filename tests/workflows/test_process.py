"""The user's process is as it was, with other threads at work and after Stop is pressed."""

import logging
import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from models import Lambda, randn
from torch import nn

import etprof
from etprof.measure.time import pytorch_timing
from etprof.upstream import quiet

X = randn(2, 4)


def process_state():
    root = logging.getLogger()
    logs = root.level, list(root.handlers), root.manager.disable, logging.Logger.isEnabledFor
    patches = torch.export.ExportedProgram.run_decompositions, nn.Module.__call__
    return sys.stdout, sys.stderr, os.fstat(2).st_ino, list(warnings.filters), logs, patches


def test_calls_from_two_threads_take_turns():
    order = []

    def profile(name):
        def note(model, x):
            order.append(name)
            return model.head(x)

        return etprof.profile(Lambda(note, head=nn.Linear(4, 2)), X, runs=1)

    before = process_state()
    with ThreadPoolExecutor(2) as pool:
        profiles = list(pool.map(profile, "ab"))
    assert process_state() == before
    assert order in (sorted(order), sorted(order, reverse=True))
    assert all(each.summary["sqnr_db"] > 100 for each in profiles)


def test_other_threads_are_heard_during_a_profile(capfd, caplog, recwarn):
    def speak(words):
        print(words)
        logging.getLogger("mine").warning(words)
        warnings.warn(words, stacklevel=1)

    def speak_aside():
        speak("aside")
        os.write(2, b"native\n")

    def chatter(model, x):
        calls.append(torch.autograd._profiler_enabled())
        speak("model")
        other = threading.Thread(target=speak_aside)
        other.start()
        other.join()
        return x.relu()

    calls = []
    etprof.profile(Lambda(chatter), X, runs=1)
    out, err = capfd.readouterr()
    assert any(calls)
    assert out.split() == ["aside"] * len(calls)
    assert err.split() == ["native"] * len(calls)
    assert caplog.messages == ["aside"] * len(calls)
    assert {str(each.message) for each in recwarn} == {"aside"}


def test_the_profilers_log_is_dropped_after_a_progress_bar_too(capfd):
    log = b"USDT:2026-01-02 03:04:05 7:7 SyncActivityProfilerHandler.cpp:46] profiler_stop\n"
    with quiet.native_lines(pytorch_timing._PROFILER_LOG):
        os.write(2, log + b"\rTiming 2/4 [00:14]" + log + b"mine\n")
    assert capfd.readouterr().err == "mine\n"


def test_stop_waits_for_an_import_to_end(tmp_path, monkeypatch):
    source = "import signal\nsignal.raise_signal(signal.SIGINT)\nwhole = True\n"
    (tmp_path / "interrupted_library.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def import_and_hang(model, x):
        __import__("interrupted_library")
        threading.Event().wait(60)
        pytest.fail("Stop was lost")

    before = process_state()
    with pytest.raises(KeyboardInterrupt):
        etprof.profile(Lambda(import_and_hang), X)
    assert sys.modules.pop("interrupted_library").whole
    assert process_state() == before


STOPPED_AT_IMPORTS = """
import signal, sys
import etprof

waiting = ["pandas.core.frame", "torch.nn", "torch._dynamo.variables", "executorch.exir.passes",
           "torchao.quantization.pt2e.observer"]

def press_stop(event, details):
    if event == "import" and details[0] in waiting:
        waiting.remove(details[0])
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(press_stop)
stops = 0
while True:
    try:
        result = etprof.profile(sys.argv[1], recipe="int8", runs=1)
        break
    except KeyboardInterrupt:
        stops += 1
assert not waiting, waiting
assert stops >= 3, stops
assert result.summary["sqnr_db"] > 30
"""


@pytest.mark.slow
def test_the_call_after_a_stop_in_the_first_imports_works(tmp_path):
    file = tmp_path / "model.pt2"
    torch.export.save(torch.export.export(nn.Linear(4, 2), (X,)), file)
    subprocess.run([sys.executable, "-c", STOPPED_AT_IMPORTS, file], check=True, timeout=600)


OWN_RUN_AFTER_A_PROFILE = """
import sys, numpy, torch, etprof

torch.manual_seed(0)
model, x = torch.nn.Linear(256, 64).eval(), torch.randn(16, 256)
etprof.generate_etrecord(model, x, recipe="int8", backend=sys.argv[1])
assert "executorch.kernels.quantized" in sys.modules

in_worker = []
keep = lambda reference, actual: in_worker.append(numpy.array(actual)) or 0.0
profile = etprof.profile(model, x, runs=1, metrics={"keep": keep})

from executorch.runtime import Runtime
program = Runtime.get().load_program(str(profile.artifacts.pte))
(here,) = program.load_method("forward").execute([x])
assert (here.numpy() == in_worker[0]).all(), "XNNPACK picked another kernel"
"""


@pytest.mark.parametrize(
    "backend", ["xnnpack", pytest.param("ethos-u55-128", marks=pytest.mark.slow)]
)
def test_the_users_own_runtime_gets_the_kernels_that_were_timed(backend):
    """XNNPACK's slower kernels have no fused multiply-add, so they round differently."""
    if backend != "xnnpack":
        pytest.importorskip("ethosu.vela")
    command = [sys.executable, "-c", OWN_RUN_AFTER_A_PROFILE, backend]
    subprocess.run(command, check=True, timeout=600)


STOPPED_WHILE_DRAWING = """
import io, sys, threading
from tqdm import tqdm
from etprof.workflows.setup import progress

class Terminal(io.StringIO):
    def __init__(self, stop_at):
        super().__init__()
        self.stop_at, self.ticked = stop_at, threading.Event()

    def write(self, text):
        if threading.current_thread() is not threading.main_thread():
            self.ticked.set()
        elif self.stop_at and self.stop_at in text:
            self.stop_at = ""
            raise KeyboardInterrupt
        return super().write(text)

progress._TICK_SECONDS = 0.01
stops = []  # as a notebook keeps the last traceback
for step in ("Starting", "Lowering"):
    sys.stderr = Terminal(step)
    try:
        with progress.show(2) as start_step:
            start_step("Lowering")
    except KeyboardInterrupt as stop:
        stops.append(stop)
        print(stop._render_traceback_()[0])

    sys.stderr = terminal = Terminal("")
    with progress.show(2):
        assert terminal.ticked.wait(20), "the next bar hangs"
    assert "\\n" not in terminal.getvalue(), "the stopped bar still holds its line"
    users = threading.Thread(target=lambda: list(tqdm(range(2))), daemon=True)
    users.start()
    users.join(20)
    assert not users.is_alive(), "the user's own bar hangs"
"""


def test_stop_while_the_bar_is_drawn_leaves_later_bars_working(monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    command = [sys.executable, "-c", STOPPED_WHILE_DRAWING]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stdout
    assert done.stdout.splitlines() == [
        "etprof was stopped at this step: Starting.",
        "etprof was stopped at this step: Lowering.",
    ]
