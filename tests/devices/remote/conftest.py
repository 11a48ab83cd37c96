"""Devices on this machine. `make test-devices` runs these one at a time: they share a lock."""

import os
import shutil
import subprocess
import sys
from importlib import resources
from pathlib import Path

import pytest
from loopback import Loopback

import etprof

HERE = Path(__file__).parent


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == HERE:
            item.add_marker(pytest.mark.device)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Loopback(tmp_path_factory.mktemp("ssh")).serving() as loopback:
        (loopback.bin / "adb").symlink_to(HERE / "adb")
        yield loopback


@pytest.fixture(scope="session")
def toolboxes(tmp_path_factory):
    """Folders of commands, by name. The stand-in for adb has only one of them on its PATH."""

    def link_commands(name, program, commands):
        folder = tmp_path_factory.mktemp(name)
        for command in commands.split():
            (folder / command).symlink_to(shutil.which(program))
        return folder

    in_toybox = subprocess.check_output(["toybox"], text=True)
    in_busybox = subprocess.check_output(["busybox", "--list"], text=True)
    folders = {
        "android": link_commands("android", "toybox", in_toybox),
        "android-9": link_commands("android-9", "toybox", in_toybox),
        "busybox": link_commands("busybox", "busybox", in_busybox),
    }
    for android in (folders["android"], folders["android-9"]):
        (android / "logcat").symlink_to(HERE / "logcat")
        for command in ("sh", "dd", "tr"):  # Android has them, and Debian's toybox does not
            (android / command).symlink_to(shutil.which(command))
    (folders["android-9"] / "tar").unlink()
    (folders["android-9"] / "tar").symlink_to(HERE / "android-9-tar")
    return folders


@pytest.fixture(autouse=True)
def board(server, toolboxes, monkeypatch):
    """Every test also checks that it left nothing on the device."""
    monkeypatch.setenv("PATH", f"{server.bin}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("DEVICE_TMPDIR", str(server.tmp))
    monkeypatch.setenv("DEVICE_PATH", str(toolboxes["android"]))
    monkeypatch.setenv("DEVICE_LOG", str(server.folder / "logcat"))
    yield server
    assert server.leftovers() == []


@pytest.fixture
def over_ssh():
    """This machine's own Python, through ssh."""
    return etprof.Device("ssh://board", python=sys.executable)


@pytest.fixture(scope="session")
def build_runner(tmp_path_factory):
    wheel, folder = (
        Path(resources.files("executorch.exir")).parent,
        tmp_path_factory.mktemp("runner"),
    )

    compiled = folder / "runner.o"
    includes = [
        f"-I{wheel}/include",
        f"-I{wheel}/include/executorch/runtime/core/portable_type/c10",
    ]
    defines = ["-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED"]
    source = ["-std=c++17", "-w", "-c", HERE / "runner.cpp"]
    subprocess.run(["g++", *source, *includes, *defines, "-o", compiled], check=True)

    def build(name, has_tracer=True, logs_to="stderr", backends=("backend_xnnpack",)):
        options = folder / f"{name}.cpp"
        options.write_text(f'bool has_tracer = {has_tracer:d}; const char* logs_to = "{logs_to}";')
        parts = ["etdump", "threadpool", "kernels_optimized", "kernels_quantized", *backends]
        command = ["g++", compiled, options, "-o", folder / name]
        # Kernels and backends register themselves as they load, so nothing else refers to them.
        command += [f"-L{wheel}/lib", f"-Wl,-rpath,{wheel}/lib,--no-as-needed", "-lexecutorch"]
        subprocess.run([*command, *(f"-lexecutorch_{part}" for part in parts)], check=True)
        return folder / name

    return build


@pytest.fixture(scope="session")
def runner(build_runner):
    return build_runner("executor_runner")
