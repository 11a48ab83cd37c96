"""This machine's own Python, reached through a real ssh and sshd."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from loopback import wait_until
from models import batches, computed, convnet, convnet_profile, randn, spiked
from torch import nn

import etprof
from etprof import devices
from etprof.cli import main
from etprof.devices.remote import shell

ERRORS = ["fused", "sqnr_db", "local_sqnr_db", "backend_sqnr_db"]


def test_the_table_is_the_one_from_this_machine_and_every_view_names_the_device(over_ssh, tmp_path):
    model, x = convnet()
    there = etprof.profile(
        model, x, recipe="int8", calibration=batches(x), runs=10, device=over_ssh
    )
    here = convnet_profile("int8")
    assert computed(there)[ERRORS].equals(computed(here)[ERRORS])
    summary = there.summary
    assert (summary["device"], here.summary["device"]) == ("ssh://board", None)
    assert summary["attributed_pct"] == 100 and summary["load_ms"] > 0 and not summary["emulated"]
    assert summary["et_ms"] == np.median(there.measurement.timings["et"]) and summary["runs"] == 10
    assert np.isnan(summary["speedup"]) and summary["torch_ms"] > 0
    assert len(there.measurement.fixed_workload.durations) >= 10
    assert summary["peak_rss_bytes"] > 0 and there.environment["device_cores"] == os.cpu_count()

    there = etprof.load(there.save(tmp_path / "saved.json"))
    views = [repr(there), there._repr_html_(), there.plot.latency().get_supxlabel()]
    for write in (there.to_html, there.to_csv, there.to_chrome_trace):
        views.append(write(tmp_path / write.__name__).read_text())
    for view in views:
        text = " ".join(view.split())
        assert "ssh://board" in text and here.environment["cpu"] in text
        assert "faster than" not in text and "slower than" not in text


def test_a_comparison_runs_there_and_has_no_speed_up_over_pytorch(over_ssh):
    model, x = spiked(0, gain=1)
    table = etprof.compare(model, x, recipes=["int8"], runs=6, device=over_ssh).table
    assert table["device"].tolist() == ["ssh://board"] and table["speedup"].isna().all()
    assert table.loc["int8", "speedup_vs_fp32"] > 0


def test_tune_confirms_there(over_ssh):
    model, x = spiked(2)
    best = etprof.tune(model, x, calibration=batches(x), runs=3, device=over_ssh)
    assert best.summary["target_met"] and best.summary["device"] == "ssh://board"


def test_a_sweep_keeps_each_devices_results_apart(over_ssh, tmp_path):
    models = {"net": (nn.Linear(4, 4), randn(1, 4))}
    for device, expected in ((None, None), (over_ssh, "ssh://board")):
        result = etprof.sweep(models, ["fp32"], out=tmp_path, runs=2, errors=False, device=device)
        assert result["net"]["fp32"].summary["device"] == expected


def test_the_command_line_takes_a_device(capsys):
    pte = str(convnet_profile().artifacts.pte)
    flags = ["--device", "ssh://board", "--python", sys.executable]
    assert main(["profile", pte, "--runs", "2", *flags]) == 0
    assert "ssh://board" in capsys.readouterr().out
    assert main(["doctor", *flags]) == 0
    checks = re.findall(r"^ok +(\w+):", capsys.readouterr().out, re.MULTILINE)
    assert checks == ["connection", "runtime", "version", "tracer"]


def test_a_dump_from_a_device_is_not_taken_for_this_machines(over_ssh):
    (model, x), files = convnet(), convnet_profile().artifacts
    dump = etprof.generate_etdump(files, x, runs=3, device=over_ssh)
    profile = etprof.inspect(dump, files.etrecord, files.pte, reference=model, args=x, runs=3)
    assert profile.summary["runs"] == 3 and np.isnan(profile.summary["speedup"])


def test_a_path_stays_text(board, over_ssh, tmp_path):
    python = board.folder / "my $(touch injected) 'py'; thon"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    pte = tmp_path / "a `touch injected` b.pte"
    pte.write_bytes(convnet_profile().artifacts.pte.read_bytes())
    profile = etprof.profile(pte, runs=1, device=replace(over_ssh, python=f"~/{python.name}"))
    assert profile.summary["et_ms"] > 0 and not (Path.home() / "injected").exists()


def test_two_runs_never_share_the_device(over_ssh, capsys):
    def visit():
        with devices.connect(over_ssh):
            order.append("second")

    order = []
    with ThreadPoolExecutor(1) as pool:
        with devices.connect(over_ssh):
            waiting = pool.submit(visit)
            wait_until(lambda: "Waiting for another etprof run" in capsys.readouterr().err)
            order.append("first")
        waiting.result()
    assert order == ["first", "second"]


def test_the_lock_of_a_run_that_a_reboot_ended_is_broken(board, over_ssh, monkeypatch):
    monkeypatch.setattr(shell, "STALE_LOCK_S", 1)
    (dead := board.tmp / "etprof.abc123").mkdir()
    (lock := Path("/tmp/etprof.lock")).mkdir()
    (lock / dead.name).write_text(f"7 {dead}\n")
    with devices.connect(over_ssh):
        assert not dead.exists()


@pytest.mark.parametrize("megabytes", [10, 200])
def test_peak_memory_agrees_with_gnu_time(megabytes, over_ssh, runner, tmp_path):
    """GNU time reads the kernel's own peak of a Python that only loads and runs the program."""
    width = int((megabytes * 1e6 / 4 / 4) ** 0.5)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))
    files = etprof.generate_etrecord(model, randn(1, width))
    start = "import numpy; from executorch.extension.pybindings import portable_lib as lib"
    start += "; lib._unsafe_reset_threadpool(1)"
    run = (
        f"program = lib._load_program({str(files.pte)!r}); method = program.load_method('forward')"
    )
    run += f"; method.call([numpy.ones((1, {width}), 'float32')])"

    def peak(*command):
        environment = os.environ | {"EXECUTORCH_PYBINDINGS_TENSOR_OUTPUT": "executorch"}
        timed = ["/usr/bin/time", "-f", "%M", *command]
        done = subprocess.run(timed, env=environment, cwd=tmp_path, capture_output=True, text=True)
        return 1024 * int(done.stderr.split()[-1])

    added = peak(sys.executable, "-c", f"{start}; {run}") - peak(sys.executable, "-c", start)
    assert added > megabytes * 1e6
    for device in (None, over_ssh, etprof.Device("ssh://board", runner=runner)):
        profile = etprof.profile(files.pte, runs=1, device=device)
        assert profile.summary["peak_rss_bytes"] == pytest.approx(added, rel=0.15)
