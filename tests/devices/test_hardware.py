"""What is made of a machine's own words, and of a device's address."""

import os
import platform

import pytest

import etprof
from etprof import devices
from etprof.devices import hardware


def arm_cores(*parts, implementer="0x41"):
    core = "model name\t: ARMv8 Processor rev 1 (v8l)\nCPU implementer\t: {}\nCPU part\t: {}\n\n"
    return "".join(core.format(implementer, part) for part in parts)


@pytest.mark.parametrize(
    ("text", "processor"),
    [
        ("board: Raspberry Pi 5\n" + arm_cores(*["0xd0b"] * 4), "Cortex-A76 in a Raspberry Pi 5"),
        (arm_cores("0xd05", "0xd05", "0xd41", "0xd44"), "Cortex-A55 + Cortex-A78 + Cortex-X1"),
        (arm_cores("0xd03", implementer="0x51"), "Arm core 0x51/0xd03"),
        ("system: Darwin arm64\nbrand: Apple M2\nboard: \n", "Apple M2"),
        ("brand: \nmodel name\t: AMD EPYC 7B13\nmodel name\t: AMD EPYC 7B13\n", "AMD EPYC 7B13"),
        ("system: Linux riscv64\n", "riscv64"),
    ],
)
def test_a_processor_is_named(text, processor):
    assert hardware.read_identity(text).processor == processor


def test_androids_emulator_is_known():
    assert hardware.read_identity("emulator: 1\n").emulated
    assert not hardware.read_identity("emulator: 00\n").emulated


def test_this_machine_is_what_python_says_it_is():
    machine = hardware.this_machine()
    assert machine.system == f"{platform.system()} {platform.machine()}"
    assert machine.cores == os.cpu_count() and not machine.emulated


def test_conditions_are_read_from_the_kernels_files(tmp_path):
    zones = {"cpu-0": 51500, "cpu-1": 63000, "battery": 90000, "cpu-limit": 275000, "soc": -40000}
    files = {f"devices/system/cpu/cpufreq/policy{n}/scaling_governor": "schedutil" for n in (0, 4)}
    for number, (kind, heat) in enumerate(zones.items()):
        files[f"class/thermal/thermal_zone{number}/type"] = kind
        files[f"class/thermal/thermal_zone{number}/temp"] = heat
    script = hardware.CONDITIONS.replace("/sys/", f"{tmp_path}/")
    assert hardware.read_conditions(hardware.run_here(script)) == hardware.Conditions()
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    found = hardware.read_conditions(hardware.run_here(script))
    assert found == hardware.Conditions("schedutil", 63.0)


@pytest.mark.parametrize("limit", [95000, 105000])
def test_a_snapdragons_trip_points_are_not_its_temperature(limit):
    trip_points = f"zone: {limit} cpu-hw-trip-0\nzone: {limit} cpu-hw-trip-1\n"
    sensors = "zone: 36100 cpu-0-0-0\nzone: 37400 cpuss-1\nzone: 87 soc\n"
    assert hardware.read_conditions(trip_points + sensors).celsius == 37.4
    assert hardware.read_conditions(trip_points).celsius is None


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("pi@board", "not the address of a device.*ssh://user@host"),
        ("ssh://", "not an ssh address"),
        ("ssh://-oProxyCommand=true", "not an ssh address"),
        ("ssh://pi@board;true", "not an ssh address"),
        ("adb", "needs ExecuTorch's executor_runner"),
        (3, "is a int"),
        ("ssh://board", "install ssh"),
    ],
)
def test_what_is_no_device_is_refused_before_anything_starts(device, message, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(etprof.EtprofError, match=f"(?s){message}"), devices.connect(device):
        pass
