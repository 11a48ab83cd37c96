"""The libraries that a package lists are enough for a native app, and each of them is needed."""

import subprocess
from importlib import resources
from pathlib import Path

import pytest
import shipped
import torch

pytestmark = pytest.mark.device
WHEEL = Path(resources.files("executorch.exir")).parent
FAILED_TO_LOAD = 2  # app.cpp's exit code


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    path = tmp_path_factory.mktemp("app") / "app.o"
    folders = ["include", "include/executorch/runtime/core/portable_type/c10"]
    flags = ["-std=c++17", "-w", "-DC10_USING_CUSTOM_GENERATED_MACROS"]
    flags += [f"-I{WHEEL / folder}" for folder in folders]
    source = Path(__file__).with_name("app.cpp")
    subprocess.run(["g++", *flags, "-c", source, "-o", path], check=True)
    return path


def link_and_run(compiled, libraries, pte, folder):
    flags = [f"-L{WHEEL}/lib", f"-Wl,-rpath,{WHEEL}/lib,--no-as-needed"]
    flags += [f"-l{name}" for name in libraries]
    subprocess.run(["g++", compiled, *flags, "-o", folder / "app"], check=True)
    return subprocess.run([folder / "app", pte, "calls.txt", "output.bin"], cwd=folder).returncode


def write_calls(package, folder):
    lines, ports = [], package.contract["methods"][0]["inputs"]
    for inputs in package.calls:
        for port, tensor in zip(ports, shipped.in_memory_order(package.contract, inputs)):
            file = folder / f"{len(lines)}.bin"
            file.write_bytes(tensor.numpy().tobytes())
            lines.append(f"{' '.join(map(str, inputs[port['name']].shape))} {file.name}")
    (folder / "calls.txt").write_text("\n".join(lines))


@pytest.mark.parametrize("name", shipped.NAMES)
def test_an_app_runs_with_the_listed_libraries_and_fails_without_any_one(name, compiled, tmp_path):
    package = shipped.package(name)
    pte = package.folder / package.contract["program"]
    runtime, *others = (each["wheel_library"] for each in package.contract["libraries"])
    write_calls(package, tmp_path)

    assert link_and_run(compiled, [runtime, *others], pte, tmp_path) == 0
    expected = torch.cat([each.flatten() for each in package.expected])
    actual = torch.from_file(str(tmp_path / "output.bin"), size=len(expected))
    assert shipped.sqnr_db(expected, actual) > package.least_sqnr_db

    assert others
    for missing in others:
        rest = [each for each in others if each != missing]
        assert link_and_run(compiled, [runtime, *rest], pte, tmp_path) == FAILED_TO_LOAD
