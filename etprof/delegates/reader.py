"""The interface of a delegate's reader, which is also the reader of a delegate that has none."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from etprof.delegates import nesting
from etprof.delegates.partition import Kernel, Partition, middle
from etprof.records.graph import Call
from etprof.records.measurement import Event
from etprof.records.program import Blob, Instruction
from etprof.records.recipe import Recipe

__all__ = ["DelegateReader", "Kernel", "Partition"]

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
    """What one delegate's blob and events mean. A subclass overrides what it knows better."""

    backend = ""  # its name in the tables
    title = ""  # its name in a sentence
    tick_ms = 0.0  # the step of the clock that times its kernels; 0 if too fine to matter
    makes_up_starts = False  # it reports only durations, and lays its kernels end to end
    traces_cheaply = False  # all that tracing adds is about one event for each node of its blob
    needs_simulator = False  # no runtime on a host or a phone has it
    needs_edge_nodes = False  # it reads `Partition.edge_nodes`, which then are saved too
    namespace = ""  # of its operators, for a library of kernels that is no delegate
    time_unit = "ns"  # what the runners for its devices count
    npu_event = ""  # how the name ends of the event that waits for its NPU, if it has one
    edge_ops: Mapping[str, set[str]] = {}  # by kind of node, the operators that it can come from
    lowering_advice = ""  # how users lower to it in an export of their own
    rewrites: Mapping[str, str] = {}  # those that bring work into the delegate, each with why
    is_built = False  # etprof has a backend that builds for it
    fixed_scales = False  # it has no dynamic quantization
    scales_each_token = False  # its dynamic int8 has a scale for each token, not one for the tensor
    leaves_layers_out = False  # a recipe's `keep_portable` works on its partitioner

    def read_blob(self, blob: memoryview) -> Blob:
        """What the delegate's part of a .pte holds. An unknown one is mostly weights."""
        return Blob(weight_bytes=len(blob))

    def recognizes(self, event: str) -> bool:
        """Whether only this delegate names an event so. A dump alone does not name delegates."""
        return False

    def kernels(self, partition: Partition) -> list[Kernel]:
        """What the call's time is made of. It is asked only if the delegate logged events.

        Those in the ETRecord's delegate map are tied to calls. The rest are phases.
        """
        events, note = self._summable_events(partition)
        kernels = []
        for event in events:
            calls = partition.links.calls_of(partition.delegate_map.get(event.name, ()))
            kernels.append(Kernel(event, event.name, event.name, self.backend, calls, note=note))
        if not kernels:
            return self.as_whole(partition, note)
        found = self.fill_call(partition, kernels)
        return [each if each.calls else _of_partition(each, partition) for each in found]

    def _summable_events(self, partition: Partition) -> tuple[list[Event], str]:
        """The innermost events whose unit can be trusted, and a note on any others."""
        whole, mapped = partition.whole, partition.delegate_map
        events = list(partition.events)
        foreign = [each for each in events if whole and not nesting.starts_within(whole, each)]
        if not foreign:
            return nesting.innermost(events, mapped), ""
        if tied := [each for each in foreign if each.name in mapped]:
            if len({each.start for each in tied}) > 1:  # else they are only durations
                tied = nesting.innermost(tied)
            placeless = [replace(each, start=float("nan")) for each in tied]
            return placeless, _ASSUMED_UNIT.format(self.title)
        own = [each for each in events if whole and nesting.starts_within(whole, each)]
        return nesting.innermost(own, mapped), _OTHER_CLOCK.format(self.title)

    def fill_call(self, partition: Partition, kernels: list[Kernel]) -> list[Kernel]:
        """`kernels` with the rest of the call; or only the call, if they cannot be inside it."""
        events = [kernel.event for kernel in kernels]
        is_timed = any(middle(event) >= 0 for event in events)
        if not is_timed:
            return self.as_whole(partition)
        if not partition.has_room_for(events):
            return self.as_whole(partition, _OUTLASTS.format(self.backend))
        return [*partition.rest(kernels), *kernels]

    def as_whole(self, partition: Partition, note: str = "") -> list[Kernel]:
        """The call as one kernel."""
        whole = partition.whole
        if whole is None:
            return []
        name = whole.name if whole.durations else partition.instruction.name
        return [_of_partition(Kernel(whole, name, "delegate", self.backend, note=note), partition)]

    def untimed_calls(self, partition: Partition) -> Sequence[str]:
        """Calls that it is known to compute, even if they have no kernel."""
        return ()

    def node_calls(self, partition: Partition) -> list[str]:
        """The call of each node in the blob, or ""."""
        return [partition.links.call_of(node.handle) for node in partition.instruction.nodes]

    def fits(self, events: Sequence[str], instruction: Instruction) -> bool:
        """Whether events of these names can come from the instruction's blob."""
        return True

    def fits_map(self, mapped: Collection[str], instruction: Instruction) -> bool:
        """Whether a delegate map with these keys can be that of the instruction's blob."""
        return True

    def computes_in_half(self, mapped: Collection[str]) -> bool:
        """Whether the keys of its delegate map show that it turned a float32 graph into float16."""
        return False

    def is_matrix(self, event: str) -> bool:
        """Whether an event is known to be the one kernel of a convolution or a matrix product."""
        return False

    def is_integer(self, event: str) -> bool:
        """Whether an event is known to be a matrix kernel on quantized data."""
        return False

    def failed_handle(self, message: str) -> int | None:
        """The debug handle of the node that an error from loading the program names."""
        return None

    def shortfall(self, recipe: str, calls: Sequence[Call]) -> str:
        """A sentence on where the delegate does less than the recipe's name promises, or ""."""
        return ""

    def likely_rewrite(self, op: str, all_ops: Collection[str]) -> str:
        """The rewrite that most often frees this operator, in a program of `all_ops`; or ""."""
        return ""

    def sram_advice(self, recipe: Recipe, budget: int) -> str:
        """Sentences on how its compiler can be brought within `budget` bytes of SRAM, or ""."""
        return ""


def _of_partition(kernel: Kernel, partition: Partition) -> Kernel:
    """Give a kernel to the partition as a whole, or to its layer if it has only one."""
    return replace(kernel, overhead="", calls=partition.only_layer, phase=not partition.only_layer)
