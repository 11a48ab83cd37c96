"""One call of a delegate, and the kernels that a reader makes of it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from etprof.formats.etdump import DELEGATE, MS_PER_TICK
from etprof.records.graph import Call, EdgeNode, Links
from etprof.records.measurement import Event, Samples, Trace
from etprof.records.program import Instruction

REST = f"rest of {DELEGATE}"
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Kernel:
    """A stretch of a run that no other kernel covers.

    It has calls, or is overhead next to the call `near`, or is a phase, or is unmatched.
    """

    event: Event  # in the trace's unit; its start is NaN if that is not on the run's clock
    name: str
    op: str
    backend: str
    calls: tuple[str, ...] = ()  # more than one only where a backend reports them as one kernel
    overhead: str = ""
    near: str = ""
    note: str = ""  # what the user should know of how it was read
    phase: bool = False  # its time is the whole partition's, and no one layer's
    cycles: Samples = ()  # where the delegate counts cycles of its own
    typical: float = math.nan  # its time in the tables, where that is not its runs' median
    estimate: str = ""  # where its time is not measured, a sentence on where it comes from


@dataclass(frozen=True)
class Partition:
    """One call of a delegate, and all that is known of it."""

    index: int  # of its instruction
    instruction: Instruction
    links: Links
    calls: Mapping[str, Call]  # all of the model's, by id
    events: Sequence[Event] = ()  # those that the delegate itself logged, in the order of the dump
    only_layer: tuple[str, ...] = ()  # its calls, if they make up a single layer
    whole: Event | None = None  # the call, as the runtime timed it
    trace: Trace | None = None

    @property
    def delegate_map(self) -> Mapping[str, tuple[int, ...]]:
        """By the name of an event, its debug handles."""
        return self.links.delegate_events.get(self.index, {})

    @property
    def edge_nodes(self) -> tuple[EdgeNode, ...]:
        """What the delegate was given, in order. Only a reader that `needs_edge_nodes` has them."""
        return self.links.edge_nodes.get(self.index, ())

    def counts(self, event: Event) -> np.ndarray:
        """The numbers that the delegate logged, whatever unit the dump was read in."""
        assert self.trace
        return np.round(np.divide(event.durations, MS_PER_TICK[self.trace.tick]))

    def from_ms(self, ms: np.ndarray) -> np.ndarray:
        """In the trace's unit. NaN if that is cycles, at a clock that is not known."""
        assert self.trace
        if self.trace.unit == "ms":
            return ms
        return ms * (self.trace.clock_hz or math.nan) / 1e3

    def on_own_clock(self, event: Event, ms_per_count: float) -> Event:
        """An event that the delegate timed in a unit and from an origin of its own."""
        return retimed(event, self.from_ms(self.counts(event) * ms_per_count))

    def has_room_for(self, events: Iterable[Event]) -> bool:
        return self.whole is None or fit_in(self.whole, events)

    def rest(self, kernels: Sequence[Kernel]) -> list[Kernel]:
        """The part of the call that `kernels` leave, if there is one."""
        if self.whole is None:
            return []
        event = remainder(self.whole, [kernel.event for kernel in kernels])
        # Medians of parts do not add up to the median of the whole, so this makes up for it.
        left = middle(self.whole) - np.nansum([middle(kernel.event) for kernel in kernels])
        if not left > _ROUNDING * middle(self.whole):
            return []
        backend = self.instruction.backend
        return [Kernel(event, REST, "delegate", backend, overhead="delegate", typical=float(left))]


def retimed(event: Event, durations: np.ndarray) -> Event:
    return replace(event, durations=tuple(durations.tolist()), start=math.nan)


def sum_of(events: Iterable[Event]) -> np.ndarray:
    """In each run."""
    return np.nansum([event.durations for event in events], axis=0)


def remainder(outer: Event, inner: Iterable[Event]) -> Event:
    """`outer`, with only the time that `inner` leave of it."""
    left = np.maximum(np.subtract(outer.durations, sum_of(inner)), 0)
    return replace(outer, durations=tuple(left.tolist()))


def fit_in(outer: Event, inner: Iterable[Event]) -> bool:
    """Whether the events, laid end to end, fit in `outer` in most runs."""
    excess = sum_of(inner) - (1 + _ROUNDING) * np.array(outer.durations)
    return bool((excess > 0).sum() <= (excess <= 0).sum())


def middle(event: Event) -> float:
    """Its duration in a typical run."""
    known = sorted(duration for duration in event.durations if not math.isnan(duration))
    if not known:
        return math.nan
    return (known[len(known) // 2] + known[(len(known) - 1) // 2]) / 2
