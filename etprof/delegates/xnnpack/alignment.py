"""Pairs XNNPACK's timed kernels with the nodes of its graph.

A kernel's event has only a name. The nodes are in execution order, but XNNPACK fuses some nodes
away and splits others. So this module finds the minimum-cost alignments of the two sequences, and
lists for each kernel every node that it matches in any of them. The caller trusts a match only if
all of those nodes belong to one layer.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from etprof.delegates.xnnpack import names
from etprof.delegates.xnnpack.names import KERNELS, MATRIX, MATRIX_FAMILIES, VANISHING
from etprof.records.program import DelegateNode

# Alignment costs. Known XNNPACK behaviour is free. Adding or dropping a matrix product is ruled
# out.
_FREE, _UNKNOWN_NAME, _UNEXPLAINED, _IMPOSSIBLE = 0, 1, 2, 1_000_000

State = tuple[int, int]  # how many kernels and nodes are consumed
Candidates = list[set[int | None]]  # each kernel's candidate nodes; None stands for "no node"


class Alignment(NamedTuple):
    cost: int  # 0 if known XNNPACK behaviour explains every kernel
    candidates: Candidates


def align(kernels: Sequence[str], nodes: Sequence[DelegateNode]) -> Alignment | None:
    """Return each kernel's candidate nodes, or None if the kernels cannot come from this graph."""
    if sum(map(names.is_matrix, kernels)) != sum(node.kind in MATRIX for node in nodes):
        return None
    families = [names.family(kernel) for kernel in kernels]
    goal = len(kernels), len(nodes)

    # Dijkstra's algorithm, keeping every cheapest path into each state.
    cost: dict[State, int] = {(0, 0): 0}
    arrivals: dict[State, list[tuple[State, int | None]]] = defaultdict(list)
    queue = [(0, (0, 0))]
    while queue:
        spent, state = heapq.heappop(queue)
        if spent > cost.get(goal, _IMPOSSIBLE):
            break
        if spent > cost[state]:
            continue
        for following, price, node in _moves(state, families, nodes):
            total = spent + price
            if total < cost.get(following, _IMPOSSIBLE):
                cost[following], arrivals[following] = total, []
                heapq.heappush(queue, (total, following))
            if total == cost.get(following):
                arrivals[following].append((state, node))
    if goal not in cost:
        return None

    # Walk all of those paths back from the goal.
    candidates: Candidates = [set() for _ in kernels]
    pending = [goal]
    while pending:
        state = pending.pop()
        for previous, node in arrivals.pop(state, ()):
            if previous[0] < state[0]:
                candidates[previous[0]].add(node)
            pending.append(previous)
    return Alignment(cost[goal], candidates)


def _moves(
    state: State, families: list[str], nodes: Sequence[DelegateNode]
) -> Iterator[tuple[State, int, int | None]]:
    """Yield each next state, its cost, and the node that the consumed kernel is matched to."""
    k, n = state
    kind = nodes[n].kind if n < len(nodes) else None
    if kind and kind not in MATRIX:  # the node has no kernel
        yield (k, n + 1), _FREE if kind in VANISHING else _UNEXPLAINED, None
    if k == len(families):
        return

    family = families[k]
    if kind:  # match the kernel to this node
        unknown = family not in names.FAMILIES or kind not in KERNELS
        if family in KERNELS.get(kind, ()):
            yield (k + 1, n + 1), _FREE, n
        elif unknown and kind not in MATRIX and family not in MATRIX_FAMILIES:
            yield (k + 1, n + 1), _UNKNOWN_NAME, n

    # The kernel is an extra one, which belongs to the next node, the previous node or no node.
    after_clamping_node = (
        n > 0 and nodes[n - 1].clamps and families[k - 1] in KERNELS.get(nodes[n - 1].kind, ())
    )
    if family == names.PACK and kind in MATRIX:
        yield (k + 1, n), _FREE, n
    elif family in KERNELS["Clamp"] and after_clamping_node:
        yield (k + 1, n), _FREE, n - 1
    elif family not in MATRIX_FAMILIES:
        yield (k + 1, n), _UNEXPLAINED, None


def fits(kernels: Sequence[str], nodes: Sequence[DelegateNode]) -> bool:
    """Return whether the kernels can come from this graph, allowing for a few XNNPACK rewrites."""
    found = align(kernels, nodes)
    if found is None:
        return False
    if any(map(names.is_integer, kernels)) != any(node.integer for node in nodes):
        return False

    used: set[int | None] = set()
    tables: set[int | None] = set()
    for kernel, choices in zip(kernels, found.candidates):
        used |= choices
        if names.family(kernel) == names.TABLE:
            tables |= choices
    # A lookup table stands for the whole run of elementwise nodes that it is in.
    runs = itertools.groupby(range(len(nodes)), lambda n: nodes[n].kind in names.ELEMENTWISE)
    for elementwise, indices in runs:
        run = set(indices)
        if elementwise and run & tables:
            used |= run
    unmatched_kernels = found.candidates.count({None})
    unmatched_nodes = sum(
        n not in used and node.kind not in VANISHING for n, node in enumerate(nodes)
    )
    return unmatched_kernels + unmatched_nodes <= len(nodes) // 10
