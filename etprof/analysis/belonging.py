"""Checks that a dump, a program and an ETRecord are of one build. None of the files says so itself."""

import math
from collections import Counter, defaultdict

from etprof.analysis import operators
from etprof.delegates.xnnpack import alignment
from etprof.errors import EtprofError
from etprof.formats.etdump import DELEGATE, NATIVE, OPERATOR
from etprof.records.graph import GraphNode, Links, Lowering
from etprof.records.measurement import Trace
from etprof.records.program import PORTABLE, XNNPACK, Method

_MATRIX = {"convolution", "linear", "addmm", "mm", "bmm"}
_EDGE_OPS = {
    "Conv2d": {"convolution"},
    "DepthwiseConv2d": {"convolution"},
    "ConvTranspose2d": {"convolution"},
    "FullyConnected": {"linear", "addmm", "mm", "bmm"},
    "BatchMatrixMultiply": {"bmm"},
    "Softmax": {"softmax"},
    "Sigmoid": {"sigmoid", "silu"},
    "Tanh": {"tanh"},
    "Gelu": {"gelu"},
    "Subtract": {"sub"},
    "Add": {"add"},
    "Clamp": operators.CLAMPS,
}


def _refuse(first: str, second: str, evidence: str) -> EtprofError:
    cause = f"the {first} and the {second} do not belong together: {evidence}"
    return EtprofError(
        "Matching the files", cause, "pass files of one export, and the method= that was run"
    )


def check_dump(
    trace: Trace, method: Method | None, links: Links, control_flow: bool = False
) -> None:
    names = defaultdict(list)
    for event in trace.events:
        names[event.instruction].append(event.name)
    if method:
        expected = {index: each.backend for index, each in enumerate(method.instructions)}
        branches = any(each.name == "jump" for each in method.instructions)
        needed = {
            index
            for index, each in enumerate(method.instructions)
            if not (each.control or branches)
        }
    elif links.instructions:
        expected = {
            index: links.delegates.get(index, PORTABLE)
            for index in range(max(links.instructions) + 1)
        }
        expected |= dict.fromkeys(names.keys() - expected.keys(), PORTABLE) if control_flow else {}
        needed = set(links.delegates)
    else:
        return
    other = ".pte" if method else "ETRecord"
    if names and (missing := needed - names.keys()):
        raise _refuse("dump", other, f"the dump never runs instruction {min(missing)}")
    for index, found in names.items():
        if index not in expected:
            raise _refuse(
                "dump",
                other,
                f"the dump runs instruction {index}, and the {other} has {len(expected)}",
            )
        stated = method or index in links.instructions
        if stated and (OPERATOR if expected[index] != PORTABLE else DELEGATE) in found:
            raise _refuse("dump", other, f"only one of them has a delegate at instruction {index}")
        if not method:
            continue
        instruction, kernels = (
            method.instructions[index],
            [name for name in found if name != DELEGATE],
        )
        native = next(
            (name.removeprefix(NATIVE) for name in found if name.startswith(NATIVE)), None
        )
        if native and operators.short_name(f"aten::{native}") != operators.short_name(
            instruction.name
        ):
            raise _refuse(
                "dump",
                other,
                f"instruction {index} is {native} in one and {instruction.name} in the other",
            )
        if (
            instruction.backend == XNNPACK
            and kernels
            and not alignment.fits(kernels, instruction.nodes)
        ):
            raise _refuse(
                "dump",
                other,
                f"the kernels of instruction {index} are not those of its XNNPACK graph",
            )


def check_dump_against_record(trace: Trace, lowering: Lowering) -> None:
    """Without the .pte, the matrix operators of each XNNPACK delegate can still be counted."""
    nodes = _by_handle(lowering)
    links = Links({}, lowering.instructions, lowering.delegates)
    check_dump(
        trace, None, links, any(node.target.startswith("higher_order") for node in lowering.edge)
    )
    kernels = Counter(
        e.instruction
        for e in trace.events
        if alignment.is_heavy(e.name) and e.instruction in lowering.delegates
    )
    for index, count in kernels.items():
        held = {
            node.name
            for handle in lowering.instructions.get(index, ())
            for node in nodes[handle]
            if _matrix(node)
        }
        shared = Counter(
            handle for handles in lowering.instructions.values() for handle in set(handles)
        )
        split = any(
            shared[handle] > 1 and any(map(_matrix, nodes[handle]))
            for handle in lowering.instructions[index]
        )
        if lowering.delegates.get(index) == XNNPACK and len(held) != count and not split:
            evidence = f"instruction {index} has {count} matrix kernels in one and {len(held)} in the other"
            raise _refuse("dump", "ETRecord", evidence)
    integer = any(alignment.is_integer(event.name) for event in trace.events)
    quantized = {node.name for node in lowering.edge if operators.conversion(node.target)}
    if (
        kernels
        and integer
        != any(_matrix(node) and quantized.intersection(node.inputs[1:]) for node in lowering.edge)
        and integer != bool(quantized)
    ):
        raise _refuse("dump", "ETRecord", "only one of them is quantized")
    for event in trace.events:
        if event.name.startswith(NATIVE):
            _check_operator(
                f"aten::{event.name.removeprefix(NATIVE)}",
                event.instruction,
                lowering,
                nodes,
                "dump",
            )


def check_record(lowering: Lowering, method: Method) -> None:
    delegates = {
        index: each.backend for index, each in enumerate(method.instructions) if each.delegated
    }
    if any(
        each.name == "jump" for each in method.instructions
    ):  # the record leaves out what is inside a branch
        delegates = {
            index: backend for index, backend in delegates.items() if index in lowering.instructions
        }
    if delegates != lowering.delegates or max(lowering.instructions, default=-1) >= len(
        method.instructions
    ):
        raise _refuse(".pte", "ETRecord", "their instructions differ")
    nodes = _by_handle(lowering)
    static = not any(value.dynamic for value in method.inputs)
    inputs = Counter(node.shape or () for node in lowering.edge if node.target == "input")
    stated = Counter(value.shape for value in method.inputs if value.shape is not None)
    if static and inputs and stated - inputs:
        raise _refuse(
            ".pte",
            "ETRecord",
            f"the .pte takes {', '.join(map(str, method.inputs))}, and the ETRecord does not",
        )
    for index, instruction in enumerate(method.instructions):
        if not instruction.delegated:
            _check_operator(instruction.name, index, lowering, nodes, ".pte")
        if index not in delegates:
            continue
        handles = set(lowering.instructions.get(index, ()))
        for node in instruction.nodes:
            if node.handle is None or node.overhead:
                continue
            edge = nodes[node.handle]
            ops = {operators.short_name(each.target) for each in edge}
            sizes = {math.prod(each.shape or ()) for each in edge}
            wrong_op = (
                ops
                and node.kind in _EDGE_OPS
                and not ops & (_EDGE_OPS[node.kind] | operators.BATCH_NORMS)
            )
            wrong_size = (
                static
                and sizes
                and node.kind in alignment.HEAVY
                and node.elements not in sizes
                and _any_matrix(edge)
            )
            if node.handle not in handles or wrong_op or wrong_size:
                raise _refuse(
                    ".pte",
                    "ETRecord",
                    f"the .pte has a {node.kind} where the ETRecord has another operator or size",
                )
        if instruction.nodes:
            held = {node.handle for node in instruction.nodes}
            if any(
                handle not in held and len(nodes[handle]) == 1 and _matrix(nodes[handle][0])
                for handle in handles
            ):
                raise _refuse(
                    ".pte", "ETRecord", "the ETRecord has a matrix operator that the .pte lacks"
                )


def _check_operator(
    name: str, index: int, lowering: Lowering, nodes: dict[int, list[GraphNode]], other: str
) -> None:
    op = operators.short_name(name)
    ops = {
        operators.short_name(node.target)
        for handle in lowering.instructions.get(index, ())
        for node in nodes[handle]
    }
    # Later passes add copies, views and conversions under a neighbour's handle, so only real work must agree.
    if (
        ops
        and op not in ops
        and operators.category(op) not in ("data movement", "other", "creation")
    ):
        raise _refuse(
            other, "ETRecord", f"instruction {index} is {op} in one and {min(ops)} in the other"
        )


def _by_handle(lowering: Lowering) -> dict[int, list[GraphNode]]:
    nodes: dict[int, list[GraphNode]] = defaultdict(list)
    for node in lowering.edge:
        if node.handle is not None:
            nodes[node.handle].append(node)
    return nodes


def _matrix(node: GraphNode) -> bool:
    return operators.short_name(node.target) in _MATRIX


def _any_matrix(nodes: list[GraphNode]) -> bool:
    return any(map(_matrix, nodes))
