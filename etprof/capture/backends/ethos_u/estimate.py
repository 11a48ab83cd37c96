"""Vela's reports on a program's partitions, as the trace, facts and notes of its measurement."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from etprof.analysis import operators
from etprof.capture.backends.ethos_u import tosa
from etprof.capture.backends.ethos_u.tosa_tensors import PERMUTES, Owner, owners
from etprof.capture.backends.ethos_u.vela import Operation, Report
from etprof.formats.etdump import OPERATOR
from etprof.records.graph import Call
from etprof.records.measurement import ESTIMATE, Event, Fact, Measurement, PeakTensor, Trace

_UNKNOWN = Owner(None, "inner")


@dataclass(frozen=True)
class Partition:
    """The work of one delegate call."""

    graph: bytes  # in TOSA
    handles: dict[str, int]  # the debug handle behind each tensor of the graph
    report: Report


@dataclass(frozen=True)
class Npu:
    name: str
    macs_per_cycle: int
    compiler: str
    clock_hz: float | None = None
    sram_budget: int | None = None


def estimated(measurement: Measurement, partitions: Sequence[Partition], npu: Npu) -> Measurement:
    """`partitions` are in run order."""
    method, program = measurement.method, measurement.program
    assert method and program
    by_id = {call.id: call for call in measurement.calls}
    calls = {handle: by_id[call] for handle, call in measurement.links.calls.items()}
    events: list[Event] = []
    waiting, clock = iter(partitions), 0.0
    for index, instruction in enumerate(method.instructions):
        if instruction.delegated:
            for event in _events(index, next(waiting), calls, npu.macs_per_cycle):
                events.append(replace(event, start=clock))
                clock += event.durations[0]
        elif not instruction.control:
            events.append(Event(index, OPERATOR, (math.nan,)))
    on_cpu = sum(event.name == OPERATOR for event in events)

    reports = [each.report for each in partitions]
    fullest = max(partitions, key=lambda each: each.report.sram_bytes, default=None)
    clock_hz = npu.clock_hz or (reports[0].clock_hz if reports else None)
    total = float(sum(report.cycles for report in reports)) if reports else math.nan
    facts: dict[str, Fact] = {
        "npu": npu.name,
        "system_config": fullest.report.system_config if fullest else None,
        "memory_mode": fullest.report.memory_mode if fullest else None,
        "clock_hz": clock_hz,
        "npu_partitions": len(partitions),
        "cpu_operators": on_cpu,
        "sram_peak_bytes": fullest.report.sram_bytes if fullest else math.nan,
        "sram_budget": npu.sram_budget,
        "flash_bytes": program.bytes,
        "ram_bytes": method.arena_bytes
        + max((each.scratch_bytes for each in method.instructions), default=0),
        "compression_ratio": tosa.compression_ratio([each.graph for each in partitions])
        if partitions
        else math.nan,
    }
    if fullest and fullest.report.activation_area != "SRAM":
        # There the SRAM is a cache, which the firmware reserves and the .pte does not state.
        facts["ram_bytes"] = int(facts["ram_bytes"] or 0) + fullest.report.sram_bytes
    return replace(
        measurement,
        trace=Trace(tuple(events), (total,), "cycles", ESTIMATE, clock_hz, name=npu.compiler),
        peak_tensors=_at_peak(fullest, calls) if fullest else (),
        facts=measurement.facts | {name: fact for name, fact in facts.items() if fact is not None},
        notes=(
            *measurement.notes,
            *_notes(npu, fullest.report if fullest else None, clock_hz, on_cpu),
        ),
    )


def _owners(partition: Partition, calls: dict[int, Call]) -> tuple[list[Owner], dict[str, Owner]]:
    """Of the operators by their place, and of the tensors by their name."""
    main, *others = tosa.blocks(partition.graph)
    named = owners(
        main, {name: calls[handle] for name, handle in partition.handles.items() if handle in calls}
    )
    # Vela does not say which block an operator is in, so with control flow on the NPU no place is certain.
    return [] if others else [named.get(each.result, _UNKNOWN) for each in main.operators], named


def _events(
    index: int, partition: Partition, calls: dict[int, Call], macs_per_cycle: int
) -> list[Event]:
    by_place: dict[int | None, Owner] = dict(enumerate(_owners(partition, calls)[0]))
    events = []
    for operation in partition.report.operations:
        owner = by_place.get(operation.source, _UNKNOWN)
        call, op = (owner.call.id, owner.call.op) if owner.call else ("", "")
        # Vela inserts transposes of its own, and puts them down to the operator that needs them.
        added = owner.role == "transposed" or (
            operation.name == "Transpose" and bool(op) and op not in PERMUTES
        )
        if operation.fused and not operation.cycles and (added or op in operators.CLAMPS):
            continue  # a clamp with no kernel of its own joins its producer's row
        name, details = (
            operation.name + " (fused)" * operation.fused,
            _details(operation, macs_per_cycle),
        )
        events.append(
            Event(index, name, (float(operation.cycles),), 0, call, "transpose" * added, details)
        )
    return events


def _details(operation: Operation, macs_per_cycle: int) -> dict[str, float | str]:
    if not operation.cycles:
        return {"sram_bytes": float(operation.sram_bytes)} if operation.sram_bytes else {}
    return {
        "sram_bytes": float(operation.sram_bytes),
        "mac_utilization_pct": 100 * operation.macs / (operation.cycles * macs_per_cycle),
        "bound": "memory" if operation.cycles > operation.compute_cycles else "compute",
    }


def _at_peak(partition: Partition, calls: dict[int, Call]) -> tuple[PeakTensor, ...]:
    """Largest first. An operation that works in place gives one allocation two names."""
    report = partition.report
    step = (
        max(report.operations, key=lambda operation: operation.sram_bytes).step
        if report.operations
        else -1
    )
    live = {
        tensor.address: tensor for tensor in report.tensors if tensor.first <= step <= tensor.last
    }
    found, named = [], _owners(partition, calls)[1]
    for tensor in sorted(live.values(), key=lambda tensor: -tensor.bytes):
        owner = Owner(None, "weights") if tensor.weights else named.get(tensor.name, _UNKNOWN)
        found.append(PeakTensor(owner.call.id if owner.call else "", owner.role, tensor.bytes))
    return tuple(found)


def _notes(npu: Npu, report: Report | None, clock_hz: float | None, on_cpu: int) -> list[str]:
    if report is None or clock_hz is None:
        return [f"No operator runs on the {npu.name}, so there are no cycles and no SRAM figures."]
    notes = [
        f"{npu.compiler} estimated the cycles for an {npu.name} at {clock_hz / 1e6:g} MHz, with the system "
        f"configuration {report.system_config} and the memory mode {report.memory_mode}.",
        "Errors are those of the TOSA reference model, in integers. Operators on the CPU ran in PyTorch.",
        "sram_peak_bytes is the NPU's alone. ram_bytes adds the planned arena, which holds the program's inputs and "
        "outputs and the CPU's tensors. flash_bytes is the .pte. None counts the runtime's own code or stack.",
    ]
    if on_cpu:
        notes.append(
            f"et_ms and et_cycles are the NPU's alone. The time of the {on_cpu} operator{'s' * (on_cpu > 1)} on the "
            "CPU is unknown, not zero, and can be most of the run. with_etdump adds it from a board's dump."
        )
    if report.activation_area != "SRAM":
        notes.append(
            f"In {report.memory_mode}, activations are in {report.activation_area}, and SRAM is a cache."
        )
    elif report.weight_area in ("SRAM", "On-chip Flash") and report.memory_mode == "Sram_Only":
        notes.append(
            "Sram_Only reads weights at the speed of SRAM, but sram_peak_bytes does not count them."
        )
    return notes
