"""Pairs XNNPACK's timed kernels with the nodes of its graph.

A kernel's event has a name and nothing else. Kernels run in the order of the nodes, but XNNPACK fuses some nodes
away and splits others. So the two sequences are aligned at least cost, and a kernel is given every node that it
has in any cheapest alignment: the caller trusts it only where they all belong to one layer.
"""

import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from etprof.records.program import DelegateNode

_COPY = ("copy", "static reshape")
_CONCATENATE = ("concatenate", "copy")
_CONVOLUTION = ("convolution", "fully connected")  # a 1x1 convolution runs as a matrix product
_TABLE = (
    "invalid unary op"  # a lookup table, which stands for a run of elementwise nodes on 8-bit data
)
_PACK = "pack lh"  # on CPUs with SME, it can come before a matrix kernel to rearrange that kernel's input
_UNARY = {
    "Sigmoid": "sigmoid", "Clamp": "clamp", "Floor": "floor", "SquareRoot": "square root", "Ceiling": "ceiling",
    "Hardswish": "hardswish", "LeakyReLU": "leakyrelu", "Negate": "negate", "Square": "square", "ELU": "elu",
    "Abs": "abs", "ReciprocalSquareRoot": "reciprocal square root", "Log": "log", "Gelu": "gelu", "Tanh": "tanh",
    "Exp": "exp", "Sin": "sine", "Cos": "cosine", "ApproxGelu": "approxgelu",
}  # fmt: skip
KERNELS: dict[str, tuple[str, ...]] = {
    **{kind: (name, _TABLE, "unary elementwise") for kind, name in _UNARY.items()},
    **{f"Concatenate{count}": _CONCATENATE for count in range(2, 6)},
    "Add": ("add",),
    "Subtract": ("subtract",),
    "Multiply": ("multiply", "square"),
    "Div": ("divide", "multiply"),
    "Minimum": ("minimum", "clamp"),
    "Maximum": ("maximum", "clamp"),
    "PReLU": ("prelu",),
    "FullyConnected": ("fully connected", "dynamic fully connected"),
    "Conv2d": _CONVOLUTION,
    "DepthwiseConv2d": _CONVOLUTION,
    "ConvTranspose2d": ("deconvolution",),
    "BatchMatrixMultiply": ("batch matrix multiply", "fully connected"),
    "ScaledDotProductAttention": ("scaled dot-product attention",),
    "Softmax": ("softmax",),
    "StaticTranspose": ("transpose", *_COPY),
    "StaticReshape": _COPY,
    "Copy": _COPY,
    "StaticSlice": ("slice", "static slice", *_COPY),
    "StaticConstantPad": ("constant pad",),
    "StaticResizeBilinear2D": ("resize bilinear",),
    "AvgPooling2d": ("average pooling",),
    "GlobalAvgPooling2d": ("mean", "global average pooling", "static mean"),
    "MaxPooling2d": ("max pooling",),
    "ArgMaxPooling2d": ("argmax pooling",),
    "Convert": ("convert", _PACK),
}
HEAVY = frozenset(
    {"FullyConnected", "Conv2d", "DepthwiseConv2d", "ConvTranspose2d", "BatchMatrixMultiply"}
)
_VANISHING = {
    "Clamp",
    "Convert",
    "StaticReshape",
    "StaticTranspose",
    "StaticConstantPad",
    "Copy",
    "StaticSlice",
}
_ELEMENTWISE = {
    *_UNARY,
    "Convert",
    "Add",
    "Subtract",
    "Multiply",
    "Div",
    "Minimum",
    "Maximum",
    "PReLU",
}
_KNOWN = {name for names in KERNELS.values() for name in names}
_HEAVY_KERNELS = {name for kind in HEAVY for name in KERNELS[kind]}

# Costs. Anything that XNNPACK is known to do is free; a matrix product never appears or vanishes.
_UNKNOWN_NAME, _UNEXPLAINED, _IMPOSSIBLE = 1, 2, 1_000_000

State = tuple[int, int]  # kernels and nodes consumed


def family(kernel: str) -> str:
    """ "Convolution (NHWC, F32) IGEMM #7" is "convolution"."""
    return re.split(r" \(| #", kernel)[0].lower()


def is_heavy(kernel: str) -> bool:
    return family(kernel) in _HEAVY_KERNELS


def is_integer(kernel: str) -> bool:
    """Whether it is a matrix kernel with quantized data, as "QS8" or "QC4W" in its name says."""
    return is_heavy(kernel) and bool(re.search(r"\bQ[A-Z]+[48]", kernel))


def align(kernels: Sequence[str], nodes: Sequence[DelegateNode]) -> list[set[int | None]] | None:
    """For each kernel, the nodes that it may be (None: no node). None if they cannot be the same graph's."""
    names = [family(kernel) for kernel in kernels]
    if sum(name in _HEAVY_KERNELS for name in names) != sum(node.kind in HEAVY for node in nodes):
        return None
    goal = len(names), len(nodes)
    cost: dict[State, int] = {(0, 0): 0}
    arrivals: dict[State, list[tuple[State, int | None]]] = defaultdict(list)
    queue = [(0, (0, 0))]
    while queue:
        spent, state = heapq.heappop(queue)
        if spent > cost.get(goal, _IMPOSSIBLE):
            break
        if spent > cost[state]:
            continue
        for following, price, node in _moves(state, names, nodes):
            total = spent + price
            if total < cost.get(following, _IMPOSSIBLE):
                cost[following], arrivals[following] = total, []
                heapq.heappush(queue, (total, following))
            if total == cost.get(following):
                arrivals[following].append((state, node))
    if goal not in cost:
        return None

    candidates: list[set[int | None]] = [set() for _ in names]
    pending, seen = [goal], {goal}
    while pending:
        state = pending.pop()
        for previous, node in arrivals[state]:
            if previous[0] < state[0]:
                candidates[previous[0]].add(node)
            if previous not in seen:
                seen.add(previous)
                pending.append(previous)
    return candidates


def _moves(
    state: State, names: list[str], nodes: Sequence[DelegateNode]
) -> Iterator[tuple[State, int, int | None]]:
    """The next states, each with its cost and the node that the consumed kernel would be."""
    k, n = state
    name, node = names[k] if k < len(names) else None, nodes[n] if n < len(nodes) else None
    if node and node.kind not in HEAVY:
        yield (k, n + 1), 0 if node.kind in _VANISHING else _UNEXPLAINED, None
    if name is None:
        return
    if node and name in KERNELS.get(node.kind, ()):
        yield (k + 1, n + 1), 0, n
    elif (
        node
        and node.kind not in HEAVY
        and name not in _HEAVY_KERNELS
        and not (name in _KNOWN and node.kind in KERNELS)
    ):
        yield (k + 1, n + 1), _UNKNOWN_NAME, n
    if name == _PACK and node and node.kind in HEAVY:
        yield (k + 1, n), 0, n
    elif (
        name in KERNELS["Clamp"]
        and n
        and nodes[n - 1].clamps
        and names[k - 1] in KERNELS.get(nodes[n - 1].kind, ())
    ):
        yield (k + 1, n), 0, n - 1
    elif name not in _HEAVY_KERNELS:
        yield (k + 1, n), _UNEXPLAINED, None


def fits(kernels: Sequence[str], nodes: Sequence[DelegateNode]) -> bool:
    """Whether these can be the kernels of this graph, allowing a few that XNNPACK's own rewrites would explain."""
    candidates = align(kernels, nodes)
    if candidates is None or any(map(is_integer, kernels)) != any(node.integer for node in nodes):
        return False
    used = set().union(*candidates)
    tables = set().union(
        *(choices for kernel, choices in zip(kernels, candidates) if family(kernel) == _TABLE)
    )
    for elementwise, indices in itertools.groupby(
        range(len(nodes)), lambda index: nodes[index].kind in _ELEMENTWISE
    ):
        if elementwise and (run := set(indices)) & tables:
            used |= run
    strays = sum(choices == {None} for choices in candidates)
    silent = sum(
        index not in used and node.kind not in _VANISHING for index, node in enumerate(nodes)
    )
    return strays + silent <= len(nodes) // 10
