"""Reads a .pte's methods, delegates and instructions. Field positions follow schema/program.fbs."""

import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etprof.formats import files, memory_plan
from etprof.formats.flatbuffer import ELEMENT_BYTES, Table
from etprof.records.program import Instruction, Method, PlannedTensor, Program

if TYPE_CHECKING:
    from etprof.delegates.reader import DelegateReader

ReaderFor = Callable[[str], "DelegateReader"]

_KERNEL, _DELEGATE, _MOVE, _JUMP = 1, 2, 3, 4
# This prefix plus a method's name is a constant method, which returns the index of the first output
# that is a trained parameter.
_PARAMETERS_INDEX = "__et_training_parameters_index_"
_EXPORT_AGAIN = "export the model again with a current ExecuTorch"


def read(path: files.FilePath, reader_for: ReaderFor) -> Program:
    """Read the program. `reader_for` maps a delegate id to the reader that parses its blob."""
    file = files.expect(path, "pte")
    with files.reading(file):
        return _ProgramFile(file, reader_for).program()


class _ProgramFile:
    def __init__(self, file: Path, reader_for: ReaderFor) -> None:
        data = files.mapped(file)
        retired = "this runtime no longer loads its format, "
        if data[4:8] != b"ET12":
            raise files.refusal(file, retired + repr(bytes(data[4:8])), _EXPORT_AGAIN)
        self.root = Table.at_offset(data)
        if len(self.root.tables(2)) > 1:
            cause = retired + "a retired one that keeps weights in constant_buffer"
            raise files.refusal(file, cause, _EXPORT_AGAIN)

        size = base = 0
        if data[8:10] == b"eh":  # an extended header, which says where the segments start
            size = int.from_bytes(data[16:24], "little")
            base = int.from_bytes(data[24:32], "little")
        spans = [(base + each.number(0, "Q"), each.number(1, "Q")) for each in self.root.tables(4)]
        needed = max([size, *(start + length for start, length in spans if length)])
        if needed > len(data):
            cause = f"it is cut short: it describes {needed:,} bytes, and there are {len(data):,}"
            raise files.refusal(file, cause, "copy or export it again")

        self.reader_for = reader_for
        self.segments = [data[start : start + length] for start, length in spans]
        self.named_segments = {each.text(0): each.number(1, "I") for each in self.root.tables(7)}
        # keyed by location, since methods can share a blob
        self.blob_weights: dict[tuple[int, int], int] = {}
        self.needs_ptd = False

    def program(self) -> Program:
        methods = tuple(self._method(plan) for plan in self.root.tables(1))
        if not methods:
            raise ValueError("it holds no method")
        held = set(self.named_segments.values())
        constants = self.root.optional(5)
        # With no offsets, the index of the constants' segment means nothing.
        if constants and constants.numbers(1, "Q") and self.segments:
            held.add(constants.number(0, "I"))
        weights = sum(len(self.segments[index]) for index in held) + sum(self.blob_weights.values())
        weights += self._trained_weight_bytes(methods)
        return Program(len(self.root.data), weights, methods, self.needs_ptd)

    def _trained_weight_bytes(self, methods: tuple[Method, ...]) -> int:
        """Return the size of a training program's parameters, which are its last outputs.

        They are mutable, so they lie in one segment with the initial values of state.
        """
        stated = {method.name: method.outputs for method in methods}
        sizes = {}  # keyed by location in the segment, which equal tensors share
        for plan in self.root.tables(1):
            returned = stated.get(_PARAMETERS_INDEX + plan.text(0))
            first_parameter = returned[0].frozen if returned else None
            if not isinstance(first_parameter, int):
                continue
            values = plan.tables(2)
            for index in plan.numbers(4, "i")[first_parameter:]:
                if not memory_plan.is_external(values[index]):
                    tensor = memory_plan.read_value(values[index])
                    place = values[index].table(1).number(5, "I")
                    sizes[place] = math.prod(tensor.shape or ()) * ELEMENT_BYTES[tensor.dtype]
        return sum(sizes.values())

    def _delegate(self, delegate: Table) -> Instruction:
        name, reference = delegate.text(0), delegate.table(1)
        in_segment, index = reference.number(0, "b"), reference.number(1, "I")
        data = self.segments[index] if in_segment else self.root.tables(3)[index].raw(0)
        reader = self.reader_for(name)
        blob = reader.read_blob(data)
        self.blob_weights[in_segment, index] = blob.weight_bytes
        self.needs_ptd |= any(key not in self.named_segments for key in blob.keys)
        return Instruction(name, reader.backend, blob.nodes, blob.scratch_bytes)

    def _method(self, plan: Table) -> Method:
        values = plan.tables(2)
        operators = [f"{each.text(0)}.{each.text(1)}".rstrip(".") for each in plan.tables(6)]
        delegates = [self._delegate(each) for each in plan.tables(7)]
        self.needs_ptd |= any(map(memory_plan.is_external, values))

        steps: list[memory_plan.Step] = []
        scratch: list[PlannedTensor] = []
        entries = [entry for chain in plan.tables(5) for entry in chain.tables(2)]
        for entry in entries:
            kind, body = entry.number(0, "B"), entry.table(1)
            first = body.number(0, "i")
            if kind == _KERNEL:
                steps.append((Instruction(operators[first]), body.numbers(1, "i")))
            elif kind == _DELEGATE:
                scratch += [memory_plan.scratch(each, len(steps)) for each in body.tables(2)]
                steps.append((delegates[first], body.numbers(1, "i")))
            elif kind == _MOVE:
                steps.append((Instruction("move"), (first, body.number(1, "i"))))
            else:
                steps.append((Instruction("jump" if kind == _JUMP else "free"), (first,)))

        inputs, outputs = plan.numbers(3, "i"), plan.numbers(4, "i")
        flow = memory_plan.Flow(values, steps, inputs)
        return Method(
            name=plan.text(0),
            inputs=tuple(memory_plan.read_value(values[index]) for index in inputs),
            outputs=tuple(memory_plan.read_value(values[index]) for index in outputs),
            instructions=flow.instructions,
            tensors=(*flow.planned_tensors(outputs), *scratch),
            arena_bytes=sum(plan.numbers(8, "q")[1:]),
            keywords=_keywords(plan.optional(1)),
            input_names=_input_names(plan.optional(1)),
            output_names=_output_names(plan.optional(1)),
        )


def _keywords(containers: Table | None) -> tuple[str, ...]:
    """Return the keyword argument names from the input spec, torch's JSON for (args, kwargs)."""
    text = containers.text(0) if containers else ""
    if not text.startswith("["):  # old programs write "T2#1#1(T1#1($),D1#1('a':$))"
        return tuple(re.findall(r"'([^']*)':", text.rpartition("),D")[2]))
    parts = json.loads(text)[1]["children_spec"]
    if len(parts) < 2 or parts[1]["type"] != "builtins.dict":
        return ()
    return tuple(map(str, json.loads(parts[1]["context"])))


def _input_names(containers: Table | None) -> tuple[str, ...]:
    """Name each input by its keyword. A .pte does not record the names of positional inputs."""
    spec = _read_spec(containers, 0)
    parts = spec["children_spec"] if spec else []
    if len(parts) != 2 or parts[1]["type"] != "builtins.dict":
        return ()
    args, kwargs = parts
    return ("",) * len(_leaf_names(args)) + tuple(_leaf_names(kwargs))


def _output_names(containers: Table | None) -> tuple[str, ...]:
    spec = _read_spec(containers, 1)
    return tuple(_leaf_names(spec)) if spec else ()


def _read_spec(containers: Table | None, field: int) -> dict[str, Any] | None:
    """Parse torch's JSON for how the inputs or outputs are nested. Old programs have none."""
    text = containers.text(field) if containers else ""
    return json.loads(text)[1] if text.startswith("[") else None


def _leaf_names(spec: dict[str, Any]) -> list[str]:
    """Name each leaf by its path, such as "logits" or "boxes.1". A lone leaf has no name."""
    if spec["type"] is None:
        return [""]
    children = spec["children_spec"]
    names = []
    for key, child in zip(_keys(spec["context"], len(children)), children):
        names += [f"{key}.{rest}" if rest else str(key) for rest in _leaf_names(child)]
    return names


def _keys(context: Any, count: int) -> list[Any]:
    """A mapping's context is a JSON list of its keys. Other containers are numbered."""
    try:
        keys = json.loads(context)
    except (TypeError, ValueError):
        keys = None
    is_list = isinstance(keys, list) and len(keys) == count
    if is_list and all(isinstance(key, str | int) for key in keys):
        return keys
    return list(range(count))
