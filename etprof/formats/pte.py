"""A .pte's methods, delegates and instructions. Field positions follow schema/program.fbs."""

import json
import re
from dataclasses import replace
from pathlib import Path

from etprof.delegates.ethos_u import blob as ethos_u
from etprof.delegates.xnnpack import blob as xnnpack
from etprof.errors import EtprofError
from etprof.formats import files, memory_plan
from etprof.formats.flatbuffer import Table
from etprof.records.program import XNNPACK, Instruction, Method, PlannedTensor, Program

_BACKENDS = {"XnnpackBackend": XNNPACK, "EthosUBackend": "ethos-u"}
_KERNEL, _DELEGATE, _MOVE, _JUMP = 1, 2, 3, 4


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
    wanted = method or (
        working[0] if len(working) == 1 or not (strict or "forward" in names) else "forward"
    )
    if wanted not in names:
        raise EtprofError(
            "Choosing the method",
            f"{Path(path).name} has no method {wanted!r}",
            f"method= one of {names}",
        )
    return replace(
        program, methods=tuple(sorted(program.methods, key=lambda each: each.name != wanted))
    )


class _Reader:
    def __init__(self, file: Path, data: memoryview) -> None:
        retired = "export the model again with a current ExecuTorch"
        if data[4:8] != b"ET12":
            raise files.refusal(
                file, f"this runtime no longer loads its format, {bytes(data[4:8])!r}", retired
            )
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
        if (
            constants and constants.span(1, 8)[1] and self.segments
        ):  # with no offsets, its index means nothing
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
        operators = [
            ".".join(filter(None, (each.text(0), each.text(1)))) for each in plan.tables(6)
        ]
        delegates = [self._delegate(each) for each in plan.tables(7)]
        extras = (body.optional(9) for kind, body in values if kind == memory_plan.TENSOR)
        self.needs_ptd |= any(extra and extra.number(2, "b") for extra in extras)

        steps: list[tuple[Instruction, tuple[int, ...]]] = []
        scratch: list[PlannedTensor] = []
        for entry in (entry for chain in plan.tables(5) for entry in chain.tables(2)):
            kind, body = entry.number(0, "B"), entry.table(1)
            if kind == _KERNEL:
                steps.append((Instruction(operators[body.number(0, "i")]), body.numbers(1, "i")))
            elif kind == _DELEGATE:
                scratch += [memory_plan.scratch(each, len(steps)) for each in body.tables(2)]
                steps.append((delegates[body.number(0, "i")], body.numbers(1, "i")))
            elif kind == _MOVE:
                steps.append((Instruction("move"), (body.number(0, "i"), body.number(1, "i"))))
            else:
                steps.append(
                    (Instruction("jump" if kind == _JUMP else "free"), (body.number(0, "i"),))
                )
        inputs, outputs = plan.numbers(3, "i"), plan.numbers(4, "i")
        instructions, tensors = memory_plan.follow_tensors(values, steps, inputs, outputs)
        takes, gives = (
            tuple(memory_plan.read_value(*values[index]) for index in side)
            for side in (inputs, outputs)
        )
        arena = sum(plan.numbers(8, "q")[1:])
        return Method(
            plan.text(0),
            takes,
            gives,
            instructions,
            (*tensors, *scratch),
            arena,
            _keywords(plan.optional(1)),
        )


def _keywords(containers: Table | None) -> tuple[str, ...]:
    """The inputs' structure is torch's JSON for (args, kwargs). Old programs write "T2#1#1(T1#1($),D1#1('a':$))"."""
    text = containers.text(0) if containers else ""
    if not text.startswith("["):
        return tuple(re.findall(r"'([^']*)':", text.rpartition("),D")[2]))
    parts = json.loads(text)[1]["children_spec"]
    return (
        tuple(map(str, json.loads(parts[1]["context"])))
        if parts[1:] and parts[1]["type"] == "builtins.dict"
        else ()
    )
