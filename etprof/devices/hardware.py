"""Identifies a machine's processor, and reads its CPU governor and temperature.

The scripts run in any POSIX shell, and skip whatever the machine does not have.
"""

import functools
import re
import subprocess
from collections import defaultdict
from dataclasses import dataclass

from etprof.records.measurement import Machine

IDENTITY = r"""{
echo "system: $(uname -sm)"
echo "cores: $(getconf _NPROCESSORS_ONLN || nproc)"
echo "brand: $(sysctl -n machdep.cpu.brand_string)"
echo "board: $(getprop ro.product.model || tr -d '\0' < /proc/device-tree/model)"
echo "emulator: $(getprop ro.kernel.qemu)$(getprop ro.boot.qemu)"
cat /proc/cpuinfo
} 2> /dev/null"""

AFFINITY = "cat /proc/self/status 2> /dev/null || true"

CONDITIONS = r"""{
for file in /sys/devices/system/cpu/cpufreq/policy*/scaling_governor; do
    read -r name < "$file" && echo "governor: $name"
done
for zone in /sys/class/thermal/thermal_zone*; do
    read -r kind < "$zone/type" && read -r heat < "$zone/temp" && echo "zone: $heat $kind"
done
} 2> /dev/null"""

# Linux identifies Arm cores only by part number. These are Arm's own (implementer 0x41).
_ARM_PARTS = {
    "0xc07": "Cortex-A7", "0xc09": "Cortex-A9", "0xd03": "Cortex-A53", "0xd04": "Cortex-A35",
    "0xd05": "Cortex-A55", "0xd07": "Cortex-A57", "0xd08": "Cortex-A72", "0xd09": "Cortex-A73",
    "0xd0a": "Cortex-A75", "0xd0b": "Cortex-A76", "0xd0c": "Neoverse-N1", "0xd0d": "Cortex-A77",
    "0xd40": "Neoverse-V1", "0xd41": "Cortex-A78", "0xd42": "Cortex-A78AE", "0xd44": "Cortex-X1",
    "0xd46": "Cortex-A510", "0xd47": "Cortex-A710", "0xd48": "Cortex-X2", "0xd49": "Neoverse-N2",
    "0xd4d": "Cortex-A715", "0xd4e": "Cortex-X3", "0xd4f": "Neoverse-V2", "0xd80": "Cortex-A520",
    "0xd81": "Cortex-A720", "0xd82": "Cortex-X4", "0xd85": "Cortex-X925", "0xd87": "Cortex-A725",
}  # fmt: skip
_PROCESSOR_ZONE = re.compile("cpu|soc|pkg|big|little", re.IGNORECASE)
# A Snapdragon's "cpu-hw-trip-0" is not a sensor: it always reads the limit, 95 or 105 °C.
_TRIP_POINT_ZONE = re.compile("trip", re.IGNORECASE)
_HOTTEST_CELSIUS = 130  # phones also list thermal zones that do not report a temperature


@dataclass(frozen=True)
class Conditions:
    """What can change a machine's speed from one minute to the next."""

    governor: str | None = None
    celsius: float | None = None  # the temperature of the processor's hottest part


def run_here(script: str) -> str:
    return subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout


@functools.cache
def this_machine() -> Machine:
    return read_identity(run_here(IDENTITY))


def _fields(text: str) -> dict[str, list[str]]:
    """Parse lines of "name: value" into a list of values for each name."""
    fields = defaultdict(list)
    for line in text.splitlines():
        name, _, value = line.partition(":")
        if value.strip():
            fields[name.strip()].append(value.strip())
    return fields


def _first(fields: dict[str, list[str]], name: str) -> str:
    return fields[name][0] if fields[name] else ""


def read_identity(text: str) -> Machine:
    """Parse the output of the `IDENTITY` script."""
    fields = _fields(text)
    system, cores, board = (_first(fields, name) for name in ("system", "cores", "board"))
    processor = name_processor(text) or _first(fields, "brand") or system.rpartition(" ")[2]
    return Machine(
        f"{processor} in a {board}" if board else processor,
        system=system,
        cores=int(cores) if cores.isdecimal() else None,
        emulated="1" in _first(fields, "emulator"),
    )


def read_affinity(text: str) -> int | None:
    """Count the cores in the output of the `AFFINITY` script, which lists them as in "0-3,6"."""
    cores = 0
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", _first(_fields(text), "Cpus_allowed_list")):
        cores += int(last or first) - int(first) + 1
    return cores or None


def name_processor(cpuinfo: str) -> str:
    """Name each kind of core. On Arm, "model name" does not tell big and little cores apart."""
    fields = _fields(cpuinfo)
    names = []
    for implementer, part in zip(fields["CPU implementer"], fields["CPU part"]):
        known = _ARM_PARTS.get(part) if implementer == "0x41" else None
        names.append(known or f"Arm core {implementer}/{part}")
    return " + ".join(dict.fromkeys(names)) or _first(fields, "model name")


def read_conditions(text: str) -> Conditions:
    """Parse the output of the `CONDITIONS` script. Temperatures are in thousandths of a degree."""
    fields = _fields(text)
    readings = []
    for zone in fields["zone"]:
        heat, _, kind = zone.partition(" ")
        is_plausible = heat.isdecimal() and 1000 < int(heat) < 1000 * _HOTTEST_CELSIUS
        if is_plausible and _PROCESSOR_ZONE.search(kind) and not _TRIP_POINT_ZONE.search(kind):
            readings.append(int(heat) / 1000)
    governor = ", ".join(dict.fromkeys(fields["governor"]))
    return Conditions(governor or None, max(readings, default=None))
