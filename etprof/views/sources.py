"""What the views say about where a profile's times come from, and how far to trust them."""

from etprof import delegates
from etprof.analysis.tables import Tables
from etprof.records.measurement import DEVICE, ESTIMATE, HOST, REMOTE

_TRACES = {HOST: "traced", REMOTE: "device", DEVICE: "dump", ESTIMATE: "estimate"}
_TICKS = {0.001: "microseconds", 1.0: "milliseconds"}


def trace_kind(tables: Tables) -> str:
    if tables.summary["emulated"]:
        return "emulated"
    return _TRACES[tables.origin] if tables.traced else "not traced"


def runtime_label(tables: Tables) -> str:
    """Return the heading for ExecuTorch's per-layer times."""
    if splits_by_estimate(tables):
        return f"ExecuTorch ({trace_kind(tables)}, split by estimate)"
    return f"ExecuTorch ({trace_kind(tables)})"


def splits_by_estimate(tables: Tables) -> bool:
    """Whether a delegate's measured total was divided among its layers by an estimate."""
    return "estimated" in tables.kernels


def torch_label(tables: Tables) -> str:
    return "PyTorch (profiled)" if tables.origin in (HOST, "") else "PyTorch (host)"


def side_by_side(tables: Tables) -> bool:
    """Whether PyTorch's times may share an axis with the runtime's.

    Beside an estimate or a device's times they would imply a speed-up.
    """
    is_comparable = tables.unit == "ms" and tables.origin not in (ESTIMATE, REMOTE)
    return bool(tables.measurement.eager) and is_comparable


def per_layer_source(tables: Tables) -> str:
    """Return `timing_source`, plus how per-layer times differ from the end-to-end time."""
    if not tables.traced or tables.origin not in (HOST, REMOTE):
        return tables.timing_source
    text = f"{tables.timing_source} Per-layer times are medians from traced runs"
    if side_by_side(tables):
        text += " and from torch.profiler"
    if tables.untraced:
        text += ", so they need not add up to the headline"
    return f"{text}."


def resolution(tables: Tables) -> str:
    """Explain any kernel time of 0, which a delegate's coarse timer causes."""
    if tables.origin not in (HOST, REMOTE):
        return ""
    sentences = []
    for backend in tables.kernels.loc[tables.kernels["et_ms"] == 0, "backend"].unique():
        reader = delegates.reader_for(backend)
        if reader.tick_ms:
            step = _TICKS.get(reader.tick_ms, f"steps of {reader.tick_ms:g} ms")
            sentences.append(f"{reader.title} counts whole {step}, so a shorter kernel reads 0.")
    return " ".join(sentences)


def without_starts(tables: Tables) -> list[str]:
    """Return the delegates that report only durations, so their start times are synthetic."""
    if tables.origin == ESTIMATE:
        return []
    readers = map(delegates.reader_for, tables.kernels["backend"].unique())
    return [reader.title for reader in readers if reader.makes_up_starts]


def has_other_clock(tables: Tables) -> bool:
    """Whether a delegate reports start times on a different clock from the runtime's."""
    kernels, unit = tables.kernels, tables.unit
    placeless = kernels[kernels[f"start_{unit}"].isna() & kernels[f"et_{unit}"].notna()]
    readers = map(delegates.reader_for, placeless["backend"].unique())
    return not all(reader.makes_up_starts for reader in readers)


def untimed_kernels(tables: Tables) -> int:
    """A pipeline's rows are whole parts, so it states how many kernels inside them have no time."""
    own = int(tables.kernels[f"et_{tables.unit}"].isna().sum())
    return tables.summary.get("untimed_kernels", own)


def is_lower_bound(tables: Tables) -> bool:
    """Whether the total time is a sum over kernels, some of which have no time.

    For example, an NPU estimate has no times for the kernels that run on the CPU.
    """
    return not tables.untraced and untimed_kernels(tables) > 0
