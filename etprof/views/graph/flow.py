"""The data flow between layers, with each layer's partitions and the conversions around it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from etprof import delegates
from etprof.analysis.tables import Tables
from etprof.views.rows import Row
from etprof.views.wording import known

INPUT = "input"  # cannot clash with a layer's id, which always contains a colon
OUTSIDE = -1  # the partition number of a kernel that is not in any partition
# These operators read one tensor. With dynamic shapes, their other operands supply only a size.
_ONE_TENSOR = ("view", "reshape", "expand", "unflatten", "slice", "narrow", "repeat")
_ATTENTION = ("sdpa", "scaled_dot_product")


class Flow:
    """Mappings keyed by layer id. A partition is identified by its delegate call's instruction.

    `leads` maps each call to the layer whose box it is in.
    """

    def __init__(self, tables: Tables, table: Sequence[Row], leads: Mapping[str, str]) -> None:
        self.sources = _sources(tables, leads)
        self.readers: dict[str, list[str]] = defaultdict(list)
        for layer, sources in self.sources.items():
            for source in sources:
                self.readers[source].append(layer)
        self.partitions = _partitions(tables, leads)
        self.titles = _titles(tables, table)
        self.before, self.after = _conversions(tables, table, leads)

    def crosses(self, source: str, reader: str) -> bool:
        """Whether the tensor from `source` to `reader` crosses a partition boundary."""
        one, other = self.partitions[source], self.partitions[reader]
        return bool(one and other) and one.isdisjoint(other)

    def partitions_of(self, layers: Iterable[Row]) -> set[int]:
        return set().union(*(self.partitions[row.layer] for row in layers))


def _sources(tables: Tables, leads: Mapping[str, str]) -> dict[str, list[str]]:
    """Map each layer to the layers that it reads, following fused and removed operators."""
    sources: dict[str, list[str]] = defaultdict(list)
    made_by: dict[str, list[str]] = {}  # for each call, the layers that produce its value
    cache_writers: list[str] = []
    for call in tables.calls.values():
        inputs, reads_input = call.inputs, call.reads_input
        if call.op in _ONE_TENSOR and len(inputs) == 1:
            reads_input = False
        # ExecuTorch's update_cache writes the KV cache in place, so the exported graph has no edge
        # from it to the attention that follows and reads the cache.
        if call.op.startswith("update_cache"):
            cache_writers.append(call.id)
        elif any(word in call.op for word in _ATTENTION):
            inputs, cache_writers = (*inputs, *cache_writers), []
        found = [layer for name in inputs for layer in made_by.get(name, ())]
        if reads_input or not (inputs or call.constant):
            found.append(INPUT)
        lead = leads.get(call.id)
        made_by[call.id] = [lead] if lead else list(dict.fromkeys(found))
        if lead:
            sources[lead] += [layer for layer in found if layer != lead]
    return sources


def _partitions(tables: Tables, leads: Mapping[str, str]) -> dict[str, set[int]]:
    links, kernels = tables.measurement.links, tables.kernels
    timed: dict[str, set[int]] = defaultdict(set)
    for layer, index in zip(kernels["layer"], kernels["instruction"]):
        timed[leads.get(layer, layer)].add(index if index in links.delegates else OUTSIDE)
    held: dict[str, set[int]] = defaultdict(set)
    for index in links.delegates:
        for call in links.calls_at(index):
            held[leads.get(call, call)].add(index)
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
    tables: Tables, table: Sequence[Row], leads: Mapping[str, str]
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
            side[leads.get(layer, layer)].append(row)
    return before, after
