"""Where a profile's times come from, and which profiles' times can be compared."""

import re
from collections.abc import Hashable, Sequence

from etprof.analysis.words import count
from etprof.records.measurement import DEVICE, ESTIMATE, HOST, REMOTE, Machine, Measurement

_MACHINE = ("cpu", "cores", "os", "threads")
_SOFTWARE = ("executorch", "torch", "torchao", "device_runtime")
# What `platform` or an Arm kernel reports when it does not know the processor's name.
_ARCHITECTURE = re.compile(
    r"|none|unknown|(aarch|arm|amd|x86|i\d86|riscv|ppc|powerpc|s390)\w*( processor rev .*)?",
    re.IGNORECASE,
)


def origin(measurement: Measurement) -> str:
    """Return HOST, REMOTE, DEVICE or ESTIMATE, or "" if the runtime has no times at all."""
    if measurement.trace:
        return measurement.trace.origin
    if "et" not in measurement.timings:
        return ""
    return REMOTE if measurement.device else HOST


def device(measurement: Measurement) -> Machine | None:
    """Return the remote device that etprof timed the program on, or None for other origins."""
    return measurement.device if origin(measurement) == REMOTE else None


def emulated(measurement: Measurement) -> bool:
    machine = device(measurement)
    return machine is not None and machine.emulated


def untraced(measurement: Measurement) -> bool:
    """Whether the headline time comes from whole runs without tracing overhead."""
    return origin(measurement) in (HOST, REMOTE) and "et" in measurement.timings


def whole_runs(measurement: Measurement) -> Sequence[float]:
    """The time of each whole run: the untraced ones if there are any, or else the trace's."""
    if untraced(measurement):
        return measurement.timings["et"]
    return measurement.trace.totals if measurement.trace else ()


def timed_apart(measurement: Measurement) -> bool:
    """Whether the headline time has separate runs. They are skipped if tracing costs little."""
    traced_runs = measurement.trace.totals if measurement.trace else ()
    return untraced(measurement) and measurement.timings["et"] != traced_runs


def beside_pytorch(measurement: Measurement) -> bool:
    """Whether the headline time can be compared with PyTorch's, which is always the host's."""
    return origin(measurement) == HOST and untraced(measurement)


def describe_device(machine: Machine) -> str:
    """Describe a device, as in "ssh://pi@board (Cortex-A76, 1 thread)"."""
    processor = f"emulated {machine.processor}" if machine.emulated else machine.processor
    return f"{machine.address} ({processor}, {count(machine.threads, 'thread')})"


def clock(measurement: Measurement) -> Hashable:
    """Return a key that is equal for two measurements whose times are comparable."""
    trace = measurement.trace
    if trace and trace.origin == ESTIMATE:
        return ESTIMATE, trace.name, trace.clock_hz, measurement.recipe.backend
    if trace and trace.origin == DEVICE:
        return DEVICE, trace.unit, trace.clock_hz
    if remote := device(measurement):
        return REMOTE, describe_device(remote), untraced(measurement)
    machine = origin(measurement), *map(measurement.environment.get, _MACHINE)
    if origin(measurement) == HOST and _is_unnamed(measurement):
        # Without a processor name, only interleaved runs are known to come from one machine. They
        # share the same timing samples, so add those to the key.
        timings = measurement.timings
        return machine, timings.get("torch") or timings.get("et") or (trace and trace.totals)
    return machine


def _is_unnamed(measurement: Measurement) -> bool:
    return bool(_ARCHITECTURE.fullmatch(str(measurement.environment.get("cpu")).strip()))


def varied_together(one: Measurement, other: Measurement) -> bool:
    """Whether one call timed both, as one program at different thread counts or input sizes."""
    return one.varied is not None and one.varied == other.varied


def comparable(one: Measurement, other: Measurement) -> bool:
    """Whether their times can be compared. Thread counts may differ only if that was the aim."""
    if varied_together(one, other):
        return (origin(one), untraced(one)) == (origin(other), untraced(other))
    return clock(one) == clock(other)


def interleaved(one: Measurement, other: Measurement) -> bool:
    """Whether the two were timed with interleaved runs. Recipes then share PyTorch's samples."""
    if varied_together(one, other):
        return True
    samples = one.timings.get("torch")
    return bool(samples) and samples == other.timings.get("torch")


def machine_changes(old: Measurement, new: Measurement) -> str:
    """Describe how the two machines differ, or return "" if they do not."""
    return _changes(old, new, _MACHINE)


def machine_doubt(old: Measurement, new: Measurement) -> str:
    """Return why two measurements with no `machine_changes` are still not comparable, or ""."""
    if origin(old) == origin(new) == HOST and clock(old) != clock(new):
        return "may come from different machines, since they do not name their processor"
    return ""


def software_changes(old: Measurement, new: Measurement) -> str:
    """Describe how the package versions differ, or return "" if they do not."""
    return _changes(old, new, _SOFTWARE)


def _changes(old: Measurement, new: Measurement, keys: tuple[str, ...]) -> str:
    before, after = old.environment.get, new.environment.get
    changed = [key for key in keys if before(key) != after(key)]
    return "; ".join(f"{key}: {before(key)} and {after(key)}" for key in changed)
