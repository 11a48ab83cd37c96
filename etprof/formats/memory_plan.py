"""A .pte method's values, and the life of each planned tensor. Field positions follow schema/program.fbs."""

import math
from collections import Counter
from dataclasses import replace

from etprof.formats.flatbuffer import ELEMENT_BYTES, SCALAR_TYPES, Table
from etprof.records.program import Instruction, PlannedTensor, Value

_VALUE_KINDS = dict(enumerate(("Null", "Int", "Bool", "Double", "Tensor", "String"), 1))
TENSOR, _TENSOR_LISTS = 5, (10, 11)
_MAX_RANK = 16  # the runtime's own limit
_VIEW = "executorch_prim::et_view.default"
_STACK = "executorch_prim::et_copy_index"  # a loop fills its result with this, through the first argument


def read_value(kind: int, body: Table) -> Value:
    name = _VALUE_KINDS.get(kind, "List")
    if kind == TENSOR:
        shape, order = body.numbers(2, "i"), body.numbers(3, "B")
        if (
            len(shape) > _MAX_RANK
            or min(shape, default=0) < 0
            or sorted(order) != list(range(len(shape)))
        ):
            raise ValueError("a tensor's shape is corrupt")
        return Value(SCALAR_TYPES[body.number(0, "b")][0], shape, order, bool(body.number(8, "b")))
    scalars = {"Int": ("q", int), "Bool": ("?", bool), "Double": ("d", float)}
    if name in scalars:
        code, convert = scalars[name]
        return Value(name, frozen=convert(body.number(0, code)))
    return Value(name, frozen=body.text(0) if name == "String" else None)


def scratch(buffer: Table, step: int) -> PlannedTensor:
    """Planned bytes that a delegate uses during one call."""
    size = buffer.number(1, "Q")
    return PlannedTensor(
        Value("uint8", (size,), (0,)), size, *_address(buffer.table(0)), step, step, "scratch"
    )


def _address(allocation: Table) -> tuple[int, int]:
    """Which memory, and where in it."""
    return allocation.number(0, "I"), allocation.number(1, "I") + (allocation.number(2, "I") << 32)


def _size(tensor: Table) -> int:
    value = read_value(TENSOR, tensor)
    return math.prod(value.shape or ()) * ELEMENT_BYTES[value.dtype]


def _operands(instruction: Instruction, arguments: list[tuple[int, ...]]) -> set[int]:
    """The values that are certainly no results. The .pte does not say which are, but results come last."""
    if instruction.nodes:
        return set().union(
            *arguments[: -sum(node.argument is not None for node in instruction.nodes)]
        )
    if instruction.name.startswith(_STACK):
        return set().union(*arguments[1:])
    first: set[int] = set().union(*arguments[:-1][:1])
    if instruction.delegated or instruction.control:
        return first
    # A kernel's last argument repeats its results. That of an in-place kernel is also its first operand.
    return first | set().union(*arguments).difference(*arguments[-1:])


def follow_tensors(
    values: list[tuple[int, Table]],
    steps: list[tuple[Instruction, tuple[int, ...]]],
    inputs: tuple[int, ...],
    outputs: tuple[int, ...],
) -> tuple[tuple[Instruction, ...], tuple[PlannedTensor, ...]]:
    """Who writes each tensor and who reads it last. A view keeps the tensor under it alive."""
    tensors = {index: body for index, (kind, body) in enumerate(values) if kind == TENSOR}
    places = {
        i: (*_address(place), _size(body))
        for i, body in tensors.items()
        if (place := body.optional(6))
    }
    state = {
        i
        for i, body in tensors.items()
        if body.number(5, "I") or ((extra := body.optional(9)) and extra.text(1))
    }
    state |= {
        arguments[0] for each, arguments in steps if each.name == "aten::copy_"
    }  # how a buffer is written back
    state -= set(inputs)
    uses = Counter(argument for _, arguments in steps for argument in set(arguments))
    known = state | set(inputs)
    holder = {places[index]: index for index in known if index in places}
    writer: dict[int, tuple[int, int]] = {}
    last: dict[int, int] = {}
    under: dict[int, int] = {}

    def members(argument: int) -> tuple[int, ...]:
        kind, body = values[argument]
        return body.numbers(0, "i") if kind in _TENSOR_LISTS else (argument,)

    instructions = []
    for step, (instruction, arguments) in enumerate(steps):
        writes, reads, groups = [], [], list(map(members, arguments))
        operands = _operands(instruction, groups)
        for index in operands - known:
            # A view of a static shape has no instruction: it is only a second tensor in the same place.
            if index in places and (base := holder.get(places[index])) is not None:
                known.add(index)
                under[index] = under.get(base, base)
                if base in writer:
                    writer[index] = writer[base]
        if instruction.name in (_VIEW, "move"):
            under[arguments[-1]] = under.get(arguments[0], arguments[0])
        for position, group in enumerate(groups):
            for index in filter(tensors.__contains__, group):
                last[under.get(index, index)] = step
                if index in known:
                    reads += [writer[index]] if index in writer and writer[index][0] != step else []
                    continue
                known.add(index)
                # An operand that nothing has written is a buffer, or else the scratch of this one kernel.
                scratch = index in operands and uses[index] <= 1 and index != arguments[-1]
                if index in places and not scratch:
                    holder[places[index]] = index
                if index in operands and not scratch:
                    state.add(index)
                else:
                    writer[index] = step, position
                    writes.append(position)
        instructions.append(replace(instruction, writes=tuple(writes), reads=tuple(reads)))

    end, returned, planned = (
        max(len(steps) - 1, 0),
        {under.get(index, index) for index in outputs},
        [],
    )
    for index, (memory, offset, size) in places.items():
        if not (index in last or index in inputs or index in returned):
            continue
        role = "state" if index in state else "input" if index in inputs else "activation"
        first, place_in_call = (
            writer[index] if role == "activation" and index in writer else (0, None)
        )
        final = end if role == "state" or index in returned else last.get(index, 0)
        role = "output" if role == "activation" and index in returned else role
        value = read_value(TENSOR, tensors[index])
        planned.append(
            PlannedTensor(value, size, memory, offset, first, final, role, place_in_call)
        )
    return tuple(instructions), tuple(
        sorted(planned, key=lambda tensor: (tensor.first, tensor.role != "input"))
    )
