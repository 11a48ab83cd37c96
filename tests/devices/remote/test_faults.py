"""Each fault names its cause. The `board` fixture checks after every test that nothing is left."""

import functools
import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import psutil
import pytest
import torch
from loopback import wait_until
from models import convnet_profile, randn, stock_program
from torch import nn
from toys.backend import ToyPartitioner

import etprof
from etprof import EtprofError, devices
from etprof.devices.remote import shell


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("ssh://switched-off", "could not connect.*Connection refused.*`ssh switched-off true`"),
        ("ssh://wrong-key", "Permission denied.*`ssh-copy-id wrong-key`"),
        ("ssh://stranger", "Host key verification failed.*run `ssh stranger` once"),
        (etprof.Device("ssh://board", python="no/such/python"), "has no no/such/python"),
        (etprof.Device("ssh://board", runner="no/such/runner"), "on this machine or on the device"),
        (etprof.Device("adb://LOCKED", runner="runner"), "unauthorized.*allow USB debugging"),
        (etprof.Device("adb://OTHER", runner="runner"), "'OTHER' not found.*`adb devices`"),
    ],
)
def test_a_device_that_cannot_be_used(device, message):
    with pytest.raises(EtprofError, match=f"(?s){message}") as caught:
        etprof.profile(nn.Linear(2, 2), randn(1, 2), device=device)
    failed = etprof.doctor(device)[-1]
    assert (failed.status, failed.fix) == ("FAILED", caught.value.advice)


def test_a_python_without_the_wheel_gets_the_command_that_installs_it(board, over_ssh):
    bare = board.folder / "bare-python"
    bare.write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    bare.chmod(0o755)
    connection, runtime = etprof.doctor(replace(over_ssh, python=bare))
    assert (connection.status, runtime.status) == ("ok", "FAILED")
    assert "No module named" in runtime.detail and f"{bare} -m pip install" in runtime.fix


def test_a_runner_for_another_system(tmp_path):
    (tmp_path / "runner").write_text("#!/system/bin/linker64\n")
    with pytest.raises(EtprofError, match=r"(?s)does not start.*build the runner for the device"):
        etprof.profile(
            nn.Linear(2, 2), randn(1, 2), device=etprof.Device("adb", runner=tmp_path / "runner")
        )


def test_a_missing_backend(over_ssh):
    program = stock_program(nn.Tanh(), (randn(2),), [ToyPartitioner()])
    with pytest.raises(EtprofError, match="the runtime on ssh://board lacks ToyBackend"):
        etprof.profile(program, device=over_ssh)


def test_a_full_disk(board, over_ssh):
    """The board's folder is a file system of 64 KiB, and the program is larger."""
    files = etprof.generate_etrecord(nn.Linear(200, 200), randn(1, 200))
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "none", board.tmp]).returncode:
        pytest.skip("this user cannot mount a file system")
    try:
        with pytest.raises(EtprofError, match=r"(?s)No space left on device.*free some space"):
            etprof.profile(files, device=over_ssh)
        assert board.leftovers() == []
    finally:
        subprocess.run(["umount", board.tmp], check=True)


@pytest.fixture(params=["python", "runner"])
def busy_call(request, board, over_ssh, runner):
    """Starts a call that would run for minutes, and acts on the process that runs the program."""
    device = over_ssh if request.param == "python" else etprof.Device("adb", runner=runner)
    files = slow_program()

    def is_busy(process):
        try:
            return process.name() != "sh" and sum(process.cpu_times()[:2]) > 1.5
        except psutil.NoSuchProcess:  # a short command of the shell's has just ended
            return False

    def call(act):
        def wait_and_act():
            act(wait_until(lambda: next(filter(is_busy, board.processes()), None), 60))

        threading.Thread(target=wait_and_act).start()
        etprof.generate_etdump(files, runs=20_000, device=device)

    return call


@functools.cache
def slow_program():
    return etprof.generate_etrecord(nn.Conv2d(32, 32, 5), torch.ones(1, 32, 96, 96))


def test_a_crash(busy_call):
    with pytest.raises(EtprofError, match="SIGSEGV"):
        busy_call(lambda process: process.send_signal(signal.SIGSEGV))


def test_an_interrupt(busy_call):
    with pytest.raises(KeyboardInterrupt):
        busy_call(lambda _: os.kill(os.getpid(), signal.SIGINT))


@pytest.mark.parametrize("busy_call", ["python"], indirect=True)
def test_a_connection_that_is_cut(busy_call, board):
    with pytest.raises(EtprofError, match="the connection was lost") as raised:
        busy_call(lambda _: [each.kill() for each in board.connections()])
    assert raised.value.kind == "connection"
    wait_until(lambda: not board.leftovers())


@pytest.mark.parametrize("busy_call", ["python"], indirect=True)
def test_a_connection_that_goes_silent_is_given_up_on_both_sides(busy_call, board, monkeypatch):
    """As with a pulled cable, sshd sees no end of the connection, and nothing gets through."""
    monkeypatch.setattr(shell, "SILENCE_LIMIT_S", 8)
    with pytest.raises(EtprofError, match="the connection was lost"):
        busy_call(lambda _: [each.suspend() for each in board.connections()])
    wait_until(lambda: not board.leftovers())
    for each in board.connections():
        each.kill()


def test_a_host_that_is_killed_leaves_nothing(board, over_ssh):
    script = f"import etprof; etprof.generate_etdump({str(convnet_profile().artifacts.pte)!r}, "
    script += f"runs=100_000, device=etprof.{over_ssh!r})"
    with subprocess.Popen([sys.executable, "-c", script]) as host:
        wait_until(lambda: list(board.tmp.glob("*/*.pte")), 60)
        host.kill()
    wait_until(lambda: not board.leftovers())


def test_a_shell_that_is_killed_is_cleaned_up_after(board, over_ssh):
    with devices.connect(over_ssh) as connection:
        os.kill(int(connection.shell.ask("echo $$")), signal.SIGKILL)
        wait_until(lambda: not board.leftovers())
