"""Where the runtime's times come from, and whose times may be set against whose."""

import re
from collections.abc import Hashable

from etprof.analysis.words import count
from etprof.records.measurement import DEVICE, ESTIMATE, HOST, REMOTE, Machine, Measurement

_MACHINE = ("cpu", "cores", "os", "threads")
_SOFTWARE = ("executorch", "torch", "torchao", "device_runtime")
# What `platform` and an Arm kernel say of a processor that they have no name for.
_ARCHITECTURE = re.compile(
    r"|none|unknown|(aarch|arm|amd|x86|i\d86|riscv|ppc|powerpc|s390)\w*( processor rev .*)?",
    re.IGNORECASE,
)


def origin(measurement: Measurement) -> str:
    """HOST, REMOTE, DEVICE or ESTIMATE; "" if the runtime has no times at all."""
    if measurement.trace:
        return measurement.trace.origin
    if "et" not in measurement.timings:
        return ""
    return REMOTE if measurement.device else HOST


def device(measurement: Measurement) -> Machine | None:
    """The device that etprof measured the times on, unless they come from anywhere else."""
    return measurement.device if origin(measurement) == REMOTE else None


def emulated(measurement: Measurement) -> bool:
    machine = device(measurement)
    return machine is not None and machine.emulated


def untraced(measurement: Measurement) -> bool:
    """Whether the headline time is of whole runs, free of a tracer's cost."""
    return origin(measurement) in (HOST, REMOTE) and "et" in measurement.timings


def timed_apart(measurement: Measurement) -> bool:
    """Whether the headline time has runs of its own. It needs none where tracing is negligible."""
    traced_runs = measurement.trace.totals if measurement.trace else ()
    return untraced(measurement) and measurement.timings["et"] != traced_runs


def beside_pytorch(measurement: Measurement) -> bool:
    """Whether the headline time may be set against PyTorch's, which are always this machine's."""
    return origin(measurement) == HOST and untraced(measurement)


def describe_device(machine: Machine) -> str:
    """As in "ssh://pi@board (Cortex-A76, 1 thread)"."""
    processor = f"emulated {machine.processor}" if machine.emulated else machine.processor
    return f"{machine.address} ({processor}, {count(machine.threads, 'thread')})"


def clock(measurement: Measurement) -> Hashable:
    """Equal for two measurements whose times can be subtracted."""
    trace = measurement.trace
    if trace and trace.origin == ESTIMATE:
        return ESTIMATE, trace.name, trace.clock_hz, measurement.recipe.backend
    if trace and trace.origin == DEVICE:
        return DEVICE, trace.unit, trace.clock_hz
    if remote := device(measurement):
        return REMOTE, describe_device(remote), untraced(measurement)
    machine = origin(measurement), *map(measurement.environment.get, _MACHINE)
    if origin(measurement) == HOST and _is_unnamed(measurement):
        # Only what was timed in turns is known to be from one machine, and it shares these.
        timings = measurement.timings
        return machine, timings.get("torch") or timings.get("et") or (trace and trace.totals)
    return machine


def _is_unnamed(measurement: Measurement) -> bool:
    return bool(_ARCHITECTURE.fullmatch(str(measurement.environment.get("cpu")).strip()))


def in_turns(one: Measurement, other: Measurement) -> bool:
    """Whether the two were timed together. Then they share PyTorch's very samples."""
    samples = one.timings.get("torch")
    return bool(samples) and samples == other.timings.get("torch")


def machine_changes(old: Measurement, new: Measurement) -> str:
    """How the two machines differ, in words; "" if they do not."""
    return _changes(old, new, _MACHINE)


def machine_doubt(old: Measurement, new: Measurement) -> str:
    """Why two measurements with no `machine_changes` still have two clocks; else ""."""
    if origin(old) == origin(new) == HOST and clock(old) != clock(new):
        return "may come from different machines, since they do not name their processor"
    return ""


def software_changes(old: Measurement, new: Measurement) -> str:
    """How the two sets of packages differ, in words; "" if they do not."""
    return _changes(old, new, _SOFTWARE)


def _changes(old: Measurement, new: Measurement, keys: tuple[str, ...]) -> str:
    before, after = old.environment.get, new.environment.get
    changed = [key for key in keys if before(key) != after(key)]
    return "; ".join(f"{key}: {before(key)} and {after(key)}" for key in changed)
