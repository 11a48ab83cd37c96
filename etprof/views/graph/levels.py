"""Lays out one level of the graph: the positions of its boxes, arrows and partition frames."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from etprof.analysis.layers import total
from etprof.analysis.tables import Tables
from etprof.errors import EtprofError, stage
from etprof.views import findings
from etprof.views.graph import boxes, layout, parts
from etprof.views.graph.boxes import Box
from etprof.views.graph.flow import INPUT, OUTSIDE, Flow
from etprof.views.graph.layout import Arrow, Rectangle
from etprof.views.graph.parts import Part
from etprof.views.rows import Row
from etprof.views.wording import shortened, show

NO_LAYERS = "There is no graph, since no layer is known. That needs the program's ETRecord."

LEGEND = (
    "A frame is a partition, and a dashed arrow enters or leaves one. A grey strip is a "
    "conversion that the lowering added. A ! marks a finding."
)

BOX_HEIGHT, STRIP_HEIGHT, _PORT_HEIGHT = 40, 16, 20
_LEAST_WIDTH = 190
# Character widths in the widest common font, for labels and for small text.
_LABEL_PIXELS, _TEXT_PIXELS = 8.2, 6.6
_PORT_CHARACTERS = 44
_PAPER_PIXELS = 640  # the width that is left between the margins of A4 and Letter
_MOST_PORTS = 6  # on each side of a level
_MOST_ARROWS = 4  # from one port

Edges = dict[tuple[int, int], bool]  # (from, to): whether it crosses a partition boundary
Joined = dict[int, bool]  # for a port's arrows, box index: whether it crosses a boundary


@dataclass(frozen=True)
class Level:
    part: Part
    width: float
    height: float
    boxes: list[tuple[Box, Rectangle]]
    ports: list[tuple[str, Rectangle]]  # labels that represent the layers outside this level
    arrows: list[tuple[Arrow, bool]]  # the flag is true if it crosses a partition boundary
    frames: list[tuple[str, Rectangle]]  # a titled frame around each partition's boxes

    @property
    def costliest(self) -> Box:
        return max((box for box, _ in self.boxes), key=lambda box: box.cost)

    @property
    def print_zoom(self) -> float:
        return round(min(_PAPER_PIXELS / self.width, 1), 3)

    def title_side(self, title: str, frame: Rectangle) -> str:
        """Put a frame's title on the left, or on the right if an arrow would run through it."""
        corner = frame._replace(width=_TEXT_PIXELS * len(title) + 5, height=STRIP_HEIGHT)
        return "right" if any(arrow.passes(corner) for arrow, _ in self.arrows) else "left"


class Graph:
    """A profile's graph. `leads` maps each call to its box, in place of the profile's fusion."""

    def __init__(
        self, tables: Tables, table: Sequence[Row], leads: Mapping[str, str] | None = None
    ) -> None:
        self.title = tables.title
        self.whole = parts.nest(tables, table)
        self._flow = Flow(tables, table, leads or tables.attribution.leads)
        self._painter = boxes.Painter(tables, table, self._flow)
        self.caption = _caption(table, self._flow)

    def paint(self, level: Part) -> list[Box]:
        return self._painter.boxes(level)

    def find(self, module: str) -> Part:
        """Return the outermost level of a module. The module "" is the whole model."""
        groups = list(self.whole.groups()) if self.whole else []
        for group in groups:
            if module in (group.module, group.name):
                return group
        names = list(dict.fromkeys(group.module for group in groups))
        cause = f"there is no module {module!r} of several layers"
        raise EtprofError("Drawing the graph", cause, f"one such as {names[:8]}")

    def level(self, part: Part) -> Level:
        painted = self.paint(part)
        edges, ports = self._edges(part)
        frames = self._frames(part)
        width = max(map(_width, painted))
        sizes = [(width, _height(box)) for box in painted]
        sizes += [(round(_TEXT_PIXELS * len(port)) + 20, _PORT_HEIGHT) for port in ports]
        with stage("Laying out the graph", "pip install --upgrade pygraphviz"):
            placed = layout.arrange(tuple(sizes), tuple(edges), tuple(frames.values()))
        return Level(
            part,
            placed.width,
            placed.height,
            list(zip(painted, placed.boxes)),
            list(zip(ports, placed.boxes[len(painted) :])),
            list(zip(placed.arrows, edges.values())),
            list(zip(frames, placed.frames)),
        )

    def _frames(self, level: Part) -> dict[str, tuple[int, ...]]:
        members = defaultdict(list)
        for place, part in enumerate(level.parts):
            partitions = self._flow.partitions_of(part.layers)
            if len(partitions) == 1 and OUTSIDE not in partitions:
                members[self._flow.titles[partitions.pop()]].append(place)
        return {title: tuple(places) for title, places in members.items()}

    def _edges(self, level: Part) -> tuple[Edges, list[str]]:
        """Return the level's edges and port names. Edges number the parts first, then the ports."""
        flow = self._flow
        places = {row.layer: n for n, part in enumerate(level.parts) for row in part.layers}
        edges: Edges = defaultdict(bool)
        arriving: dict[str, Joined] = defaultdict(dict)  # keyed by the outside layer
        leaving: dict[str, Joined] = defaultdict(dict)
        for layer, place in places.items():
            for source in flow.sources[layer]:
                if source not in places:
                    arriving[source][place] = flow.crosses(source, layer)
                elif places[source] != place:
                    edges[places[source], place] |= flow.crosses(source, layer)
            for reader in flow.readers[layer]:
                if reader not in places:
                    leaving[reader][place] = flow.crosses(layer, reader)

        ports: list[str] = []
        for word, outside in (("from", arriving), ("to", leaving)):
            for name, joined in _ports(word, outside, level):
                port = len(level.parts) + len(ports)
                ports.append(name)
                for place, crosses in joined.items():
                    edges[(port, place) if word == "from" else (place, port)] = crosses
        return edges, ports


def _ports(word: str, outside: dict[str, Joined], level: Part) -> list[tuple[str, Joined]]:
    """Name the ports that represent layers outside the level.

    Layers that are joined to the same boxes share one port, and so do all of them if there are
    still too many. A port that many boxes read, such as an attention mask, is repeated beside each
    box, because its long arrows would hide the others.
    """
    alike: dict[frozenset[int], list[str]] = defaultdict(list)
    for layer, joined in outside.items():
        alike[frozenset(joined)].append(layer)
    groups = list(alike.values()) if len(alike) <= _MOST_PORTS else [list(outside)]

    ports = []
    for layers in groups:
        name = _port_name(word, layers, level)
        arrows: Joined = defaultdict(bool)
        for layer in layers:
            for place, crosses in outside[layer].items():
                arrows[place] |= crosses
        if len(arrows) > _MOST_ARROWS:
            ports += [(name, {place: crosses}) for place, crosses in arrows.items()]
        else:
            ports.append((name, arrows))
    return ports


def _port_name(word: str, layers: Sequence[str], level: Part) -> str:
    first = INPUT if layers[0] == INPUT else f"{word} {_short_id(layers[0], level)}"
    return f"{first} and {len(layers) - 1} more" if len(layers) > 1 else first


def _short_id(layer: str, level: Part) -> str:
    """Shorten a long layer id, first by dropping the parent module shared with the level."""
    parent = level.module.rpartition(".")[0]
    if len(layer) > _PORT_CHARACTERS:
        layer = layer.removeprefix(f"{parent}.")
    return shortened(layer, _PORT_CHARACTERS)


def _width(box: Box) -> int:
    longest_text = max(map(len, [*box.texts.values(), box.above, box.below]))
    needed = max(_LABEL_PIXELS * len(box.label) + 44, _TEXT_PIXELS * longest_text + 12)
    return max(10 * round(needed / 10), _LEAST_WIDTH)


def _height(box: Box) -> int:
    strips = [text for text in (box.above, box.below) if text]
    return BOX_HEIGHT + STRIP_HEIGHT * len(strips)


def _caption(table: Sequence[Row], flow: Flow) -> str:
    text = LEGEND
    drawn = {
        row.layer for side in (flow.before, flow.after) for own in side.values() for row in own
    }
    rest = total(row.time for row in table if row.kind != "layer" and row.layer not in drawn)
    whole = total(row.time for row in table)
    if rest > 0.01 * whole:
        text += (
            f" {show('pct', 100 * rest / whole)} of the run is outside any layer, and is not drawn."
        )
    return text


def for_page(tables: Tables, table: Sequence[Row], key: str) -> dict[str, Any]:
    """Return the values for templates/graph.html. `key` makes this graph's HTML ids unique."""
    graph = Graph(tables, table)
    return all_levels(graph, key) | {
        "row_prefix": "layer",
        "numbers": findings.row_numbers(tables),
        "colourings": boxes.COLOURINGS,
        "first": default_colouring(tables),
        "caption": f"{graph.caption} {tables.timing_source}",
    }


def all_levels(graph: Graph, key: str) -> dict[str, Any]:
    """Return the values for templates/graph.html that do not depend on what the colours mean."""
    if graph.whole is None:
        return {"why": NO_LAYERS}
    groups = list(graph.whole.groups())
    try:
        levels = [graph.level(group) for group in groups]
    except EtprofError as error:
        return {"why": str(error)}
    trails = {graph.whole: [(graph.whole, graph.title)]}
    for group in groups:
        for part in group.parts:
            trails[part] = [*trails[group], (part, boxes.label(part, group))]
    return {
        "why": "",
        "key": key,
        "levels": levels,
        "ids": {group: f"{key}-{number}" for number, group in enumerate(groups)},
        "trails": trails,
    }


def default_colouring(tables: Tables) -> str:
    layers = tables.layers[tables.layers["kind"] == "layer"]
    return "time" if layers[f"et_{tables.unit}"].notna().any() else "backend"
