"""The model's graph, and the links from a lowered program back to it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Provenance:
    """The node of the first export that a node descends from."""

    graph: int
    name: str
    target: str


@dataclass(frozen=True)
class GraphNode:
    """A node of an exported graph, read from an ETRecord or from a live program."""

    name: str
    target: str  # as in "aten.conv2d.default"; "input" and "weight" for placeholders
    provenance: Provenance
    inputs: tuple[str, ...] = ()  # tensor arguments, in order
    module: str = ""
    stack_trace: str = ""
    shape: Shape | None = None  # the shape of its first output
    dtype: str = ""
    handle: int | None = None
    quantization: tuple[float, int] | None = None  # a static conversion's scale and zero point
    formulas: tuple[str, ...] = ()  # each dimension as text, if any is dynamic
    is_state: bool = False  # a buffer that the graph is known to write to, such as a KV cache


@dataclass(frozen=True)
class Lowering:
    """The contents of an ETRecord for one method."""

    source: tuple[GraphNode, ...]  # before lowering; empty where the record has none
    edge: tuple[GraphNode, ...]
    instructions: dict[int, tuple[int, ...]]  # instruction index to debug handles
    delegates: dict[int, str]  # instruction index to the delegate's id
    # Maps an instruction index, and then an event's name, to debug handles.
    delegate_events: dict[int, dict[str, tuple[int, ...]]] = field(default_factory=dict)
    recipe: str = ""  # `Recipe.to_json()`, in the records that etprof writes


@dataclass(frozen=True)
class Call:
    """One operator call of the float model."""

    id: str
    module: str
    op: str
    node: str  # its name in the first export
    inputs: tuple[str, ...] = ()  # ids of the calls that it reads
    shape: Shape | None = None
    dtype: str = ""
    macs: float = math.nan
    weight_bytes: int = 0  # the size of the float weights that it is the first call to read
    source: str = ""
    constant: bool = False  # whether it is independent of the model's inputs
    precision: str = ""  # its weights' format in the program: "float32", "float16" or "quantized"
    weights_checksum: int | None = None  # tells same-shaped layers apart across model versions
    reads_input: bool = False  # an input of the model is among its operands


@dataclass(frozen=True)
class EdgeNode:
    """An operator of the graph that a delegate was given."""

    name: str
    target: str
    call: str
    shape: Shape | None = None
    producers: tuple[int, ...] = ()  # indices of the partition's nodes that it reads


@dataclass(frozen=True)
class Links:
    """Maps the instructions of a method to the calls of the float model."""

    calls: dict[int, str] = field(default_factory=dict)  # debug handle to call id
    instructions: dict[int, tuple[int, ...]] = field(default_factory=dict)
    delegates: dict[int, str] = field(default_factory=dict)  # instruction index to backend
    delegate_events: dict[int, dict[str, tuple[int, ...]]] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)  # call id to the partitioner's reason
    # By instruction: a partition's graph, in order, where the delegate's reader needs it.
    edge_nodes: dict[int, tuple[EdgeNode, ...]] = field(default_factory=dict)
    # By instruction: its operators that run in a backend's kernel library, not in a delegate.
    library_operators: dict[int, tuple[str, ...]] = field(default_factory=dict)
    has_default_scales: bool = False  # whether it was quantized without calibration

    def call_of(self, handle: int | None) -> str:
        """Return the id of the call that a debug handle belongs to, or ""."""
        return "" if handle is None else self.calls.get(handle, "")

    def calls_of(self, handles: Iterable[int | None]) -> tuple[str, ...]:
        """Return the ids of the calls that the debug handles belong to, without repeats."""
        return tuple(dict.fromkeys(filter(None, map(self.call_of, handles))))

    def calls_at(self, instruction: int) -> tuple[str, ...]:
        return self.calls_of(self.instructions.get(instruction, ()))
