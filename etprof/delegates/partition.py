"""`Partition` describes one delegate call, and a reader splits its time into `Kernel` records."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from etprof.formats.etdump import DELEGATE, MS_PER_TICK
from etprof.records.graph import Call, EdgeNode, Links
from etprof.records.measurement import Event, Samples, Trace
from etprof.records.program import Instruction

REST = f"rest of {DELEGATE}"
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Kernel:
    """A timed part of a run that overlaps no other kernel.

    A kernel is one of four things: the work of some model `calls`, `overhead` next to the call
    `near`, a `phase` of the whole partition, or unmatched.
    """

    event: Event  # in the trace's unit; its start is NaN if that is not on the run's clock
    name: str
    op: str
    backend: str
    calls: tuple[str, ...] = ()  # more than one only where a backend reports them as one kernel
    overhead: str = ""
    near: str = ""
    note: str = ""  # a caveat for the user about how the event was interpreted
    phase: bool = False  # the time belongs to the whole partition, not to one layer
    cycles: Samples = ()  # set if the delegate reports its own cycle counts
    typical: float = math.nan  # if set, the tables show this instead of the median over the runs
    estimate: str = ""  # if the time is an estimate, a sentence that says how it was made


@dataclass(frozen=True)
class Partition:
    """One delegate call, with everything that the .pte, ETRecord and ETDump say about it."""

    index: int  # the instruction's index in its method
    instruction: Instruction
    links: Links
    calls: Mapping[str, Call]  # every call in the model, by id
    events: Sequence[Event] = ()  # the events that the delegate itself logged, in dump order
    only_layer: tuple[str, ...] = ()  # the partition's calls, if they all belong to one layer
    whole: Event | None = None  # the runtime's event for the whole delegate call
    trace: Trace | None = None

    @property
    def delegate_map(self) -> Mapping[str, tuple[int, ...]]:
        """The debug handles of each event, by event name."""
        return self.links.delegate_events.get(self.index, {})

    @property
    def edge_nodes(self) -> tuple[EdgeNode, ...]:
        """The edge nodes given to the delegate. Empty unless the reader `needs_edge_nodes`."""
        return self.links.edge_nodes.get(self.index, ())

    def counts(self, event: Event) -> np.ndarray:
        """Return the raw tick counts that the delegate logged, undoing the unit conversion."""
        assert self.trace
        return np.round(np.divide(event.durations, MS_PER_TICK[self.trace.tick]))

    def on_own_clock(self, event: Event, ms_per_count: float) -> Event:
        """Convert an event timed on the delegate's own clock to the trace's unit, with no start.

        The durations are NaN if that unit is cycles at an unknown clock rate.
        """
        assert self.trace
        ms = self.counts(event) * ms_per_count
        if self.trace.unit == "ms":
            return retimed(event, ms)
        return retimed(event, ms * (self.trace.clock_hz or math.nan) / 1e3)

    def rest(self, kernels: Sequence[Kernel]) -> list[Kernel]:
        """Return an overhead kernel for any of the call's time that `kernels` do not cover."""
        if self.whole is None:
            return []
        event = remainder(self.whole, [kernel.event for kernel in kernels])
        # Medians of parts do not add up to the median of the whole, so store the difference.
        usual = [middle(k.event) if math.isnan(k.typical) else k.typical for k in kernels]
        left = middle(self.whole) - np.nansum(usual)
        if not left > _ROUNDING * middle(self.whole):
            return []
        backend = self.instruction.backend
        return [Kernel(event, REST, "delegate", backend, overhead="delegate", typical=float(left))]


def retimed(event: Event, durations: np.ndarray) -> Event:
    return replace(event, durations=tuple(durations.tolist()), start=math.nan)


def sum_of(events: Iterable[Event]) -> np.ndarray:
    """Return the events' total duration in each run."""
    return np.nansum([event.durations for event in events], axis=0)


def remainder(outer: Event, inner: Iterable[Event]) -> Event:
    """Return `outer` with the durations of `inner` subtracted."""
    left = np.maximum(np.subtract(outer.durations, sum_of(inner)), 0)
    return replace(outer, durations=tuple(left.tolist()))


def fit_in(outer: Event, inner: Iterable[Event]) -> bool:
    """Whether the events, laid end to end, fit in `outer` in most runs."""
    excess = sum_of(inner) - (1 + _ROUNDING) * np.array(outer.durations)
    return bool((excess > 0).sum() <= (excess <= 0).sum())


def middle(event: Event) -> float:
    """Return the event's median duration, ignoring runs in which it did not occur."""
    known = [duration for duration in event.durations if not math.isnan(duration)]
    return median(known) if known else math.nan
