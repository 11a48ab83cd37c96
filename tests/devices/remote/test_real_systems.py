"""What differs between real devices: their commands, and how their runners were built."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from models import Lambda, computed, convnet, convnet_profile, randn
from torch import nn

import etprof
from etprof import EtprofError, devices

MIB = 2**20


def phone(runner):
    return etprof.Device("adb", runner=runner)


@pytest.mark.parametrize("toolbox", ["android-9", "busybox"])
def test_inputs_and_outputs_pass_through_each_kind_of_tar(toolbox, toolboxes, runner, monkeypatch):
    monkeypatch.setenv("DEVICE_PATH", str(toolboxes[toolbox]))
    profile = etprof.profile(nn.Linear(4, 4), randn(1, 4), runs=1, device=phone(runner))
    assert profile.summary["sqnr_db"] > 100 and profile.summary["et_ms"] > 0


@pytest.fixture(scope="module")
def program_of_32_mib():
    """Its only large tensor is its output, which the runner fills."""
    model = Lambda(lambda _, x: x.repeat(2048, 1))
    return etprof.generate_etrecord(model, randn(1, 4096), backend="portable")


@pytest.mark.parametrize("time", ["toybox", "busybox", "time"])
def test_peak_memory_is_right_with_each_kind_of_time(
    time, program_of_32_mib, runner, tmp_path, monkeypatch
):
    """GNU's prints the same lines as BusyBox's, with the right figure, as a newer BusyBox does."""
    (tmp_path / "time").symlink_to(shutil.which(time))
    monkeypatch.setenv("DEVICE_PATH", f"{tmp_path}:{os.environ['DEVICE_PATH']}")
    profile = etprof.profile(program_of_32_mib, runs=1, device=phone(runner))
    assert 30 * MIB < profile.summary["peak_rss_bytes"] < 40 * MIB


def test_a_release_runner_with_the_tracer_gives_every_time(build_runner):
    device = phone(build_runner("release", logs_to="nowhere"))
    profile = etprof.profile(convnet_profile().artifacts, runs=3, device=device)
    assert (profile.summary["runs"], profile.summary["attributed_pct"]) == (3, 100)


@pytest.fixture(scope="module")
def silent_runner(build_runner):
    return build_runner("silent", has_tracer=False, logs_to="nowhere")


def test_a_release_runner_without_the_tracer_gives_errors_and_no_times(silent_runner):
    profile = etprof.profile(*convnet(), runs=3, device=phone(silent_runner))
    assert np.isnan(profile.summary["et_ms"]) and computed(profile)["sqnr_db"].min() > 100
    assert "gave no times" in profile.timing_source
    assert any("EVENT_TRACER=ON" in note for note in profile.notes)


def test_a_comparison_with_no_times_states_no_lower_bound(silent_runner):
    comparison = etprof.compare(nn.Linear(8, 8), randn(1, 8), device=phone(silent_runner))
    assert comparison.table["et_ms"].isna().all() and "≥" not in repr(comparison)


def test_optimize_refuses_a_runner_that_gives_no_times(silent_runner):
    with pytest.raises(EtprofError, match=r"(?s)no event tracer and logs no times.*TRACER=ON"):
        etprof.optimize(
            nn.Linear(64, 64), randn(8, 64), min_sqnr_db=20, device=phone(silent_runner)
        )


def test_times_that_a_runner_writes_to_logcat_are_read(build_runner):
    device = phone(build_runner("preset", has_tracer=False, logs_to="logcat"))
    profile = etprof.profile(convnet_profile().artifacts, runs=4, device=device)
    logged = re.findall(r"of 5: (\S+) ms", Path(os.environ["DEVICE_LOG"]).read_text())
    assert profile.summary["runs"] == 4
    assert profile.summary["et_ms"] == pytest.approx(np.median([float(ms) for ms in logged[-4:]]))


def test_a_failure_is_explained_from_logcat(build_runner):
    device = phone(build_runner("preset-portable", logs_to="logcat", backends=()))
    with pytest.raises(EtprofError, match="XnnpackBackend is not registered"):
        etprof.profile(convnet_profile().artifacts, device=device)


def test_a_release_runner_that_fails_is_told_to_log(build_runner):
    device = phone(build_runner("release-portable", logs_to="nowhere", backends=()))
    with pytest.raises(EtprofError, match="SIGABRT") as caught:
        etprof.profile(convnet_profile().artifacts, device=device)
    assert "-DEXECUTORCH_ENABLE_LOGGING=ON" in caught.value.advice
    assert "logcat" not in caught.value.advice


def test_a_runner_that_is_out_of_temporary_memory_says_which_pool(runner):
    """topk takes 16 bytes for each value, so it needs 2 MB of a pool of 1 MB."""
    files = etprof.generate_etrecord(Lambda(lambda _, x: x.topk(5).values), randn(1, 128_256))
    with pytest.raises(EtprofError, match="fixed memory pool") as caught:
        etprof.profile(files, device=phone(runner))
    assert "temp_allocator_pool" in caught.value.advice and "free space" not in caught.value.advice


def test_a_runner_that_cannot_hold_the_method_says_which_pool(runner, tmp_path):
    """A method holds each of its values in 16 bytes or more, and the pool has 4 MB."""
    from executorch.exir import schema, to_edge
    from executorch.exir._serialize._program import PTEFile, serialize_pte_binary

    exported = torch.export.export(nn.Tanh(), (randn(2),))
    program = to_edge(exported).to_executorch().executorch_program
    program.execution_plan[0].values += [schema.EValue(schema.Null())] * 270_000
    (tmp_path / "large.pte").write_bytes(bytes(serialize_pte_binary(PTEFile(program))))
    with pytest.raises(EtprofError, match="fixed memory pool") as caught:
        etprof.generate_etdump(tmp_path / "large.pte", device=phone(runner))
    assert "method_allocator_pool" in caught.value.advice


def test_the_documented_build_is_the_advised_one_with_logging_and_optimized_kernels():
    advice = etprof.doctor(phone("no/such/runner"))[-1].fix
    page = (Path(__file__).parents[3] / "docs" / "devices.md").read_text()
    option = re.compile(r"-DEXECUTORCH_(\w+)=ON")
    assert set(option.findall(advice)) == set(option.findall(page))
    assert {"ENABLE_LOGGING", "BUILD_KERNELS_OPTIMIZED"} <= set(option.findall(advice))


@pytest.mark.parametrize("is_on_device", [False, True])
def test_a_qnn_runner_finds_the_libraries_beside_it(is_on_device, tmp_path, monkeypatch):
    """QNN opens them by names that it puts together, so the runner's file names none of them."""
    for library in ("libQnnHtp.so", "libQnnHtpV75Skel.so"):
        (tmp_path / library).write_text(f"found {library}\n")
    runner = tmp_path / "qnn-runner"
    runner.write_text(
        "#!/bin/sh\n# QnnBackend\n"
        'cat "${LD_LIBRARY_PATH%%:*}"/*Htp.so "${ADSP_LIBRARY_PATH%%;*}"/*Skel.so\n'
        'echo "then ${ADSP_LIBRARY_PATH#*;}"\n'
    )
    runner.chmod(0o755)
    monkeypatch.setenv("ADSP_LIBRARY_PATH", "/vendor/dsp")
    if is_on_device:
        monkeypatch.setenv("DEVICE_PATH", f"{tmp_path}:{os.environ['DEVICE_PATH']}")
    with devices.connect(phone(runner.name if is_on_device else runner)) as connection:
        log = connection.launch({}, {}, runs=1).log
    assert "found libQnnHtp.so\nfound libQnnHtpV75Skel.so\nthen /vendor/dsp\n" in log
