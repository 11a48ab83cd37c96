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
from etprof.capture import eager, quiet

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
    with quiet.native_lines(eager._PROFILER_LOG):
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
