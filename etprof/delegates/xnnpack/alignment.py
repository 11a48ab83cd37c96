"""Pairs XNNPACK's timed kernels with the nodes of its graph.

A kernel's event has a name and nothing else. The nodes are given in running order, but XNNPACK
fuses some nodes away and splits others. So the two sequences are aligned at least cost, and a
kernel is given every node that it has in any cheapest alignment: the caller trusts it only where
they all belong to one layer.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from etprof.delegates.xnnpack import names
from etprof.delegates.xnnpack.names import KERNELS, MATRIX, MATRIX_FAMILIES, VANISHING
from etprof.records.program import DelegateNode

# Costs. Anything that XNNPACK is known to do is free; a matrix product never appears or vanishes.
_FREE, _UNKNOWN_NAME, _UNEXPLAINED, _IMPOSSIBLE = 0, 1, 2, 1_000_000

State = tuple[int, int]  # how many kernels and nodes are consumed
Candidates = list[set[int | None]]  # for each kernel, the nodes that it may be; None for no node


class Alignment(NamedTuple):
    cost: int  # 0 if XNNPACK's known ways explain everything
    candidates: Candidates


def align(kernels: Sequence[str], nodes: Sequence[DelegateNode]) -> Alignment | None:
    """The nodes that each kernel may be. None if the kernels cannot be this graph's."""
    if sum(map(names.is_matrix, kernels)) != sum(node.kind in MATRIX for node in nodes):
        return None
    families = [names.family(kernel) for kernel in kernels]
    goal = len(kernels), len(nodes)

    # Dijkstra's search, which keeps every cheapest way into each state.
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

    # Walk all of those ways back from the goal.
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
    """The next states, each with its cost and the node that the consumed kernel would be."""
    k, n = state
    kind = nodes[n].kind if n < len(nodes) else None
    if kind and kind not in MATRIX:  # the node has no kernel
        yield (k, n + 1), _FREE if kind in VANISHING else _UNEXPLAINED, None
    if k == len(families):
        return

    family = families[k]
    if kind:  # the kernel is the node's
        unknown = family not in names.FAMILIES or kind not in KERNELS
        if family in KERNELS.get(kind, ()):
            yield (k + 1, n + 1), _FREE, n
        elif unknown and kind not in MATRIX and family not in MATRIX_FAMILIES:
            yield (k + 1, n + 1), _UNKNOWN_NAME, n

    # The kernel is an extra one: of the next node, of the last, or of none.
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
    """Whether these can be this graph's kernels. XNNPACK's own rewrites may explain a few."""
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
    strays = found.candidates.count({None})
    silent = sum(n not in used and node.kind not in VANISHING for n, node in enumerate(nodes))
    return strays + silent <= len(nodes) // 10
