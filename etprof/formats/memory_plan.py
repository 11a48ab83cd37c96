"""Reads a .pte method's values, and works out the lifetime of each memory-planned tensor.

Field positions follow schema/program.fbs. A value is known by its index in the method's values.
"""

import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from etprof.formats.flatbuffer import ELEMENT_BYTES, SCALAR_TYPES, Table
from etprof.records.program import Instruction, PlannedTensor, Value

_VALUE_KINDS = dict(enumerate(("Null", "Int", "Bool", "Double", "Tensor", "String"), 1))
_SCALARS = {"Int": ("q", int), "Bool": ("?", bool), "Double": ("d", float)}
_TENSOR, _TENSOR_LISTS = 5, (10, 11)
_MAX_RANK = 16  # the runtime's own limit
_VIEW = "executorch_prim::et_view.default"
_STACK = "executorch_prim::et_copy_index"  # a loop fills its first argument with this operator
_WRITE_BACK = "aten::copy_"  # writes to a buffer, which is its first argument

Step = tuple[Instruction, tuple[int, ...]]  # an instruction and its arguments


class _Place(NamedTuple):
    bytes: int
    memory: int
    offset: int


def read_value(value: Table) -> Value:
    kind, body = _VALUE_KINDS.get(value.number(0, "B"), "List"), value.table(1)
    if kind == "Tensor":
        shape, order = body.numbers(2, "i"), body.numbers(3, "B")
        is_permutation = sorted(order) == list(range(len(shape)))
        if len(shape) > _MAX_RANK or min(shape, default=0) < 0 or not is_permutation:
            raise ValueError("a tensor's shape is corrupt")
        dtype, _ = SCALAR_TYPES[body.number(0, "b")]
        return Value(dtype, shape, order, dynamic=bool(body.number(8, "b")))
    if kind in _SCALARS:
        code, convert = _SCALARS[kind]
        return Value(kind, frozen=convert(body.number(0, code)))
    return Value(kind, frozen=body.text(0) if kind == "String" else None)


def is_external(value: Table) -> bool:
    """Return whether the value is a tensor whose data is in a .ptd file."""
    extra = value.number(0, "B") == _TENSOR and value.table(1).optional(9)
    return bool(extra and extra.number(2, "b"))


def _has_data(tensor: Table) -> bool:
    return bool(tensor.table(1).number(5, "I")) or is_external(tensor)


def scratch(buffer: Table, step: int) -> PlannedTensor:
    """Describe the planned scratch memory that a delegate uses during one call."""
    place = _place(buffer.table(0), buffer.number(1, "Q"))
    return PlannedTensor(Value("uint8", (place.bytes,), (0,)), *place, step, step, "scratch")


def _place(allocation: Table, size: int) -> _Place:
    offset = allocation.number(1, "I") + (allocation.number(2, "I") << 32)
    return _Place(size, allocation.number(0, "I"), offset)


class Flow:
    """Tracks which instructions write and last read each tensor. A view keeps its base alive."""

    def __init__(self, values: list[Table], steps: list[Step], inputs: tuple[int, ...]) -> None:
        self._values, self._inputs = values, inputs
        self._tensors: dict[int, Value] = {}
        self._places: dict[int, _Place] = {}
        self._state = {arguments[0] for each, arguments in steps if each.name == _WRITE_BACK}
        for index, value in enumerate(values):
            if value.number(0, "B") == _TENSOR:
                self._add_tensor(index, value)
        self._state -= set(inputs)
        self._uses = Counter(index for _, arguments in steps for index in set(arguments))

        self._known = self._state | set(inputs)  # the tensors that have a value so far
        self._holder = {self._places[i]: i for i in self._known if i in self._places}
        self._writer: dict[int, tuple[int, int]] = {}  # the step, and the argument's position
        self._last_step: dict[int, int] = {}
        self._bases: dict[int, int] = {}  # maps a view to its base tensor
        self.instructions = tuple(self._follow(number, *step) for number, step in enumerate(steps))

    def _add_tensor(self, index: int, value: Table) -> None:
        tensor = self._tensors[index] = read_value(value)
        body = value.table(1)
        if allocation := body.optional(6):
            size = math.prod(tensor.shape or ()) * ELEMENT_BYTES[tensor.dtype]
            self._places[index] = _place(allocation, size)
        extra = body.optional(9)
        if body.number(5, "I") or (extra and extra.text(1)):  # it has data, or a buffer's name
            self._state.add(index)

    def _base(self, index: int) -> int:
        return self._bases.get(index, index)

    def _members(self, argument: int) -> tuple[int, ...]:
        value = self._values[argument]
        is_list = value.number(0, "B") in _TENSOR_LISTS
        return value.table(1).numbers(0, "i") if is_list else (argument,)

    def _follow(
        self, step: int, instruction: Instruction, arguments: tuple[int, ...]
    ) -> Instruction:
        """Process one instruction, and return it with its `writes` and `reads` filled in."""
        groups = [self._members(argument) for argument in arguments]
        operands = _operands(instruction, groups)
        self._find_views(operands - self._known)
        if instruction.name in (_VIEW, "move"):
            self._bases[arguments[-1]] = self._base(arguments[0])

        writes, reads = [], []
        for position, group in enumerate(groups):
            for index in (index for index in group if index in self._tensors):
                self._last_step[self._base(index)] = step
                if index in self._known:
                    if index in self._writer and self._writer[index][0] != step:
                        reads.append(self._writer[index])
                    continue
                self._known.add(index)
                # An input that nothing has written yet is either a buffer or this kernel's scratch
                # memory.
                is_scratch = index in operands and self._uses[index] <= 1 and index != arguments[-1]
                if index in self._places and not is_scratch:
                    self._holder[self._places[index]] = index
                if index in operands and not is_scratch:
                    self._state.add(index)
                else:
                    self._writer[index] = step, position
                    writes.append(position)
        return replace(instruction, writes=tuple(writes), reads=tuple(reads))

    def _find_views(self, unwritten: set[int]) -> None:
        """Detect static-shape views, which have no instruction and share their base's memory."""
        for index in unwritten & self._places.keys():
            viewed = self._holder.get(self._places[index])
            if viewed is not None:
                self._known.add(index)
                self._bases[index] = self._base(viewed)
                if viewed in self._writer:
                    self._writer[index] = self._writer[viewed]

    def planned_tensors(self, outputs: tuple[int, ...]) -> list[PlannedTensor]:
        """Return the tensors that are used and have planned memory, in order of writing."""
        end = max(len(self.instructions) - 1, 0)
        returned = {self._base(index) for index in outputs}
        planned = []
        for index, place in self._places.items():
            if not (index in self._last_step or index in self._inputs or index in returned):
                continue
            first, argument = 0, None
            if index in self._state:
                role = "state"
            elif index in self._inputs:
                role = "input"
            else:
                role = "output" if index in returned else "activation"
                first, argument = self._writer.get(index, (0, None))
            last = end if role == "state" or index in returned else self._last_step.get(index, 0)
            has_data = _has_data(self._values[index])
            planned.append(
                PlannedTensor(self._tensors[index], *place, first, last, role, argument, has_data)
            )
        return sorted(planned, key=lambda tensor: (tensor.first, tensor.role != "input"))


def _operands(instruction: Instruction, arguments: list[tuple[int, ...]]) -> set[int]:
    """Return the arguments that are certainly inputs. A .pte says only that results come last."""
    if results := sum(node.argument is not None for node in instruction.nodes):
        return set().union(*arguments[:-results])
    if instruction.name.startswith(_STACK):
        return set().union(*arguments[1:])
    first = set(arguments[0]) if len(arguments) > 1 else set()
    if instruction.delegated or instruction.control:
        return first
    # A kernel's last argument repeats its results. An in-place kernel's result is also its first
    # argument.
    return first | set().union(*arguments).difference(*arguments[-1:])
