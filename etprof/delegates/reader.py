"""The base class of delegate readers. It also serves delegates that have no reader of their own."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from etprof.delegates import nesting
from etprof.delegates.partition import Kernel, Partition, fit_in, middle
from etprof.records.graph import Call
from etprof.records.measurement import Event
from etprof.records.number_format import Format
from etprof.records.program import Blob, Instruction, Library
from etprof.records.recipe import Recipe

_OUTLASTS = (
    "The {} delegate's own events outlast its call, so they use another unit and are left out."
)
_OTHER_CLOCK = (
    "Some of the {} delegate's events are not on the run's clock, so their unit is unknown and "
    "they are left out."
)
_ASSUMED_UNIT = (
    "The {} delegate's events are not on the run's clock. They were taken to be in the dump's unit."
)


class DelegateReader:
    """Interprets one delegate's blob and events. Subclasses override the generic defaults."""

    backend = ""  # its name in the tables
    title = ""  # its name in a sentence
    library: Library | None = None  # what an app links to run it
    tick_ms = 0.0  # the resolution of its kernel timer; 0 if too fine to matter
    makes_up_starts = False  # it reports only durations, so its kernels' start times are synthetic
    traces_cheaply = False  # tracing costs only about one event per node in its blob
    needs_simulator = False  # it cannot run on a host or a phone
    needs_edge_nodes = False  # it reads `Partition.edge_nodes`, so those are saved with the profile
    namespace = ""  # the operator namespace, if this is a kernel library and not a delegate
    time_unit = "ns"  # the unit in which its devices' runners report time
    npu_event = ""  # the name suffix of the event that waits for its NPU, if it has one
    edge_ops: Mapping[str, set[str]] = {}  # the edge operators that each node kind can come from
    lowering_advice = ""  # tells users how to lower to this delegate in their own export script
    rewrites: Mapping[str, str] = {}  # rewrites that let it take more of a model, with explanations
    is_built = False  # etprof can lower models to this delegate
    fixed_scales = False  # it has no dynamic quantization
    has_int8_matmul = True  # it can multiply two quantized activations in integers
    scales_each_token = False  # its dynamic int8 uses per-token scales, not per-tensor
    leaves_layers_out = False  # its partitioner supports a recipe's `keep_portable`

    def read_blob(self, blob: memoryview) -> Blob:
        """Parse the delegate's data in a .pte. By default, all of it counts as weights."""
        return Blob(weight_bytes=len(blob))

    def recognizes(self, event: str) -> bool:
        """Return whether an event name is specific to this delegate. ETDumps name no delegates."""
        return False

    def kernels(self, partition: Partition) -> list[Kernel]:
        """Split the delegate call's time into kernels. Called only if the delegate logged events.

        Events in the ETRecord's delegate map are attributed to calls. The others become phases.
        """
        events, note = self._summable_events(partition)
        kernels = []
        for event in events:
            calls = partition.links.calls_of(partition.delegate_map.get(event.name, ()))
            kernels.append(Kernel(event, event.name, event.name, self.backend, calls, note=note))
        if not kernels:
            return self.as_whole(partition, note)
        found = self.fill_call(partition, kernels)
        return [each if each.calls else _assign_to_partition(each, partition) for each in found]

    def _summable_events(self, partition: Partition) -> tuple[list[Event], str]:
        """Return the innermost events whose unit can be trusted, and a note about any others."""
        whole, mapped = partition.whole, partition.delegate_map
        events = list(partition.events)
        other_clock = [each for each in events if whole and not nesting.starts_within(whole, each)]
        if not other_clock:
            return nesting.innermost(events, mapped), ""
        if tied := [each for each in other_clock if each.name in mapped]:
            # if all start together, they are only durations
            if len({each.start for each in tied}) > 1:
                tied = nesting.innermost(tied)
            without_start = [replace(each, start=float("nan")) for each in tied]
            return without_start, _ASSUMED_UNIT.format(self.title)
        own = [each for each in events if whole and nesting.starts_within(whole, each)]
        return nesting.innermost(own, mapped), _OTHER_CLOCK.format(self.title)

    def fill_call(self, partition: Partition, kernels: list[Kernel]) -> list[Kernel]:
        """Return `kernels`, plus one for the call's remaining time.

        If they have no times, or take longer than the call, return the call as a single kernel.
        """
        events = [kernel.event for kernel in kernels]
        if not any(middle(event) >= 0 for event in events):
            return self.as_whole(partition)
        if partition.whole and not fit_in(partition.whole, events):
            return self.as_whole(partition, _OUTLASTS.format(self.backend))
        return [*partition.rest(kernels), *kernels]

    def as_whole(self, partition: Partition, note: str = "") -> list[Kernel]:
        """Return the whole delegate call as a single kernel."""
        whole = partition.whole
        if whole is None:
            return []
        name = whole.name if whole.durations else partition.instruction.name
        return [
            _assign_to_partition(
                Kernel(whole, name, "delegate", self.backend, note=note), partition
            )
        ]

    def untimed_calls(self, partition: Partition) -> Sequence[str]:
        """Return the calls that the delegate is known to compute, even if they have no kernel."""
        return ()

    def node_calls(self, partition: Partition) -> list[str]:
        """Return the id of the model call behind each node in the blob, or "" where unknown."""
        return [partition.links.call_of(node.handle) for node in partition.instruction.nodes]

    def fits(self, events: Sequence[str], instruction: Instruction) -> bool:
        """Whether events of these names can come from the instruction's blob."""
        return True

    def fits_map(self, mapped: Collection[str], instruction: Instruction) -> bool:
        """Whether a delegate map with these keys can be that of the instruction's blob."""
        return True

    def computes_in_half(self, mapped: Collection[str]) -> bool:
        """Return whether the delegate map's keys show that a float32 graph now runs in float16."""
        return False

    def is_matrix(self, event: str) -> bool:
        """Whether an event is known to be the one kernel of a convolution or a matrix product."""
        return False

    def is_integer(self, event: str) -> bool:
        """Whether an event is known to be a matrix kernel on quantized data."""
        return False

    def failed_handle(self, message: str) -> int | None:
        """Extract the failing node's debug handle from a program load error, if it names one."""
        return None

    def shortfall(self, number_format: Format, calls: Sequence[Call]) -> str:
        """Describe where the delegate does less than the recipe's name suggests, or return ""."""
        return ""

    def likely_rewrite(self, op: str, all_ops: Collection[str]) -> str:
        """Name the rewrite most likely to get `op` delegated in a program of `all_ops`, or ""."""
        return ""

    def sram_advice(self, recipe: Recipe, budget: int) -> str:
        """Return advice on making the compiled model fit in `budget` bytes of SRAM, or ""."""
        return ""


def _assign_to_partition(kernel: Kernel, partition: Partition) -> Kernel:
    """Attribute a kernel to the whole partition, or to its layer if it has only one."""
    return replace(kernel, overhead="", calls=partition.only_layer, phase=not partition.only_layer)
