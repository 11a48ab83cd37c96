"""Checks that an ETDump, a .pte and an ETRecord come from the same export.

The files carry no shared id, so their contents are compared.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NoReturn

from etprof.analysis import operators
from etprof.analysis.attribution.partitions import ByHandle, nodes_by_handle
from etprof.delegates import reader_for
from etprof.errors import EtprofError
from etprof.formats.etdump import DELEGATE, NATIVE, OPERATOR
from etprof.records.graph import GraphNode, Links, Lowering
from etprof.records.measurement import Trace
from etprof.records.program import Instruction, Method

_MATRIX = {"convolution", "linear", "addmm", "mm", "bmm"}


def check_dump(trace: Trace, method: Method | None, links: Links) -> None:
    """Check a dump against its program or, without the program, against the ETRecord's maps."""
    names = _names(trace)
    if method and names:
        _check_dump_against_method(names, method)
    elif links.instructions and names:
        _check_dump_against_maps(names, links, branches=False)


def check_dump_against_record(trace: Trace, lowering: Lowering) -> None:
    """Check what can be compared without the .pte: operators, and delegates' matrix kernels."""
    names, nodes = _names(trace), nodes_by_handle(lowering.edge)
    if lowering.instructions and names:
        branches = any(node.target.startswith("higher_order") for node in lowering.edge)
        _check_dump_against_maps(names, lowering, branches)
    _check_matrix_kernels(names, lowering, nodes)
    for index, found in names.items():
        if op := _native_operator(found):
            _check_operator(op, index, lowering, nodes, "dump")


def check_record(lowering: Lowering, method: Method) -> None:
    """Check an ETRecord against its program."""
    delegates = {i: each.name for i, each in enumerate(method.instructions) if each.delegated}
    if method.branches:  # the record leaves out what is inside a branch
        delegates = {i: name for i, name in delegates.items() if i in lowering.instructions}
    too_long = any(index >= len(method.instructions) for index in lowering.instructions)
    if delegates != lowering.delegates or too_long:
        _refuse(".pte", "ETRecord", "their instructions differ")

    static = not any(value.dynamic for value in method.inputs)
    recorded = Counter(node.shape or () for node in lowering.edge if node.target == "input")
    taken = Counter(value.shape for value in method.inputs if value.shape is not None)
    if static and recorded and taken - recorded:
        inputs = ", ".join(map(str, method.inputs))
        _refuse(".pte", "ETRecord", f"the .pte takes {inputs}, and the ETRecord does not")

    nodes = nodes_by_handle(lowering.edge)
    for index, instruction in enumerate(method.instructions):
        if not instruction.delegated:
            _check_operator(operators.short_name(instruction.name), index, lowering, nodes, ".pte")
        elif index in delegates and instruction.nodes:
            reader = reader_for(instruction.backend)
            if not reader.fits_map(lowering.delegate_events.get(index, {}), instruction):
                _refuse(".pte", "ETRecord", f"their {reader.title} graphs differ")
            if any(node.handle is not None for node in instruction.nodes) or reader.edge_ops:
                _check_blob(instruction, set(lowering.instructions.get(index, ())), nodes, static)


def _refuse(first: str, second: str, evidence: str) -> NoReturn:
    cause = f"the {first} and the {second} do not belong together: {evidence}"
    advice = "pass files of one export, and the method= that was run"
    raise EtprofError("Matching the files", cause, advice)


def _check_dump_against_method(names: dict[int, list[str]], method: Method) -> None:
    needed = {index for index, each in enumerate(method.instructions) if not each.control}
    delegated = {index: each.delegated for index, each in enumerate(method.instructions)}
    _check_instructions(names, delegated, set() if method.branches else needed, ".pte")
    for index, found in names.items():
        instruction, op = method.instructions[index], _native_operator(found)
        if op and op != operators.short_name(instruction.name):
            evidence = f"instruction {index} is {op} in one and {instruction.name} in the other"
            _refuse("dump", ".pte", evidence)
        reader = reader_for(instruction.backend)
        kernels = [name for name in found if name != DELEGATE]
        if kernels and not reader.fits(kernels, instruction):
            graph = f"its {reader.title} graph"
            _refuse("dump", ".pte", f"the kernels of instruction {index} are not those of {graph}")


def _check_dump_against_maps(
    names: dict[int, list[str]], maps: Links | Lowering, branches: bool
) -> None:
    """The ETRecord's maps omit instructions with no debug handle, such as those inside a branch."""
    delegated: dict[int, bool | None] = dict.fromkeys(range(max(maps.instructions) + 1))
    if branches:
        delegated |= dict.fromkeys(names)
    delegated |= {index: index in maps.delegates for index in maps.instructions}
    needed = maps.delegates if branches else maps.instructions
    _check_instructions(names, delegated, set(needed), "ETRecord")


def _check_instructions(
    names: dict[int, list[str]], delegated: Mapping[int, bool | None], needed: set[int], other: str
) -> None:
    """Check that the dump runs every `needed` instruction, and that the delegate calls line up."""
    if missing := needed - names.keys():
        _refuse("dump", other, f"the dump never runs instruction {min(missing)}")
    for index, found in names.items():
        if index not in delegated:
            evidence = f"the dump runs instruction {index}, and the {other} has {len(delegated)}"
            _refuse("dump", other, evidence)
        wrong_call = OPERATOR if delegated[index] else DELEGATE
        if delegated[index] is not None and wrong_call in found:
            _refuse("dump", other, f"only one of them has a delegate at instruction {index}")


def _check_matrix_kernels(names: dict[int, list[str]], lowering: Lowering, nodes: ByHandle) -> None:
    """Check that each matrix operator has a kernel, and that both files agree on quantization."""
    instruction_counts: Counter[int | None] = Counter(
        handle for each in lowering.instructions.values() for handle in set(each)
    )
    integer: list[bool] = []
    for index, delegate_id in lowering.delegates.items():
        reader = reader_for(delegate_id)
        kernels = [name for name in names.get(index, ()) if reader.is_matrix(name)]
        integer += map(reader.is_integer, kernels)
        handles = set(lowering.instructions.get(index, ()))
        matrix_nodes = [node for handle in handles for node in nodes[handle] if _is_matrix(node)]
        is_split = any(instruction_counts[node.handle] > 1 for node in matrix_nodes)
        if kernels and len(kernels) != len(matrix_nodes) and not is_split:
            counts = f"{len(kernels)} matrix kernels in one and {len(matrix_nodes)} in the other"
            _refuse("dump", "ETRecord", f"instruction {index} has {counts}")

    conversions = {node.name for node in lowering.edge if operators.conversion(node.target)}
    quantized_weights = any(
        _is_matrix(node) and conversions.intersection(node.inputs[1:]) for node in lowering.edge
    )
    if integer and any(integer) not in (quantized_weights, bool(conversions)):
        _refuse("dump", "ETRecord", "only one of them is quantized")


def _check_blob(instruction: Instruction, handles: set[int], nodes: ByHandle, static: bool) -> None:
    """Check each node of a delegate's blob against the ETRecord's node with the same handle."""
    edge_ops = reader_for(instruction.backend).edge_ops
    for node in instruction.nodes:
        if node.handle is None or node.overhead:
            continue
        ops = {operators.short_name(each.target) for each in nodes[node.handle]}
        sizes = {math.prod(each.shape or ()) for each in nodes[node.handle]}
        expected = edge_ops.get(node.kind, set())
        wrong_op = ops and expected and not ops & (expected | operators.BATCH_NORMS)
        wrong_size = static and ops & _MATRIX and expected & _MATRIX and node.elements not in sizes
        if node.handle not in handles or wrong_op or wrong_size:
            evidence = f"the .pte has a {node.kind} where the ETRecord has another operator or size"
            _refuse(".pte", "ETRecord", evidence)
    for handle in handles - {node.handle for node in instruction.nodes}:
        if len(nodes[handle]) == 1 and _is_matrix(nodes[handle][0]):
            _refuse(".pte", "ETRecord", "the ETRecord has a matrix operator that the .pte lacks")


def _check_operator(op: str, index: int, lowering: Lowering, nodes: ByHandle, other: str) -> None:
    # Later passes add copies, views and conversions that reuse a neighbouring node's debug handle.
    if operators.category(op) in ("data movement", "other", "creation"):
        return
    handles = lowering.instructions.get(index, ())
    ops = {operators.short_name(node.target) for handle in handles for node in nodes[handle]}
    if ops and op not in ops:
        evidence = f"instruction {index} is {op} in one and {min(ops)} in the other"
        _refuse(other, "ETRecord", evidence)


def _names(trace: Trace) -> dict[int, list[str]]:
    """Return the event names of each instruction."""
    names = defaultdict(list)
    for event in trace.events:
        names[event.instruction].append(event.name)
    return names


def _native_operator(names: list[str]) -> str:
    """Return the operator that is named in an instruction's events, or "" if there is none."""
    native = next((name for name in names if name.startswith(NATIVE)), "")
    return operators.short_name(native.replace(NATIVE, "aten::"))


def _is_matrix(node: GraphNode) -> bool:
    return operators.short_name(node.target) in _MATRIX
