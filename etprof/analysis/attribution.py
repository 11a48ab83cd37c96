"""Ties each timed kernel to a call of the float model, and finds the calls that were fused."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from etprof.analysis import operators
from etprof.delegates.xnnpack import alignment
from etprof.formats.etdump import DELEGATE, NATIVE, OPERATOR
from etprof.records.graph import Call, Links
from etprof.records.measurement import Event, Measurement
from etprof.records.program import PORTABLE, XNNPACK, DelegateNode, Instruction

_RUNTIME_EVENTS = (OPERATOR, DELEGATE)
_CONTROL_FLOW = ("cond", "map_impl", "scan", "while_loop")
_OPAQUE = "delegate"  # the backend of a delegate call, when only the dump is known


@dataclass(frozen=True)
class Kernel:
    """An innermost event. It has a call, or is overhead next to the call `near`, or is unmatched."""

    event: Event
    name: str
    op: str
    backend: str
    calls: tuple[str, ...] = ()  # more than one only where a backend reports them as one kernel
    overhead: str = ""
    near: str = ""


@dataclass
class Attribution:
    kernels: list[Kernel] = field(default_factory=list)
    groups: dict[str, list[str]] = field(
        default_factory=dict
    )  # a main call, and all of its group in graph order
    untimed: dict[str, str] = field(
        default_factory=dict
    )  # calls that may lie in an unmatched kernel, and the backend
    notes: list[str] = field(default_factory=list)

    @cached_property
    def leads(self) -> dict[str, str]:
        """The main call of each call in a group."""
        return {member: lead for lead, members in self.groups.items() for member in members}

    def row(self, call: str) -> str:
        """The id of the row that holds a call."""
        return self.leads.get(call, call)


def attribute(measurement: Measurement) -> Attribution:
    method, links, trace = measurement.method, measurement.links, measurement.trace
    instructions = dict(enumerate(method.instructions if method else ()))
    events: dict[int, list[Event]] = defaultdict(list)
    for event in trace.events if trace else ():
        events[event.instruction].append(event)
    if not trace:  # a program that was not run still lists its instructions
        for index, each in instructions.items():
            if not each.control:
                events[index] = [Event(index, DELEGATE if each.delegated else OPERATOR, ())]

    result, branches = Attribution(), _branches(measurement)
    for index, found in events.items():
        instruction = instructions.get(index) or _guess(found, links.delegates.get(index))
        covered = tuple(
            dict.fromkeys(filter(None, map(links.calls.get, links.instructions.get(index, ()))))
        )
        if not covered and instruction.name == "aten::copy_" and instruction.reads:
            # Writing a buffer back has no handle. It is the last step of the in-place call that made the value.
            covered = tuple(filter(None, [writer(measurement, *instruction.reads[-1])]))
        if any(event.call or event.overhead for event in found):
            kernels = [_stated(event, instruction) for event in found]
        elif instruction.delegated:
            kernels = _delegate(found, instruction, links, covered, measurement.calls, result.notes)
        else:
            kernels = [_operator(found, instruction, covered)]
        if index in branches:
            kernels = [
                each if each.overhead else replace(each, calls=(branches[index],))
                for each in kernels
            ]
        if any(not (kernel.calls or kernel.overhead) for kernel in kernels):
            handles = {node.handle for node in instruction.nodes} if len(kernels) > 1 else set()
            doubtful = {links.calls.get(handle or -1) for handle in handles}
            result.untimed |= {
                call: instruction.backend for call in covered if not handles or call in doubtful
            }
        result.kernels += kernels
    if not links.instructions and not any(kernel.calls for kernel in result.kernels):
        result.untimed = {call.id: "" for call in measurement.calls}
    if not branches:
        result.untimed |= {call.id: "" for call in measurement.calls if call.op in _CONTROL_FLOW}
    result.groups = _groups(measurement.calls, result.kernels, result.untimed)
    result.notes = list(dict.fromkeys(result.notes))
    return result


def _branches(measurement: Measurement) -> dict[int, str]:
    """The call of each instruction inside a `cond` or a loop. Those have no handles, but come in the calls' order."""
    instructions = measurement.method.instructions if measurement.method else ()
    stretches = itertools.groupby(
        range(len(instructions)), lambda index: index in measurement.links.instructions
    )
    loose = [list(indices) for mapped, indices in stretches if not mapped]
    bodies = [
        indices for indices in loose if any(instructions[index].name == "jump" for index in indices)
    ]
    owners = [call.id for call in measurement.calls if call.op in _CONTROL_FLOW]
    certain = len(bodies) == len(owners) and measurement.links.calls
    return {index: owner for indices, owner in zip(bodies, owners) for index in indices if certain}


def _guess(events: list[Event], backend: str | None) -> Instruction:
    """An instruction, from the dump alone."""
    if backend or any(event.name == DELEGATE for event in events):
        return Instruction(
            DELEGATE,
            backend or (XNNPACK if any(" (N" in event.name for event in events) else _OPAQUE),
        )
    native = next((event.name for event in events if event.name.startswith(NATIVE)), None)
    return Instruction(f"aten::{native.removeprefix(NATIVE)}" if native else events[0].name)


def _stated(event: Event, instruction: Instruction) -> Kernel:
    calls, near = ((), event.call) if event.overhead else ((event.call,) if event.call else (), "")
    return Kernel(
        event,
        event.name,
        event.overhead or event.name,
        instruction.backend,
        calls,
        event.overhead,
        near,
    )


def _operator(events: list[Event], instruction: Instruction, covered: tuple[str, ...]) -> Kernel:
    """`OPERATOR_CALL` wraps the kernel's own event, which the runtime's primitive operators do not have."""
    event = next((event for event in events if event.name.startswith(NATIVE)), events[-1])
    name = instruction.name if event.name == OPERATOR else event.name
    kernel = Kernel(event, name, operators.short_name(instruction.name), PORTABLE)
    if overhead := operators.conversion(instruction.name):
        return replace(kernel, overhead=overhead, near=covered[0] if covered else "")
    return replace(kernel, calls=covered)


def _delegate(
    events: list[Event],
    instruction: Instruction,
    links: Links,
    covered: tuple[str, ...],
    calls: Sequence[Call],
    notes: list[str],
) -> list[Kernel]:
    backend = instruction.backend
    outer = next((event for event in events if event.name == DELEGATE), None)
    inner = [event for event in events if event.name not in _RUNTIME_EVENTS]
    if backend != XNNPACK:
        inner = [event for event in inner if not any(_holds(event, other) for other in inner)]
    if outer and inner and _exceeds(inner, outer):
        notes.append(
            f"The {backend} delegate's own events outlast its call, so they use another unit and are left out."
        )
        inner = []
    if backend == XNNPACK and inner:
        return _xnnpack(inner, instruction, links, notes)

    # Without a finer map, a delegate call is one layer's only if that layer is all that it holds.
    by_id = {call.id: call for call in calls}
    folded = operators.CLAMPS | operators.BATCH_NORMS | operators.IDENTITIES
    whole = covered if all(by_id[call].op in folded for call in covered[1:]) else ()
    stated = links.delegate_events.get(events[0].instruction, {})
    kernels = []
    for event in inner:
        own = tuple(dict.fromkeys(filter(None, map(links.calls.get, stated.get(event.name, ())))))
        kernels.append(Kernel(event, event.name, event.name, backend, own or whole))
    if outer and not inner:
        return [
            Kernel(
                outer,
                instruction.name if not outer.durations else DELEGATE,
                "delegate",
                backend,
                whole,
            )
        ]
    return kernels


def _middle(event: Event) -> float:
    known = sorted(duration for duration in event.durations if not math.isnan(duration))
    return known[len(known) // 2] if known else math.nan


def _holds(outer: Event, inner: Event) -> bool:
    return _middle(inner) < _middle(outer) and outer.start <= inner.start < outer.start + _middle(
        outer
    )


def _exceeds(inner: list[Event], outer: Event) -> bool:
    return sum(event.durations[0] for event in inner) > 1.5 * outer.durations[0] + 0.001 * len(
        inner
    )


def _xnnpack(
    events: list[Event], instruction: Instruction, links: Links, notes: list[str]
) -> list[Kernel]:
    nodes = instruction.nodes
    candidates = alignment.align([event.name for event in events], nodes) if nodes else None
    if nodes and candidates is None:
        notes.append(
            "An XNNPACK delegate's kernels do not fit its graph, so they are left unmatched."
        )
    owners = node_calls(nodes, links)
    kernels = []
    for event, choices in zip(events, candidates or [set() for _ in events]):
        kernel = Kernel(event, event.name, alignment.family(event.name), XNNPACK)
        known = sorted(choice for choice in choices if choice is not None)
        meanings = {nodes[choice].overhead or owners[choice] for choice in known}
        if len(meanings) == 1 and None not in choices:
            node, owner = nodes[known[0]], owners[known[0]]
            found = (
                {"overhead": node.overhead, "near": owner}
                if node.overhead
                else {"calls": (owner,) * bool(owner)}
            )
            kernel = replace(kernel, **found)  # type: ignore[arg-type]
        kernels.append(kernel)
    return kernels


def node_calls(nodes: Sequence[DelegateNode], links: Links) -> list[str]:
    """The call of each node. One that the backend inserted takes its neighbour's.

    An inserted transpose or quantize serves the node that reads it. The reshapes around a conv1d serve that conv.
    """
    owners = [links.calls.get(node.handle or -1, "") for node in nodes]
    readers: dict[int, int] = {}
    for index in reversed(range(len(nodes))):
        readers |= dict.fromkeys(nodes[index].producers, index)

    def heavy(index: int | None, forward: bool) -> str:
        while index is not None and nodes[index].overhead:
            index = readers.get(index) if forward else next(iter(nodes[index].producers), None)
        return owners[index] if index is not None and nodes[index].kind in alignment.HEAVY else ""

    for index, node in enumerate(nodes):
        if node.handle is None and not node.overhead:
            owners[index] = heavy(next(iter(node.producers), None), False) or heavy(
                readers.get(index), True
            )
    for index in reversed(range(len(nodes))):
        if nodes[index].overhead in ("transpose", "quantize") and index in readers:
            owners[index] = owners[readers[index]] or owners[index]
    for index, node in enumerate(nodes):
        if node.overhead and not owners[index] and node.producers:
            owners[index] = owners[node.producers[0]]
    return owners


def _groups(
    calls: Sequence[Call], kernels: list[Kernel], untimed: dict[str, str]
) -> dict[str, list[str]]:
    """A batch norm or a clamp with no kernel runs inside its producer's; a pad with none, inside its reader's."""
    by_id = {call.id: call for call in calls}
    main: dict[str, str] = {}
    for kernel in kernels:
        if kernel.calls:
            known = [main[call] for call in kernel.calls if call in main]
            lead = known[0] if known else max(kernel.calls, key=lambda call: by_id[call].macs > 0)
            main |= {call: lead for call in kernel.calls if call not in main}
    readers: dict[str, list[str]] = defaultdict(list)
    for call in calls:
        for source in call.inputs:
            readers[source].append(call.id)

    for call in calls:
        if call.id in main or call.constant:
            continue
        host = ""
        if call.op in operators.CLAMPS | operators.BATCH_NORMS:
            host = next((source for source in call.inputs if not by_id[source].constant), "")
            while (
                host
                and host not in main
                and by_id[host].op in operators.IDENTITIES
                and len(readers[host]) == 1
            ):
                host = next(iter(by_id[host].inputs), "")
            host = host if len(readers[host]) == 1 else ""
        elif call.op in operators.PADS and len(readers[call.id]) == 1:
            host = readers[call.id][0]
        if host in main and call.id not in untimed:
            main[call.id] = main[host]
        elif host in untimed and call.op in operators.BATCH_NORMS and call.id not in untimed:
            main[call.id] = main.setdefault(
                host, host
            )  # quantization folded it, though its conv has no time
    groups: dict[str, list[str]] = defaultdict(list)
    for call in calls:
        if call.id in main or call.id in untimed:
            groups[main.get(call.id, call.id)].append(call.id)
    return dict(groups)


def writer(measurement: Measurement, index: int, argument: int) -> str:
    """The call whose result an instruction writes to one of its arguments, or ""."""
    writes = measurement.method.instructions[index].writes if measurement.method else ()
    return writers(measurement, index, len(writes))[writes.index(argument)]


def writers(measurement: Measurement, index: int, count: int) -> list[str]:
    """The call behind each of the `count` results of an instruction, or "" where that is not certain."""
    links, method = measurement.links, measurement.method
    nodes = method.instructions[index].nodes if method else ()
    if not nodes:
        covered = set(filter(None, map(links.calls.get, links.instructions.get(index, ()))))
        return [covered.pop() if len(covered) == 1 else ""] * count
    owners = node_calls(nodes, links)
    for number, node in enumerate(nodes):
        if node.overhead:  # what it writes is its producer's result
            owners[number] = owners[node.producers[0]] if node.producers else ""
    results = sorted(
        (node.argument, owner) for node, owner in zip(nodes, owners) if node.argument is not None
    )
    return [owner for _, owner in results] if len(results) == count else [""] * count
