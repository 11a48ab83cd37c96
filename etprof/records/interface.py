"""What the model tells about how its program is called, beyond what the .pte states."""

from dataclasses import dataclass

from etprof.records.program import Value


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
