"""Finds the model call behind each operator in a Vulkan blob's operator list (its "chain").

The delegate map does not help, because the serializer overwrites each debug handle with its own
counter. When etprof lowers a model, it adds the true handles to the map, under `key(node)`.

For programs lowered elsewhere, the chain is aligned with the edge graph that the backend was given.
Vulkan's passes keep the order within each operator family, so a family with the same count on both
sides is paired in order. A leftover operator is paired if exactly one node of its family has the
same inputs. If any pair contradicts the data flow, all pairs are discarded.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from etprof.delegates.partition import Partition
from etprof.delegates.vulkan.blob import op_of
from etprof.records.graph import EdgeNode
from etprof.records.program import DelegateNode

_VIEW = "view"
_FAMILIES = {
    **dict.fromkeys(["addmm", "mm"], "linear"),
    **dict.fromkeys(["view_copy", "squeeze_copy", "unsqueeze_copy"], _VIEW),
}


def key(node: int) -> str:
    return f"node {node}"


def stated_calls(partition: Partition, node: int) -> tuple[str, ...]:
    return partition.links.calls_of(partition.delegate_map.get(key(node), ()))


def node_calls(partition: Partition) -> list[str]:
    """Return the id of the model call behind each node, or "" where that is not certain."""
    chain = partition.instruction.nodes
    if key(0) not in partition.delegate_map:
        return align(chain, partition.edge_nodes)
    return [next(iter(stated_calls(partition, node)), "") for node in range(len(chain))]


def align(chain: Sequence[DelegateNode], edge: Sequence[EdgeNode]) -> list[str]:
    pairs = _pair_in_order(chain, edge)
    _pair_leftovers(chain, edge, pairs)
    if not _keeps_flow(chain, edge, pairs):
        return [""] * len(chain)
    return [edge[pairs[at]].call if at in pairs else "" for at in range(len(chain))]


def _family(name: str) -> str:
    op = op_of(name).removeprefix("q8ta_")
    if op.startswith("conv"):
        return "conv"
    return "linear" if "linear" in op.split("_") else _FAMILIES.get(op, op)


def _pair_in_order(chain: Sequence[DelegateNode], edge: Sequence[EdgeNode]) -> dict[int, int]:
    """Map chain indices to `edge` indices, for families with the same count on both sides."""
    ours, theirs = defaultdict(list), defaultdict(list)
    for at, link in enumerate(chain):
        if not link.overhead:
            ours[_family(link.kind)].append(at)
    for at, node in enumerate(edge):
        theirs[_family(node.target)].append(at)
    pairs: dict[int, int] = {}
    for family, places in ours.items():
        others = theirs[family]
        # Vulkan's passes both add and remove views, so equal counts of views prove nothing.
        if family == _VIEW or len(places) != len(others):
            continue
        if all(_same_size(chain[a], edge[b]) for a, b in zip(places, others)):
            pairs.update(zip(places, others))
    return pairs


def _same_size(link: DelegateNode, node: EdgeNode) -> bool:
    return node.shape is None or link.elements == math.prod(node.shape)


def _sources(producers: Sequence[Sequence[int]], pairs: dict[int, int]) -> list[frozenset[int]]:
    """For each node, return the `edge` indices paired with its nearest paired ancestors."""
    sources: list[frozenset[int]] = []
    for read in producers:
        above = [{pairs[each]} if each in pairs else sources[each] for each in read]
        sources.append(frozenset().union(*above))
    return sources


def _both_sources(
    chain: Sequence[DelegateNode], edge: Sequence[EdgeNode], pairs: dict[int, int]
) -> tuple[list[frozenset[int]], list[frozenset[int]]]:
    """Return `_sources` for the chain and for `edge`, both as indices into `edge`."""
    ours = _sources([link.producers for link in chain], pairs)
    return ours, _sources([node.producers for node in edge], {at: at for at in pairs.values()})


def _pair_leftovers(
    chain: Sequence[DelegateNode], edge: Sequence[EdgeNode], pairs: dict[int, int]
) -> None:
    ours, theirs = _both_sources(chain, edge, pairs)
    taken = set(pairs.values())
    links, nodes = defaultdict(list), defaultdict(list)
    for at, link in enumerate(chain):
        if at not in pairs and not link.overhead:
            links[_family(link.kind), ours[at]].append(at)
    for at, node in enumerate(edge):
        if at not in taken:
            nodes[_family(node.target), theirs[at]].append(at)
    for alike, (at, *others) in links.items():
        if not others and len(nodes[alike]) == 1 and _same_size(chain[at], edge[nodes[alike][0]]):
            pairs[at] = nodes[alike][0]


def _keeps_flow(
    chain: Sequence[DelegateNode], edge: Sequence[EdgeNode], pairs: dict[int, int]
) -> bool:
    """Check the pairs against the data flow: a pass may drop an operand, but never adds one."""
    ours, theirs = _both_sources(chain, edge, pairs)
    return all(ours[at] <= theirs[place] for at, place in pairs.items())
