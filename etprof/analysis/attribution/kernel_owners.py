"""Assigns each timed kernel to a call of the float model, and finds the calls that were fused."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from etprof.analysis import operators
from etprof.analysis.attribution.dynamic_views import DynamicViews
from etprof.delegates import READERS, backend_of_operator, reader_for
from etprof.delegates.reader import Kernel, Partition
from etprof.formats.etdump import DELEGATE, NATIVE, OPERATOR
from etprof.records.graph import Call, Links
from etprof.records.measurement import Event, Measurement
from etprof.records.program import PORTABLE, Instruction

_CONTROL_FLOW = ("cond", "map_impl", "scan", "while_loop")
_OPAQUE = "delegate"  # the backend of a delegate call, when only the dump is known


@dataclass
class Attribution:
    kernels: list[Kernel] = field(default_factory=list)
    # For each layer's main call, all the calls fused into that layer, in graph order.
    groups: dict[str, list[str]] = field(default_factory=dict)
    # The calls that may have run in a kernel that could not be matched, each with its backend.
    untimed: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # The row id of each partition that has time which belongs to no layer, by instruction index.
    partitions: dict[int, str] = field(default_factory=dict)

    @cached_property
    def leads(self) -> dict[str, str]:
        """Maps each call in a group to the group's main call."""
        return {member: lead for lead, members in self.groups.items() for member in members}

    def row(self, call: str) -> str:
        """Return the id of the layer table's row that contains `call`."""
        return self.leads.get(call, call)


def attribute(measurement: Measurement) -> Attribution:
    links, method = measurement.links, measurement.method
    calls = measurement.calls_by_id()
    instructions = dict(enumerate(measurement.instructions))
    branches = _branches(measurement)
    views = DynamicViews(measurement).find_calls(partial(writer, measurement))
    kernels: list[Kernel] = []
    untimed: dict[str, str] = {}
    for index, events in _events(measurement).items():
        instruction = instructions.get(index) or _infer_instruction(index, events, links)
        covered = (
            (views[index],)
            if index in views
            else _calls_of_instruction(measurement, index, instruction)
        )
        if any(event.call or event.overhead for event in events):
            found = [_estimated_kernel(event, instruction) for event in events]
        elif instruction.delegated:
            layer = covered if _is_one_layer([calls[call] for call in covered]) else ()
            partition = Partition(index, instruction, links, calls, events, layer)
            found = _delegate(replace(partition, trace=measurement.trace))
            computed = reader_for(instruction.backend).untimed_calls(partition)
            untimed |= dict.fromkeys(computed, instruction.backend)
        else:
            found = [_operator(events, instruction, covered)]
        if index in branches:
            found = [_in_branch(kernel, branches[index]) for kernel in found]
        if not all(kernel.calls or kernel.overhead for kernel in found):
            if instruction.nodes and len(found) > 1 and not found[0].phase:
                covered = _calls_with_nodes(Partition(index, instruction, links, calls))
            untimed |= dict.fromkeys(covered, instruction.backend)
        kernels += found

    if not links.instructions and not any(kernel.calls for kernel in kernels):
        untimed = dict.fromkeys(calls, "")
    elif not method and not measurement.trace:  # only an ETRecord was given
        for index in links.instructions:
            untimed |= dict.fromkeys(links.calls_at(index), _recorded_backend(index, links))
    if not branches:
        untimed |= {call.id: "" for call in calls.values() if call.op in _CONTROL_FLOW}
    notes = list(dict.fromkeys(kernel.note for kernel in kernels if kernel.note))
    if measurement.trace:
        notes += measurement.trace.notes
    return Attribution(
        kernels, _groups(calls, kernels, untimed), untimed, notes, _name_rows(kernels)
    )


def _in_branch(kernel: Kernel, call: str) -> Kernel:
    return kernel if kernel.overhead else replace(kernel, calls=(call,), phase=False)


def _recorded_backend(index: int, links: Links) -> str:
    """Return the backend that runs an instruction, using only the ETRecord."""
    if index in links.delegates:
        return links.delegates[index]
    library = links.library_operators.get(index, ())
    computing = [name for name in library if not operators.conversion(name)]
    return backend_of_operator(computing[0]) if computing else PORTABLE


def _name_rows(kernels: Sequence[Kernel]) -> dict[int, str]:
    """Return a row id for each partition. It has no colon, so it cannot clash with a call's id."""
    names: dict[int, str] = {}
    numbers: Counter[str] = Counter()
    for kernel in kernels:
        if kernel.phase and kernel.event.instruction not in names:
            label = f"{kernel.backend.replace(':', '')} partition"
            names[kernel.event.instruction] = f"({label})#{numbers[label]}"
            numbers[label] += 1
    return names


def _events(measurement: Measurement) -> dict[int, list[Event]]:
    """Group events by instruction. A program that was not run gets events with no times."""
    events = defaultdict(list)
    if measurement.trace:
        for event in measurement.trace.events:
            events[event.instruction].append(event)
    else:
        for index, instruction in enumerate(measurement.instructions):
            if not instruction.control:
                events[index] = [Event(index, DELEGATE if instruction.delegated else OPERATOR, ())]
    return events


def _calls_of_instruction(
    measurement: Measurement, index: int, instruction: Instruction
) -> tuple[str, ...]:
    """Return the calls that an instruction computes, in whole or in part."""
    covered = measurement.links.calls_at(index)
    if not covered and instruction.name == "aten::copy_" and instruction.reads:
        # A copy back into a buffer has no debug handle. It is part of the in-place call that
        # computed the value.
        producer = writer(measurement, *instruction.reads[-1])
        return (producer,) if producer else ()
    if not covered and instruction.name.startswith("llama::update_cache") and instruction.reads:
        # A KV cache update has no debug handle either. Find the call that reads the new values.
        source = instruction.reads[0]
        before = measurement.instructions[source[0]]
        if before.name.startswith("executorch_prim::et_view") and before.reads:
            source = before.reads[0]  # a view with a dynamic shape has no debug handle of its own
        return _cache_write_of(writer(measurement, *source), measurement.calls)
    return covered


def _cache_write_of(producer: str, calls: Sequence[Call]) -> tuple[str, ...]:
    same_values, writes = {producer}, []
    for call in calls:
        keeps_values = call.op in operators.IDENTITIES or call.op == "view"
        if keeps_values and same_values.intersection(call.inputs):
            same_values.add(call.id)
        elif call.op == "update_cache" and same_values.intersection(call.inputs):
            writes.append(call.id)
    return tuple(writes) if len(writes) == 1 else ()


def _is_one_layer(calls: list[Call]) -> bool:
    return all(call.op in operators.FUSABLE | operators.IDENTITIES for call in calls[1:])


def _calls_with_nodes(partition: Partition) -> tuple[str, ...]:
    """Return the calls that may run in a delegate's kernels: those with a node in its graph."""
    covered = partition.links.calls_at(partition.index)
    owners = reader_for(partition.instruction.backend).node_calls(partition)
    nodes = partition.instruction.nodes
    if all(owner or node.overhead for node, owner in zip(nodes, owners)):
        return tuple(call for call in covered if call in owners)
    # A node of unknown origin could belong to any call that computes, except a clamp.
    without_kernel = operators.CLAMPS | operators.IDENTITIES
    calls = [partition.calls[call] for call in covered]
    return tuple(
        c.id for c in calls if c.id in owners or not (c.constant or c.op in without_kernel)
    )


def _branches(measurement: Measurement) -> dict[int, str]:
    """Return the control-flow call that each instruction inside a `cond` or a loop belongs to.

    Those instructions have no debug handles, but the bodies appear in the same order as the calls.
    """
    instructions = measurement.instructions
    mapped = measurement.links.instructions
    bodies = []
    for has_handles, indices in itertools.groupby(range(len(instructions)), lambda i: i in mapped):
        stretch = list(indices)
        if not has_handles and any(instructions[index].name == "jump" for index in stretch):
            bodies.append(stretch)
    owners = [call.id for call in measurement.calls if call.op in _CONTROL_FLOW]
    if len(bodies) != len(owners) or not measurement.links.calls:
        return {}
    return {index: owner for body, owner in zip(bodies, owners) for index in body}


def _infer_instruction(index: int, events: list[Event], links: Links) -> Instruction:
    """Reconstruct an instruction from its events, for when there is no .pte."""
    names = [event.name for event in events]
    if backend := links.delegates.get(index):
        return Instruction(DELEGATE, backend)
    if DELEGATE in names:
        known = (each.backend for each in READERS.values() if any(map(each.recognizes, names)))
        return Instruction(DELEGATE, next(known, _OPAQUE))
    native = next((name for name in names if name.startswith(NATIVE)), None)
    if native is None:
        return Instruction(names[0])
    name = native.replace(NATIVE, "aten::")  # an event leaves out the namespace
    library = {operators.short_name(each): each for each in links.library_operators.get(index, ())}
    return Instruction(library.get(operators.short_name(name), name))


def _estimated_kernel(event: Event, instruction: Instruction) -> Kernel:
    """Build the kernel of an estimated event, which already names its call or its overhead."""
    kernel = Kernel(event, event.name, event.overhead or event.name, instruction.backend)
    if event.overhead:
        return replace(kernel, overhead=event.overhead, near=event.call)
    return replace(kernel, calls=(event.call,)) if event.call else kernel


def _operator(events: list[Event], instruction: Instruction, covered: tuple[str, ...]) -> Kernel:
    """`OPERATOR_CALL` wraps the kernel's own event, which primitive operators do not have."""
    event = next((event for event in events if event.name.startswith(NATIVE)), events[-1])
    name = instruction.name if event.name == OPERATOR else event.name
    backend = backend_of_operator(instruction.name)
    kernel = Kernel(event, name, operators.short_name(instruction.name), backend)
    if overhead := operators.conversion(instruction.name):
        return replace(kernel, overhead=overhead, near=covered[0] if covered else "")
    return replace(kernel, calls=covered)


def _delegate(partition: Partition) -> list[Kernel]:
    """Return the kernels inside a delegate call, or the whole call as one if it reports none."""
    reader = reader_for(partition.instruction.backend)
    inner = [event for event in partition.events if event.name not in (OPERATOR, DELEGATE)]
    whole = next((event for event in partition.events if event.name == DELEGATE), None)
    partition = replace(partition, events=inner, whole=whole)
    return reader.kernels(partition) if inner else reader.as_whole(partition)


def _groups(
    calls: dict[str, Call], kernels: Sequence[Kernel], untimed: dict[str, str]
) -> dict[str, list[str]]:
    """Return the calls that make up each layer, keyed by the layer's main call."""
    leads: dict[str, str] = {}
    for kernel in kernels:
        if kernel.calls:
            known = [leads[call] for call in kernel.calls if call in leads]
            lead = known[0] if known else max(kernel.calls, key=lambda call: calls[call].macs > 0)
            leads |= {call: lead for call in kernel.calls if call not in leads}

    readers = defaultdict(list)
    for call in calls.values():
        for source in call.inputs:
            readers[source].append(call.id)

    def host_of(call: Call) -> str:
        """Return the call that `call` is fused into: a pad's consumer, or else its producer."""
        if call.op in operators.PADS and len(readers[call.id]) == 1:
            return readers[call.id][0]
        if call.op not in operators.FUSABLE:
            return ""
        host = next((source for source in call.inputs if not calls[source].constant), "")
        while len(readers[host]) == 1:
            if host in leads or calls[host].op not in operators.IDENTITIES:
                return host
            host = next(iter(calls[host].inputs), "")
        return ""

    for call in calls.values():
        if call.id in leads or call.id in untimed or call.constant:
            continue
        host = host_of(call)
        # Quantization folds a batch norm into its convolution, even one that was not timed.
        if host in leads or (host in untimed and call.op in operators.BATCH_NORMS):
            leads[call.id] = leads.setdefault(host, host)

    groups = defaultdict(list)
    for call_id in calls:
        if call_id in leads or call_id in untimed:
            groups[leads.get(call_id, call_id)].append(call_id)
    return dict(groups)


def writer(measurement: Measurement, index: int, argument: int) -> str:
    """Return the call whose result an instruction writes to the given argument, or ""."""
    writes = measurement.instructions[index].writes
    return writers(measurement, index, len(writes))[writes.index(argument)]


def writers(measurement: Measurement, index: int, count: int) -> list[str]:
    """Return the call that computes each of an instruction's `count` results ("" if unknown)."""
    links, method = measurement.links, measurement.method
    if not method or not method.instructions[index].nodes:
        covered = links.calls_at(index)
        return [covered[0] if len(covered) == 1 else ""] * count
    instruction = method.instructions[index]
    partition = Partition(index, instruction, links, measurement.calls_by_id())
    owners = reader_for(instruction.backend).node_calls(partition)
    results = []
    for number, node in enumerate(instruction.nodes):
        if node.overhead:  # an overhead node only passes on its producer's result
            owners[number] = owners[node.producers[0]] if node.producers else ""
        if node.argument is not None:
            results.append((node.argument, owners[number]))
    return [owner for _, owner in sorted(results)] if len(results) == count else [""] * count
