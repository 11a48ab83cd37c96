"""The contents of a .pte file."""

from collections.abc import Collection
from dataclasses import dataclass

DEFAULT_METHOD = "forward"
PORTABLE = "portable"
CONTIGUOUS = "contiguous"
_LAYOUTS = {(0, 2, 3, 1): "channels_last", (0, 2, 3, 4, 1): "channels_last_3d"}


@dataclass(frozen=True)
class Value:
    """An input or an output of a method."""

    dtype: str  # torch's name for a tensor's; else "Int", "Double", "Bool", "String" or "Null"
    shape: tuple[int, ...] | None = None  # None for a non-tensor; the upper bound where `dynamic`
    dim_order: tuple[int, ...] = ()
    dynamic: bool = False
    frozen: bool | int | float | str | None = None  # a scalar fixed at export, but still passed

    @property
    def layout(self) -> str:
        """How a tensor's elements are ordered in memory, by torch's name for it if it has one."""
        order = tuple(self.dim_order)
        if list(order) == sorted(order):
            return CONTIGUOUS
        return _LAYOUTS.get(order, f"dim order {list(order)}")

    def __str__(self) -> str:
        if self.shape is None:
            return "None" if self.dtype == "Null" else repr(self.frozen)
        return f"{self.dtype}{' up to ' if self.dynamic else ''}{list(self.shape)}"


@dataclass(frozen=True)
class Axis:
    """A dynamic axis of a tensor. The .pte states its upper bound."""

    index: int
    size: str  # a formula such as "n" or "2*n"; a letter has one value throughout a call
    minimum: int | None = None  # None for an output


@dataclass(frozen=True)
class Port:
    """One input, output or state tensor of a method."""

    value: Value
    name: str = ""  # empty if it is not known
    axes: tuple[Axis, ...] = ()
    updates: int | None = None  # for an output that is an input's new value: that input's position


@dataclass(frozen=True)
class Interface:
    """How a method is called. Inputs and outputs are in the order of their positions."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    state: tuple[Port, ...] = ()
    # The input names in the order of the model's signature, if the program's order is another.
    signature_order: tuple[str, ...] = ()


@dataclass(frozen=True)
class Library:
    """A C++ library of ExecuTorch's, which an app links."""

    source_target: str  # its CMake target in ExecuTorch's source
    wheel_component: str = ""  # its name after "executorch::" in the wheel's CMake files, if any


@dataclass(frozen=True)
class DelegateNode:
    """One node of the graph in a delegate's blob."""

    kind: str  # the delegate's own name for the operator
    handle: int | None  # None where the backend's own passes inserted it
    producers: tuple[int, ...] = ()  # indices of the nodes that it reads
    overhead: str = ""  # "transpose", "quantize" or "dequantize" where the lowering added it
    clamps: bool = False  # it has an activation folded in, which may run as a kernel of its own
    argument: int | None = None  # which argument of the delegate call it writes
    elements: int = 0  # the number of elements in its output
    integer: bool = False  # whether it is a matrix operator with quantized operands
    half_inputs: tuple[int, ...] = ()  # the delegate's ids of the fp16 activations that it reads
    half_output: int | None = None


@dataclass(frozen=True)
class Blob:
    """The contents of a delegate's own part of a .pte."""

    weight_bytes: int = 0
    nodes: tuple[DelegateNode, ...] = ()
    scratch_bytes: int = 0  # the workspace that it declares
    keys: Collection[str] = ()  # the keys of its weights that are stored outside the blob


@dataclass(frozen=True)
class Instruction:
    name: str  # an operator, a delegate's id, or "move", "jump" or "free"
    backend: str = PORTABLE
    nodes: tuple[DelegateNode, ...] = ()
    scratch_bytes: int = 0  # the workspace that a delegate declares
    writes: tuple[int, ...] = ()  # positions of the tensor arguments that it is the first to use
    # Its other tensor arguments, each as the (instruction, argument position) that wrote it.
    reads: tuple[tuple[int, int], ...] = ()

    @property
    def delegated(self) -> bool:
        return self.backend != PORTABLE

    @property
    def control(self) -> bool:
        return self.name in ("move", "jump", "free")


@dataclass(frozen=True)
class PlannedTensor:
    """A tensor with a place in the arena. `first` and `last` are instruction indices."""

    value: Value
    bytes: int
    memory: int
    offset: int
    first: int
    last: int
    role: str  # "input", "state", "output", "activation" or a delegate's "scratch"
    argument: int | None = None  # its position among the arguments of `first`, which writes it
    has_initial_value: bool = False  # for state: whether the .pte or its .ptd stores a value


@dataclass(frozen=True)
class Method:
    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    instructions: tuple[Instruction, ...]
    tensors: tuple[PlannedTensor, ...] = ()
    arena_bytes: int = 0
    keywords: tuple[str, ...] = ()  # names of the keyword inputs, which come last
    # By position, the names that the .pte itself gives: "" for a positional input.
    input_names: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()
    interface: Interface | None = None  # known only if etprof built the method from the model

    @property
    def scratch_bytes(self) -> int:
        """The largest workspace that a delegate declares. Delegates share it, one at a time."""
        return max((each.scratch_bytes for each in self.instructions), default=0)

    @property
    def ram_bytes(self) -> int:
        return self.arena_bytes + self.scratch_bytes

    @property
    def branches(self) -> bool:
        """Whether it has a `cond` or a loop, so that a run may skip instructions."""
        return any(each.name == "jump" for each in self.instructions)


@dataclass(frozen=True)
class Program:
    bytes: int
    weight_bytes: int
    methods: tuple[Method, ...]
    needs_ptd: bool = False  # some of its weights are in a separate file
