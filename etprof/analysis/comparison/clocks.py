"""Whose times may be set against whose."""

from collections.abc import Hashable

from etprof.analysis.tables import Tables
from etprof.records.measurement import DEVICE, ESTIMATE, HOST

_MACHINE = ("cpu", "cores", "os", "threads")
_SOFTWARE = ("executorch", "torch", "torchao")


def origin(tables: Tables) -> str:
    """Where the runtime's times come from; "" if there are none."""
    measurement = tables.measurement
    return (
        measurement.trace.origin
        if measurement.trace
        else HOST
        if "et" in measurement.timings
        else ""
    )


def clock(tables: Tables) -> Hashable:
    """Equal for two profiles whose times can be subtracted."""
    trace, recipe = tables.measurement.trace, tables.measurement.recipe
    if trace and trace.origin == ESTIMATE:
        return ESTIMATE, trace.name, trace.clock_hz, recipe.backend
    if trace and trace.origin == DEVICE:
        return DEVICE, trace.unit, trace.clock_hz
    return origin(tables), *map(tables.environment.get, _MACHINE)


def untraced_on_host(tables: Tables) -> bool:
    """Only such times make a speed-up. An estimate leaves out work, and a dump does not say what device wrote it."""
    return origin(tables) == HOST and "et" in tables.measurement.timings


def in_turns(one: Tables, other: Tables) -> bool:
    """Profiles that were timed together share PyTorch's very samples."""
    samples = one.measurement.timings.get("torch")
    return bool(samples) and samples == other.measurement.timings.get("torch")


def machine_changes(old: Tables, new: Tables) -> str:
    return _changes(old, new, _MACHINE)


def software_changes(old: Tables, new: Tables) -> str:
    return _changes(old, new, _SOFTWARE)


def _changes(old: Tables, new: Tables, keys: tuple[str, ...]) -> str:
    pairs = {key: (old.environment.get(key), new.environment.get(key)) for key in keys}
    return "; ".join(
        f"{key}: {before} and {after}" for key, (before, after) in pairs.items() if before != after
    )
