"""The interface of a delegate's reader, which is also the reader of a delegate that has none."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from etprof.records.graph import Call, Links
from etprof.records.measurement import Event
from etprof.records.program import Blob, Instruction
from etprof.records.recipe import Recipe


@dataclass(frozen=True)
class Kernel:
    """An innermost event. It has a call, or is overhead next to the call `near`, or neither."""

    event: Event
    name: str
    op: str
    backend: str
    calls: tuple[str, ...] = ()  # more than one only where a backend reports them as one kernel
    overhead: str = ""
    near: str = ""
    note: str = ""  # what the user should know of how it was read


@dataclass(frozen=True)
class Partition:
    """One call of a delegate, and all that is known of it."""

    index: int  # of its instruction
    instruction: Instruction
    links: Links
    calls: Mapping[str, Call]  # all of the model's, by id
    events: Sequence[Event] = ()  # those of its kernels, in the order of the dump
    only_layer: tuple[str, ...] = ()  # its calls, if they make up a single layer


class DelegateReader:
    """What one delegate's blob and events mean. A subclass overrides what it knows better."""

    backend = ""  # its name in the tables
    title = ""  # its name in a sentence
    tick_ms = 0.0  # the step of the clock that times its kernels; 0 if too fine to matter
    makes_up_starts = False  # it reports only durations, and lays its kernels end to end
    needs_simulator = False  # no runtime on a host or a phone has it
    npu_event = ""  # how the name ends of the event that waits for its NPU, if it has one
    edge_ops: Mapping[str, set[str]] = {}  # by kind of node, the operators that it can come from
    lowering_advice = ""  # how users lower to it in an export of their own
    fallback_cures: Mapping[str, str] = {}  # by operator, a form of it that the delegate takes

    def read_blob(self, blob: memoryview) -> Blob:
        """What the delegate's part of a .pte holds. An unknown one is mostly weights."""
        return Blob(weight_bytes=len(blob))

    def recognizes(self, event: str) -> bool:
        """Whether only this delegate names an event so. A dump alone does not name delegates."""
        return False

    def kernel_events(self, events: list[Event]) -> list[Event]:
        """Of the events inside a delegate call, those that add up to its time: the innermost."""
        return [outer for outer in events if not any(_holds(outer, inner) for inner in events)]

    def kernels(self, partition: Partition) -> list[Kernel]:
        """Tie each event to calls, by the ETRecord's delegate map where there is one."""
        kernels = []
        for event in partition.events:
            handles = partition.links.delegate_events.get(partition.index, {}).get(event.name, ())
            calls = partition.links.calls_of(handles) or partition.only_layer
            kernels.append(Kernel(event, event.name, event.name, self.backend, calls))
        return kernels

    def node_calls(self, partition: Partition) -> list[str]:
        """The call of each node in the blob, or ""."""
        return [partition.links.call_of(node.handle) for node in partition.instruction.nodes]

    def fits(self, events: Sequence[str], instruction: Instruction) -> bool:
        """Whether events of these names can come from the instruction's blob."""
        return True

    def is_matrix(self, event: str) -> bool:
        """Whether an event is known to be the one kernel of a convolution or a matrix product."""
        return False

    def is_integer(self, event: str) -> bool:
        """Whether an event is known to be a matrix kernel on quantized data."""
        return False

    def shortfall(self, recipe: str, calls: Sequence[Call]) -> str:
        """A sentence on where the delegate does less than the recipe's name promises, or ""."""
        return ""

    def sram_advice(self, recipe: Recipe, budget: int) -> str:
        """Sentences on how its compiler can be brought within `budget` bytes of SRAM, or ""."""
        return ""


def _middle(event: Event) -> float:
    known = sorted(duration for duration in event.durations if not math.isnan(duration))
    return known[len(known) // 2] if known else math.nan


def _holds(outer: Event, inner: Event) -> bool:
    length = _middle(outer)
    return _middle(inner) < length and outer.start <= inner.start < outer.start + length
