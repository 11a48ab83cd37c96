"""Ties each timed kernel to a call of the float model, and finds the calls that were fused."""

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
_FOLDED = operators.CLAMPS | operators.BATCH_NORMS


@dataclass
class Attribution:
    kernels: list[Kernel] = field(default_factory=list)
    # By main call, all the calls of its layer, in graph order.
    groups: dict[str, list[str]] = field(default_factory=dict)
    # The calls that may lie in an unmatched kernel, each with its backend.
    untimed: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # By instruction, the id of a partition's own row. It has one if some time is no layer's.
    partitions: dict[int, str] = field(default_factory=dict)

    @cached_property
    def leads(self) -> dict[str, str]:
        """The main call of each call in a group."""
        return {member: lead for lead, members in self.groups.items() for member in members}

    def row(self, call: str) -> str:
        """The id of the row that holds a call."""
        return self.leads.get(call, call)


def attribute(measurement: Measurement) -> Attribution:
    links, method = measurement.links, measurement.method
    calls = {call.id: call for call in measurement.calls}
    instructions = dict(enumerate(method.instructions if method else ()))
    branches = _branches(measurement)
    views = DynamicViews(measurement).find_calls(partial(writer, measurement))
    kernels: list[Kernel] = []
    untimed: dict[str, str] = {}
    for index, events in _events(measurement).items():
        instruction = instructions.get(index) or _guess(index, events, links)
        covered = (views[index],) if index in views else _covered(measurement, index, instruction)
        if any(event.call or event.overhead for event in events):
            found = [_stated(event, instruction) for event in events]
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
                covered = _in_nodes(Partition(index, instruction, links, calls))
            untimed |= dict.fromkeys(covered, instruction.backend)
        kernels += found

    if not links.instructions and not any(kernel.calls for kernel in kernels):
        untimed = dict.fromkeys(calls, "")
    elif not method and not measurement.trace:  # an ETRecord alone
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
    """What runs the layers of an instruction, from the ETRecord alone."""
    if index in links.delegates:
        return links.delegates[index]
    library = links.library_operators.get(index, ())
    computing = [name for name in library if not operators.conversion(name)]
    return backend_of_operator(computing[0]) if computing else PORTABLE


def _name_rows(kernels: Sequence[Kernel]) -> dict[int, str]:
    """Ids with no colon, which no call can have."""
    names: dict[int, str] = {}
    numbers: Counter[str] = Counter()
    for kernel in kernels:
        if kernel.phase and kernel.event.instruction not in names:
            label = f"{kernel.backend.replace(':', '')} partition"
            names[kernel.event.instruction] = f"({label})#{numbers[label]}"
            numbers[label] += 1
    return names


def _events(measurement: Measurement) -> dict[int, list[Event]]:
    """By instruction. A program that was not run still lists its instructions, with no times."""
    events = defaultdict(list)
    if measurement.trace:
        for event in measurement.trace.events:
            events[event.instruction].append(event)
    elif measurement.method:
        for index, instruction in enumerate(measurement.method.instructions):
            if not instruction.control:
                events[index] = [Event(index, DELEGATE if instruction.delegated else OPERATOR, ())]
    return events


def _covered(measurement: Measurement, index: int, instruction: Instruction) -> tuple[str, ...]:
    """The calls that an instruction computes, or a part of."""
    covered = measurement.links.calls_at(index)
    if not covered and instruction.name == "aten::copy_" and instruction.reads:
        # Writing a buffer back has no handle. It ends the in-place call that made the value.
        maker = writer(measurement, *instruction.reads[-1])
        return (maker,) if maker else ()
    if not covered and instruction.name.startswith("llama::update_cache") and instruction.reads:
        # Nor has a write to a KV cache. It is the one such call that reads the new values.
        return _cache_write_of(writer(measurement, *instruction.reads[0]), measurement.calls)
    return covered


def _cache_write_of(maker: str, calls: Sequence[Call]) -> tuple[str, ...]:
    same_values, writes = {maker}, []
    for call in calls:
        if call.op in operators.IDENTITIES and same_values.intersection(call.inputs):
            same_values.add(call.id)
        elif call.op == "update_cache" and same_values.intersection(call.inputs):
            writes.append(call.id)
    return tuple(writes) if len(writes) == 1 else ()


def _is_one_layer(calls: list[Call]) -> bool:
    return all(call.op in _FOLDED | operators.IDENTITIES for call in calls[1:])


def _in_nodes(partition: Partition) -> tuple[str, ...]:
    """The calls that a delegate's kernels may hold: one with no node of its own is in none."""
    covered = partition.links.calls_at(partition.index)
    owners = reader_for(partition.instruction.backend).node_calls(partition)
    nodes = partition.instruction.nodes
    if all(owner or node.overhead for node, owner in zip(nodes, owners)):
        return tuple(call for call in covered if call in owners)
    # A node with no call may be that of any call that computes, other than a clamp.
    silent = operators.CLAMPS | operators.IDENTITIES
    calls = [partition.calls[call] for call in covered]
    return tuple(c.id for c in calls if c.id in owners or not (c.constant or c.op in silent))


def _branches(measurement: Measurement) -> dict[int, str]:
    """The call of each instruction inside a `cond` or a loop.

    Those instructions have no handles, but their stretches come in the order of the calls.
    """
    instructions = measurement.method.instructions if measurement.method else ()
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


def _guess(index: int, events: list[Event], links: Links) -> Instruction:
    """An instruction, without the .pte."""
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


def _stated(event: Event, instruction: Instruction) -> Kernel:
    """An estimate's event says itself what it is."""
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
    """The kernels that the delegate's reader finds in a call, or else the call as one kernel."""
    reader = reader_for(partition.instruction.backend)
    inner = [event for event in partition.events if event.name not in (OPERATOR, DELEGATE)]
    whole = next((event for event in partition.events if event.name == DELEGATE), None)
    partition = replace(partition, events=inner, whole=whole)
    return reader.kernels(partition) if inner else reader.as_whole(partition)


def _groups(
    calls: dict[str, Call], kernels: Sequence[Kernel], untimed: dict[str, str]
) -> dict[str, list[str]]:
    """The calls that make up each layer, by its main call."""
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
        """A batch norm or a clamp runs inside its producer's kernel; a pad, inside its reader's."""
        if call.op in operators.PADS and len(readers[call.id]) == 1:
            return readers[call.id][0]
        if call.op not in _FOLDED:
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
        # Quantization folds a batch norm away, even where its conv has no time.
        if host in leads or (host in untimed and call.op in operators.BATCH_NORMS):
            leads[call.id] = leads.setdefault(host, host)

    groups = defaultdict(list)
    for call_id in calls:
        if call_id in leads or call_id in untimed:
            groups[leads.get(call_id, call_id)].append(call_id)
    return dict(groups)


def writer(measurement: Measurement, index: int, argument: int) -> str:
    """The call whose result an instruction writes to one of its arguments, or ""."""
    writes = measurement.method.instructions[index].writes if measurement.method else ()
    return writers(measurement, index, len(writes))[writes.index(argument)]


def writers(measurement: Measurement, index: int, count: int) -> list[str]:
    """The call behind each of an instruction's `count` results, or "" where that is uncertain."""
    links, method = measurement.links, measurement.method
    if not method or not method.instructions[index].nodes:
        covered = links.calls_at(index)
        return [covered[0] if len(covered) == 1 else ""] * count
    instruction = method.instructions[index]
    partition = Partition(index, instruction, links, {call.id: call for call in measurement.calls})
    owners = reader_for(instruction.backend).node_calls(partition)
    results = []
    for number, node in enumerate(instruction.nodes):
        if node.overhead:  # what it writes is its producer's result
            owners[number] = owners[node.producers[0]] if node.producers else ""
        if node.argument is not None:
            results.append((node.argument, owners[number]))
    return [owner for _, owner in sorted(results)] if len(results) == count else [""] * count
