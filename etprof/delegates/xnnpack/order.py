"""Predicts the order in which XNNPACK runs a graph's nodes, which can differ from the blob's.

Two of its rewrites append Convert nodes to the graph:
- Where the CPU has no fp16 kernel for a node, that node and all after it compute in float32, and
  their fp16 inputs and outputs are converted (src/subgraph/rewrites/cvt_to_fp32.cc).
- A matrix product takes a dequantized operand with a zero point of 0 as integers, by a Convert
  that replaces the old one (`xnn_subgraph_rewrite_dequant_bmm`).

XNNPACK then sweeps the node list repeatedly, taking each node whose inputs are ready
(`xnn_subgraph_clean_up`). So a node that reads an appended Convert waits for the next sweep, and
other branches overtake it. A dump does not say which kernels the CPU lacks, so this module
simulates each possibility, and keeps those that explain the dump best.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from etprof.delegates.xnnpack import alignment, names
from etprof.records.program import DelegateNode

_MAX_SCHEDULES = 1000
_APPENDED = DelegateNode(names.APPENDED, None, overhead="convert")


class Step(NamedTuple):
    node: DelegateNode
    origin: int  # the node's index in the blob; an appended Convert has that of the node it serves


Choices = list[set[Step | None]]  # each kernel's candidate steps; None stands for "no step"


def match(kernels: Sequence[str], nodes: Sequence[DelegateNode]) -> Choices | None:
    """Return each kernel's candidate steps, or None if the kernels cannot come from this graph."""
    readings = []
    for schedule in _schedules(kernels, nodes):
        if found := alignment.align(kernels, [step.node for step in schedule]):
            readings.append((schedule, found))
    if not readings:
        return None

    least = min(found.cost for _, found in readings)
    choices: Choices = [set() for _ in kernels]
    for schedule, found in readings:
        if found.cost == least:
            for steps, indices in zip(choices, found.candidates):
                steps.update(None if index is None else schedule[index] for index in indices)

    stray = any(None in steps for name, steps in zip(kernels, choices) if names.is_convert(name))
    if stray or len(_requantized(kernels, nodes)) != sum(map(names.is_requantized, kernels)):
        # XNNPACK has appended nodes in some other way, so the order is unknown.
        certain = _certain_in_any_order(nodes)
        for steps in choices:
            if any(step and step.origin not in certain for step in steps):
                steps.add(None)
    return choices


def fits(kernels: Sequence[str], nodes: Sequence[DelegateNode]) -> bool:
    """Whether these can be this graph's kernels, in any order that XNNPACK may give it."""
    schedules = _schedules(kernels, nodes)
    return any(alignment.fits(kernels, [step.node for step in each]) for each in schedules)


def _schedules(kernels: Sequence[str], nodes: Sequence[DelegateNode]) -> Iterator[list[Step]]:
    """Yield each order that XNNPACK could have run, given the dump's number of Convert kernels."""
    converts = sum(map(names.is_convert, kernels))
    moved = _requantized(kernels, nodes)
    pending: list[set[str]] = [set()]
    seen: set[frozenset[str]] = set()
    while pending and len(seen) < _MAX_SCHEDULES:
        lacking = pending.pop(0)
        schedule, asked = _schedule(nodes, lacking, moved)
        decisive = frozenset(lacking & asked)
        if decisive in seen:
            continue
        seen.add(decisive)
        if len(schedule) - len(nodes) <= converts:
            yield schedule
        if converts:
            pending += [{*decisive, kind} for kind in sorted(asked - lacking)]


def _schedule(
    nodes: Sequence[DelegateNode], lacking: set[str], moved: set[int]
) -> tuple[list[Step], set[str]]:
    """Return the execution order on a CPU with no fp16 kernels for the node kinds in `lacking`.

    `moved` holds the Converts that XNNPACK moves to the end. The second result is the node kinds
    that needed an fp16 kernel.
    """
    sweeps: list[int] = []  # the sweep that takes each node
    kept: list[tuple[int, Step]] = []
    appended: list[tuple[int, Step]] = []
    ready: dict[int | None, int] = {}  # the sweep that writes each fp16 tensor
    widened: set[int | None] = set()  # the fp16 tensors that have become float32
    converted: set[int] = set()
    asked = set()
    for index, node in enumerate(nodes):
        waits = [sweeps[each] + 1 if each in moved else sweeps[each] for each in node.producers]
        widens = not widened.isdisjoint(node.half_inputs)
        if not widens and node.half_output is not None and node.kind not in names.ANY_TYPE:
            asked.add(node.kind)
            widens = node.kind in lacking
        narrow = [each for each in node.half_inputs if each not in widened] if widens else []
        sweep = max([0, *waits, *(ready.get(tensor, 0) + 1 for tensor in narrow)])

        sweeps.append(sweep)
        ready[node.half_output] = sweep
        (appended if index in moved else kept).append((sweep, Step(node, index)))
        if widens and node.half_output is not None:
            widened.add(node.half_output)
            if node.argument is not None:  # a delegate output must be converted back to fp16
                appended.append((sweep, Step(_APPENDED, index)))
        for tensor in narrow:
            if tensor not in converted:
                converted.add(tensor)
                appended.append((ready.get(tensor, 0), Step(_APPENDED, index)))
    return [step for _, step in sorted(kept + appended, key=lambda pair: pair[0])], asked


def _requantized(kernels: Sequence[str], nodes: Sequence[DelegateNode]) -> set[int]:
    """Return the dequantize nodes fused into matrix products, if the dump shows that all were."""
    operands = {
        node.producers[-1]
        for node in nodes
        if node.kind == "BatchMatrixMultiply" and node.producers
        if nodes[node.producers[-1]].overhead == "dequantize"
    }
    return operands if len(operands) == sum(map(names.is_requantized, kernels)) else set()


def _certain_in_any_order(nodes: Sequence[DelegateNode]) -> set[int]:
    """Return the nodes that can be identified whatever order XNNPACK runs them in.

    A matrix node qualifies if data dependencies fix its order relative to every other matrix node.
    Any other node qualifies if no other node can run as a kernel of the same name.
    """
    ancestors: list[set[int]] = []  # each node's ancestors that are matrix nodes
    matrix = {index for index, node in enumerate(nodes) if node.kind in names.MATRIX}
    for node in nodes:
        own = matrix.intersection(node.producers)
        ancestors.append(own.union(*(ancestors[each] for each in node.producers)))
    certain = set(matrix)
    for later in matrix:
        if unordered := {each for each in matrix if each < later} - ancestors[later]:
            certain -= {later, *unordered}

    uses = Counter(name for node in nodes for name in names.KERNELS.get(node.kind, ())[:1])
    for index, node in enumerate(nodes):
        same_named = sum(uses[name] for name in names.KERNELS.get(node.kind, ()))
        if index not in matrix and same_named == 1:
            certain.add(index)
    return certain
