"""Positions boxes and arrows with Graphviz's dot. Coordinates are pixels from the top left."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

Point = tuple[float, float]

_PER_INCH = 72
_MARGIN = 8
_FRAME_MARGIN = 16  # leaves room for a title
_HEAD_HALF_WIDTH = 3.5
# Multiplying a cubic Bézier segment's four control points by these gives 16 points along it.
_WEIGHTS = np.array(
    [[math.comb(3, n) * t**n * (1 - t) ** (3 - n) for n in range(4)] for t in np.linspace(0, 1, 16)]
)


class Rectangle(NamedTuple):
    x: float
    y: float
    width: float
    height: float


class Arrow(NamedTuple):
    curve: list[Point]  # a start, then three points for each cubic Bézier segment
    head: list[Point]

    def passes(self, area: Rectangle) -> bool:
        for start in range(0, len(self.curve) - 1, 3):
            for x, y in _WEIGHTS @ np.array(self.curve[start : start + 4]):
                if 0 <= x - area.x <= area.width and 0 <= y - area.y <= area.height:
                    return True
        return False


@dataclass(frozen=True)
class Layout:
    """The positions that `arrange` computed. Each list keeps the order of its input."""

    width: float
    height: float
    boxes: list[Rectangle]
    arrows: list[Arrow]
    frames: list[Rectangle]


@lru_cache(maxsize=256)  # repeated blocks share one layout
def arrange(
    sizes: tuple[Point, ...],
    edges: tuple[tuple[int, int], ...],
    frames: tuple[tuple[int, ...], ...],
) -> Layout:
    """Lay out boxes of the given sizes. `edges` and `frames` contain indexes into `sizes`.

    Graphviz is given no text, so it does not need any fonts.
    """
    from pygraphviz import AGraph

    graph = AGraph(directed=True, ranksep=0.28, nodesep=0.25, newrank=True)
    graph.node_attr.update(shape="box", fixedsize=True, label="")
    graph.edge_attr.update(arrowsize=0.6)
    for number, (width, height) in enumerate(sizes):
        graph.add_node(number, width=width / _PER_INCH, height=height / _PER_INCH)
    graph.add_edges_from(edges)
    clusters = [
        graph.add_subgraph(members, f"cluster{number}", margin=_FRAME_MARGIN)
        for number, members in enumerate(frames)
    ]
    graph.layout("dot")
    left, bottom, right, top = _numbers(graph.graph_attr["bb"])

    def point(text: str) -> Point:
        x, y = _numbers(text)
        return round(x - left + _MARGIN, 1), round(top - y + _MARGIN, 1)

    boxes = []
    for number, (width, height) in enumerate(sizes):
        x, y = point(graph.get_node(number).attr["pos"])
        boxes.append(Rectangle(round(x - width / 2), round(y - height / 2), width, height))
    outlines = []
    for cluster in clusters:
        x0, y0, x1, y1 = _numbers(graph.get_subgraph(cluster.name).graph_attr["bb"])
        outlines.append(Rectangle(*point(f"{x0},{y1}"), round(x1 - x0), round(y1 - y0)))
    arrows = [_arrow(graph.get_edge(*edge).attr["pos"], point) for edge in edges]
    return Layout(right - left + 2 * _MARGIN, top - bottom + 2 * _MARGIN, boxes, arrows, outlines)


def _numbers(text: str) -> list[float]:
    return [float(each) for each in text.split(",")]


def _arrow(route: str, point: Callable[[str], Point]) -> Arrow:
    """Parse a Graphviz edge: "e,", the arrow's tip, then the curve up to the arrowhead's base."""
    tip, *curve = map(point, route.removeprefix("e,").split())
    x, y = curve[-1]
    angle = math.atan2(tip[1] - y, tip[0] - x)
    dx, dy = _HEAD_HALF_WIDTH * math.sin(angle), _HEAD_HALF_WIDTH * math.cos(angle)
    corners = [(round(x + dx, 1), round(y - dy, 1)), (round(x - dx, 1), round(y + dy, 1))]
    return Arrow(curve, [tip, *corners])
