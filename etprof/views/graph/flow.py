"""The data flow between layers, with each layer's partitions and the conversions around it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from etprof import delegates
from etprof.analysis.tables import Tables
from etprof.views.rows import Row
from etprof.views.wording import known

INPUT = "input"  # cannot clash with a layer's id, which always contains a colon
OUTSIDE = -1  # the partition number of a kernel that is not in any partition


class Flow:
    """Mappings keyed by layer id. A partition is identified by its delegate call's instruction."""

    def __init__(self, tables: Tables, table: Sequence[Row]) -> None:
        self.sources = _sources(tables)
        self.readers: dict[str, list[str]] = defaultdict(list)
        for layer, sources in self.sources.items():
            for source in sources:
                self.readers[source].append(layer)
        self.partitions = _partitions(tables)
        self.titles = _titles(tables, table)
        self.before, self.after = _conversions(tables, table)

    def crosses(self, source: str, reader: str) -> bool:
        """Whether the tensor from `source` to `reader` crosses a partition boundary."""
        one, other = self.partitions[source], self.partitions[reader]
        return bool(one and other) and one.isdisjoint(other)

    def partitions_of(self, layers: Iterable[Row]) -> set[int]:
        return set().union(*(self.partitions[row.layer] for row in layers))


def _sources(tables: Tables) -> dict[str, list[str]]:
    """Map each layer to the layers that it reads, following fused and removed operators."""
    leads = tables.attribution.leads
    sources: dict[str, list[str]] = defaultdict(list)
    made_by: dict[str, list[str]] = {}  # for each call, the layers that produce its value
    for call in tables.calls.values():
        found = [layer for name in call.inputs for layer in made_by.get(name, ())]
        if call.reads_input or not (call.inputs or call.constant):
            found.append(INPUT)
        lead = leads.get(call.id)
        made_by[call.id] = [lead] if lead else list(dict.fromkeys(found))
        if lead:
            sources[lead] += [layer for layer in found if layer != lead]
    return sources


def _partitions(tables: Tables) -> dict[str, set[int]]:
    links, kernels = tables.measurement.links, tables.kernels
    timed: dict[str, set[int]] = defaultdict(set)
    for layer, index in zip(kernels["layer"], kernels["instruction"]):
        timed[layer].add(index if index in links.delegates else OUTSIDE)
    held: dict[str, set[int]] = defaultdict(set)
    for index in links.delegates:
        for call in links.calls_at(index):
            held[tables.attribution.row(call)].add(index)
    return held | timed


def _titles(tables: Tables, table: Sequence[Row]) -> dict[int, str]:
    """Return each partition's title. It includes the time if the layers inside were not timed."""
    by_id = {row.layer: row for row in table}
    titles = {}
    for number, (index, backend) in enumerate(sorted(tables.measurement.links.delegates.items())):
        titles[index] = f"{delegates.reader_for(backend).title} {number + 1}"
        row = by_id.get(tables.attribution.partitions.get(index, ""))
        if row and known(row.time):
            titles[index] += f": {row.time_text(tables.unit)}"
    return titles


def _conversions(
    tables: Tables, table: Sequence[Row]
) -> tuple[dict[str, list[Row]], dict[str, list[Row]]]:
    """Return the conversions that lowering inserted before each layer, and those after it."""
    near = dict(zip(tables.layers["layer"], tables.layers["near"]))
    before: dict[str, list[Row]] = defaultdict(list)
    after: dict[str, list[Row]] = defaultdict(list)
    has_run = set()
    for row in table:
        has_run.add(row.layer)
        if row.kind == "overhead" and (layer := near[row.layer]):
            side = after if layer in has_run else before
            side[layer].append(row)
    return before, after
