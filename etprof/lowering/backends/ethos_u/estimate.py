"""Turns Vela's reports on a program's partitions into a measurement's trace, facts and notes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from etprof.analysis import operators
from etprof.analysis.words import count
from etprof.formats.etdump import OPERATOR
from etprof.lowering.backends.ethos_u import tosa
from etprof.lowering.backends.ethos_u.tosa_tensors import PERMUTES, Owner, owners
from etprof.lowering.backends.ethos_u.vela import Operation, Report
from etprof.records.graph import Call
from etprof.records.measurement import (
    ESTIMATE,
    Event,
    Fact,
    Machine,
    Measurement,
    PeakTensor,
    Trace,
)
from etprof.records.program import Method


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


def add_estimate(
    measurement: Measurement, partitions: Sequence[Partition], npu: Npu
) -> Measurement:
    """Add Vela's figures to `measurement`. `partitions` are in run order."""
    method, program = measurement.method, measurement.program
    assert method and program
    by_id = measurement.calls_by_id()
    calls = {handle: by_id[call] for handle, call in measurement.links.calls.items()}
    events = _events(method, partitions, calls, npu)
    on_cpu = sum(event.name == OPERATOR for event in events)

    ram_bytes = method.ram_bytes
    # These values remain if no operator runs on the NPU.
    clock_hz, cycles = npu.clock_hz, math.nan
    sram_bytes = compression = math.nan
    system_config = memory_mode = None
    peak_tensors: tuple[PeakTensor, ...] = ()
    notes = [f"No operator runs on the {npu.name}, so there are no cycles and no SRAM figures."]
    if partitions:
        fullest = max(partitions, key=lambda each: each.report.sram_bytes)
        report = fullest.report
        clock_hz = clock_hz or report.clock_hz
        cycles = float(sum(each.report.cycles for each in partitions))
        sram_bytes = report.sram_bytes
        compression = tosa.compression_ratio([each.graph for each in partitions])
        system_config, memory_mode = report.system_config, report.memory_mode
        peak_tensors = _at_peak(fullest, calls)
        notes = _notes(npu, report, clock_hz, on_cpu)
        if report.activation_area != "SRAM":
            # The SRAM is then a cache. The firmware reserves it, so the .pte does not count it.
            ram_bytes += report.sram_bytes

    facts: dict[str, Fact] = {
        "npu": npu.name,
        "system_config": system_config,
        "memory_mode": memory_mode,
        "clock_hz": clock_hz,
        "npu_partitions": len(partitions),
        "cpu_operators": on_cpu,
        "sram_peak_bytes": sram_bytes,
        "sram_budget": npu.sram_budget,
        "flash_bytes": program.bytes,
        "ram_bytes": ram_bytes,
        "compression_ratio": compression,
    }
    machine = Machine(npu.name)
    trace = Trace(
        tuple(events), (cycles,), "cycles", ESTIMATE, clock_hz, name=npu.compiler, machine=machine
    )
    return replace(
        measurement,
        trace=trace,
        peak_tensors=peak_tensors,
        facts=measurement.facts | {name: fact for name, fact in facts.items() if fact is not None},
        notes=(*measurement.notes, *notes),
    )


def _events(
    method: Method, partitions: Sequence[Partition], calls: dict[int, Call], npu: Npu
) -> list[Event]:
    """The NPU's operations, one after another, and the CPU's operators, whose time is unknown."""
    events = []
    waiting = iter(partitions)
    clock = 0.0
    for index, instruction in enumerate(method.instructions):
        if instruction.delegated:
            for operation, call, added in _kernels(next(waiting), calls):
                name = f"{operation.name} (fused)" if operation.fused else operation.name
                cycles = float(operation.cycles)
                details = _details(operation, npu.macs_per_cycle)
                events.append(Event(index, name, (cycles,), clock, call, added, details))
                clock += cycles
        elif not instruction.control:
            events.append(Event(index, OPERATOR, (math.nan,)))
    return events


def _owners(partition: Partition, calls: dict[int, Call]) -> dict[str | int | None, Owner]:
    """The owner of each tensor by its name, and of each operator by its index in the block."""
    main, *others = tosa.blocks(partition.graph)
    makers = {name: calls[handle] for name, handle in partition.handles.items() if handle in calls}
    found = defaultdict[str | int | None, Owner](lambda: Owner(None, "inner"))
    found.update(owners(main, makers).items())
    # Vela does not say which block an operator is in, so with control flow an index is ambiguous.
    if not others:
        for index, operator in enumerate(main.operators):
            found[index] = found[operator.result]
    return found


def _kernels(partition: Partition, calls: dict[int, Call]) -> Iterator[tuple[Operation, str, str]]:
    """Each operation, with the id of its call, and "transpose" if it is an added transpose."""
    owner_of = _owners(partition, calls)
    for operation in partition.report.operations:
        owner = owner_of[operation.source]
        op = owner.call.op if owner.call else ""
        # Vela inserts transposes of its own, and attributes them to the operator that needs them.
        by_vela = operation.name == "Transpose" and op and op not in PERMUTES
        added = by_vela or owner.role == "transposed"
        if operation.fused and not operation.cycles and (added or op in operators.CLAMPS):
            continue  # a fused clamp has no kernel of its own, so it joins its producer's row
        yield operation, owner.call_id, "transpose" if added else ""


def _details(operation: Operation, macs_per_cycle: int) -> dict[str, float | str]:
    if not operation.cycles:
        return {"sram_bytes": float(operation.sram_bytes)} if operation.sram_bytes else {}
    return {
        "sram_bytes": float(operation.sram_bytes),
        "mac_utilization_pct": 100 * operation.macs / (operation.cycles * macs_per_cycle),
        "bound": "memory" if operation.cycles > operation.compute_cycles else "compute",
    }


def _at_peak(partition: Partition, calls: dict[int, Call]) -> tuple[PeakTensor, ...]:
    """The tensors in SRAM when it is fullest, largest first."""
    report = partition.report
    if not report.operations:
        return ()
    step = max(report.operations, key=lambda operation: operation.sram_bytes).step
    # By address, since an operation that works in place gives one allocation two names.
    live = {each.address: each for each in report.tensors if each.first <= step <= each.last}
    owner_of = _owners(partition, calls)
    found = []
    for tensor in sorted(live.values(), key=lambda tensor: -tensor.bytes):
        owner = Owner(None, "weights") if tensor.weights else owner_of[tensor.name]
        found.append(PeakTensor(owner.call_id, owner.role, tensor.bytes))
    return tuple(found)


def _notes(npu: Npu, report: Report, clock_hz: float, on_cpu: int) -> list[str]:
    notes = [
        f"{npu.compiler} estimated the cycles for an {npu.name} at {clock_hz / 1e6:g} MHz, "
        f"with the system configuration {report.system_config} "
        f"and the memory mode {report.memory_mode}.",
        "Errors are those of the TOSA reference model, in integers. "
        "Operators on the CPU ran in PyTorch.",
        "sram_peak_bytes is the NPU's alone. ram_bytes adds the planned arena, which holds the "
        "program's inputs and outputs and the CPU's tensors. flash_bytes is the .pte. "
        "None of them counts the runtime's own code or stack.",
    ]
    if on_cpu:
        notes.append(
            f"et_ms and et_cycles are the NPU's alone. The time of the {count(on_cpu, 'operator')} "
            "on the CPU is unknown, not zero, and can be most of the run. "
            "with_etdump adds it from a board's dump."
        )
    if report.activation_area != "SRAM":
        notes.append(
            f"In {report.memory_mode}, activations are in {report.activation_area}, "
            "and SRAM is a cache."
        )
    elif report.weight_area in ("SRAM", "On-chip Flash") and report.memory_mode == "Sram_Only":
        notes.append(
            "Sram_Only reads weights at the speed of SRAM, but sram_peak_bytes does not count them."
        )
    return notes
