"""A .pte's methods, instructions and memory plan. Field positions follow schema/program.fbs."""

import json
import math
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from etprof.errors import EtprofError
from etprof.formats import ethos_u, files, xnnpack
from etprof.formats.flatbuffer import ELEMENT_BYTES, SCALAR_TYPES, Table
from etprof.records.program import XNNPACK, Instruction, Method, PlannedTensor, Program, Value

_BACKENDS = {"XnnpackBackend": XNNPACK, "EthosUBackend": "ethos-u"}
_VALUE_KINDS = dict(enumerate(("Null", "Int", "Bool", "Double", "Tensor", "String"), 1))
_TENSOR, _TENSOR_LISTS = 5, (10, 11)
_KERNEL, _DELEGATE, _MOVE, _JUMP = 1, 2, 3, 4
_MAX_RANK = 16  # the runtime's own limit
VIEW = "executorch_prim::et_view.default"
_STACK = "executorch_prim::et_copy_index"  # a loop fills its result with this, through the first argument


def backend_name(delegate_id: str) -> str:
    return _BACKENDS.get(delegate_id, delegate_id)


def read_all(path: files.FilePath) -> Program:
    file = files.expect(path, "pte")
    with files.reading(file):
        return _Reader(file, files.mapped(file)).program()


def read(path: files.FilePath, method: str | None = None, strict: bool = True) -> Program:
    """The program, with `method` first. The default is "forward", or the only method that computes anything.

    Unless `strict`, any method will do for a default.
    """
    program = read_all(path)
    names = [each.name for each in program.methods]
    working = [each.name for each in program.methods if each.instructions] or names
    wanted = method or (working[0] if len(working) == 1 or not (strict or "forward" in names) else "forward")
    if wanted not in names:
        raise EtprofError(
            "Choosing the method", f"{Path(path).name} has no method {wanted!r}", f"method= one of {names}"
        )
    return replace(program, methods=tuple(sorted(program.methods, key=lambda each: each.name != wanted)))


class _Reader:
    def __init__(self, file: Path, data: memoryview) -> None:
        retired = "export the model again with a current ExecuTorch"
        if data[4:8] != b"ET12":
            raise files.refusal(file, f"this runtime no longer loads its format, {bytes(data[4:8])!r}", retired)
        self.root = Table.at_offset(data)
        if len(self.root.tables(2)) > 1:
            cause = "this runtime no longer loads its format, a retired one that keeps weights in constant_buffer"
            raise files.refusal(file, cause, retired)
        extended = data[8:10] == b"eh"
        size, base = (int.from_bytes(data[at : at + 8], "little") * extended for at in (16, 24))
        spans = [(base + each.number(0, "Q"), each.number(1, "Q")) for each in self.root.tables(4)]
        needed = max([size, *(start + length for start, length in spans if length)])
        if needed > len(data):
            cause = f"it is cut short: it describes {needed:,} bytes, and there are {len(data):,}"
            raise files.refusal(file, cause, "copy or export it again")
        self.segments = [data[start : start + length] for start, length in spans]
        self.named = {each.text(0): each.number(1, "I") for each in self.root.tables(7)}
        self.blob_weights: dict[tuple[int, int], int] = {}
        self.needs_ptd = False

    def program(self) -> Program:
        methods = tuple(self._method(plan) for plan in self.root.tables(1))
        if not methods:
            raise ValueError("it holds no method")
        constants = self.root.optional(5)
        held = set(self.named.values())
        if constants and constants.span(1, 8)[1] and self.segments:  # with no offsets, its index means nothing
            held.add(constants.number(0, "I"))
        weights = sum(len(self.segments[index]) for index in held) + sum(self.blob_weights.values())
        return Program(len(self.root.data), weights, methods, self.needs_ptd)

    def _delegate(self, delegate: Table) -> Instruction:
        name, reference = delegate.text(0), delegate.table(1)
        key = in_segment, index = reference.number(0, "b"), reference.number(1, "I")
        blob = self.segments[index] if in_segment else self.root.tables(3)[index].raw(0)
        instruction = Instruction(name, backend_name(name))
        if instruction.backend == XNNPACK:
            nodes, keys, self.blob_weights[key] = xnnpack.read(blob)
            instruction = replace(instruction, nodes=nodes)
        elif instruction.backend == "ethos-u":
            self.blob_weights[key], scratch, keys = ethos_u.read(blob)
            instruction = replace(instruction, scratch_bytes=scratch)
        else:  # another backend's blob is opaque, and mostly weights
            self.blob_weights[key], keys = len(blob), set()
        self.needs_ptd |= not keys <= self.named.keys()
        return instruction

    def _method(self, plan: Table) -> Method:
        values = [(value.number(0, "B"), value.table(1)) for value in plan.tables(2)]
        operators = [".".join(filter(None, (each.text(0), each.text(1)))) for each in plan.tables(6)]
        delegates = [self._delegate(each) for each in plan.tables(7)]
        extras = (body.optional(9) for kind, body in values if kind == _TENSOR)
        self.needs_ptd |= any(extra and extra.number(2, "b") for extra in extras)

        steps: list[tuple[Instruction, tuple[int, ...]]] = []
        scratch: list[PlannedTensor] = []
        for entry in (entry for chain in plan.tables(5) for entry in chain.tables(2)):
            kind, body = entry.number(0, "B"), entry.table(1)
            if kind == _KERNEL:
                steps.append((Instruction(operators[body.number(0, "i")]), body.numbers(1, "i")))
            elif kind == _DELEGATE:
                for each in body.tables(2):
                    size, step = each.number(1, "Q"), len(steps)
                    value = Value("uint8", (size,), (0,))
                    scratch.append(PlannedTensor(value, size, *_address(each.table(0)), step, step, "scratch"))
                steps.append((delegates[body.number(0, "i")], body.numbers(1, "i")))
            elif kind == _MOVE:
                steps.append((Instruction("move"), (body.number(0, "i"), body.number(1, "i"))))
            else:
                steps.append((Instruction("jump" if kind == _JUMP else "free"), (body.number(0, "i"),)))
        inputs, outputs = plan.numbers(3, "i"), plan.numbers(4, "i")
        instructions, tensors = _follow_tensors(values, steps, inputs, outputs)
        takes, gives = (tuple(_value(*values[index]) for index in side) for side in (inputs, outputs))
        arena = sum(plan.numbers(8, "q")[1:])
        return Method(
            plan.text(0), takes, gives, instructions, (*tensors, *scratch), arena, _keywords(plan.optional(1))
        )


def _keywords(containers: Table | None) -> tuple[str, ...]:
    """The inputs' structure is torch's JSON for (args, kwargs). Old programs write "T2#1#1(T1#1($),D1#1('a':$))"."""
    text = containers.text(0) if containers else ""
    if not text.startswith("["):
        return tuple(re.findall(r"'([^']*)':", text.rpartition("),D")[2]))
    parts = json.loads(text)[1]["children_spec"]
    return tuple(map(str, json.loads(parts[1]["context"]))) if parts[1:] and parts[1]["type"] == "builtins.dict" else ()


def _value(kind: int, body: Table) -> Value:
    name = _VALUE_KINDS.get(kind, "List")
    if kind == _TENSOR:
        shape, order = body.numbers(2, "i"), body.numbers(3, "B")
        if len(shape) > _MAX_RANK or min(shape, default=0) < 0 or sorted(order) != list(range(len(shape))):
            raise ValueError("a tensor's shape is corrupt")
        return Value(SCALAR_TYPES[body.number(0, "b")][0], shape, order, bool(body.number(8, "b")))
    scalars = {"Int": ("q", int), "Bool": ("?", bool), "Double": ("d", float)}
    if name in scalars:
        code, convert = scalars[name]
        return Value(name, frozen=convert(body.number(0, code)))
    return Value(name, frozen=body.text(0) if name == "String" else None)


def _address(allocation: Table) -> tuple[int, int]:
    """Which memory, and where in it."""
    return allocation.number(0, "I"), allocation.number(1, "I") + (allocation.number(2, "I") << 32)


def _size(tensor: Table) -> int:
    value = _value(_TENSOR, tensor)
    return math.prod(value.shape or ()) * ELEMENT_BYTES[value.dtype]


def _operands(instruction: Instruction, arguments: list[tuple[int, ...]]) -> set[int]:
    """The values that are certainly no results. The .pte does not say which are, but results come last."""
    if instruction.nodes:
        return set().union(*arguments[: -sum(node.argument is not None for node in instruction.nodes)])
    if instruction.name.startswith(_STACK):
        return set().union(*arguments[1:])
    first: set[int] = set().union(*arguments[:-1][:1])
    if instruction.delegated or instruction.control:
        return first
    # A kernel's last argument repeats its results. That of an in-place kernel is also its first operand.
    return first | set().union(*arguments).difference(*arguments[-1:])


def _follow_tensors(
    values: list[tuple[int, Table]],
    steps: list[tuple[Instruction, tuple[int, ...]]],
    inputs: tuple[int, ...],
    outputs: tuple[int, ...],
) -> tuple[tuple[Instruction, ...], tuple[PlannedTensor, ...]]:
    """Who writes each tensor and who reads it last. A view keeps the tensor under it alive."""
    tensors = {index: body for index, (kind, body) in enumerate(values) if kind == _TENSOR}
    places = {i: (*_address(place), _size(body)) for i, body in tensors.items() if (place := body.optional(6))}
    state = {i for i, body in tensors.items() if body.number(5, "I") or ((extra := body.optional(9)) and extra.text(1))}
    state |= {arguments[0] for each, arguments in steps if each.name == "aten::copy_"}  # how a buffer is written back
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
        if instruction.name in (VIEW, "move"):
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

    end, returned, planned = max(len(steps) - 1, 0), {under.get(index, index) for index in outputs}, []
    for index, (memory, offset, size) in places.items():
        if not (index in last or index in inputs or index in returned):
            continue
        role = "state" if index in state else "input" if index in inputs else "activation"
        first, place_in_call = writer[index] if role == "activation" and index in writer else (0, None)
        final = end if role == "state" or index in returned else last.get(index, 0)
        role = "output" if role == "activation" and index in returned else role
        value = _value(_TENSOR, tensors[index])
        planned.append(PlannedTensor(value, size, memory, offset, first, final, role, place_in_call))
    return tuple(instructions), tuple(sorted(planned, key=lambda tensor: (tensor.first, tensor.role != "input")))
