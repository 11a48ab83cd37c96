"""Devices on this machine. `make test-devices` runs these one at a time: they share a lock."""

import os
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


@pytest.fixture(autouse=True)
def board(server, monkeypatch):
    """Every test also checks that it left nothing on the device."""
    monkeypatch.setenv("PATH", f"{server.bin}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("DEVICE_TMPDIR", str(server.tmp))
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

    def build(name, *defines, backends=("backend_xnnpack",)):
        parts = ["etdump", "threadpool", "kernels_optimized", "kernels_quantized", *backends]
        command = ["g++", "-std=c++17", "-w", HERE / "runner.cpp", "-o", folder / name, *defines]
        command += [
            f"-I{wheel}/include",
            f"-I{wheel}/include/executorch/runtime/core/portable_type/c10",
        ]
        command += ["-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED"]
        # Kernels and backends register themselves as they load, so nothing else refers to them.
        command += [f"-L{wheel}/lib", f"-Wl,-rpath,{wheel}/lib,--no-as-needed", "-lexecutorch"]
        subprocess.run([*command, *(f"-lexecutorch_{part}" for part in parts)], check=True)
        return folder / name

    return build


@pytest.fixture(scope="session")
def runner(build_runner):
    return build_runner("executor_runner")
