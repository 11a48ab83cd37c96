"""What each group of layers costs in each format: its bytes, or its measured time."""

from collections import defaultdict
from collections.abc import Mapping

from etprof.analysis.attribution import calls
from etprof.analysis.evidence import Evidence
from etprof.records.measurement import Measurement
from etprof.records.number_format import FORMATS
from etprof.records.recipe import FLOAT32
from etprof.search.chooser import Options
from etprof.search.layer_formats import groups as grouping
from etprof.search.layer_formats.groups import Groups

_LAYER_BYTES = 256  # roughly what a quantized layer adds to the file, besides its weight
# A format that is not the fastest overall must save this share of a group's time. A smaller gain
# may be noise, and does not pay for the conversions between two formats.
_SWITCH_SHARE = 0.15


def in_bytes(groups: Groups) -> Options:
    options = {}
    for name, group in groups.items():
        options[name] = {FLOAT32: grouping.weight_bytes(group, FLOAT32)}
        for each in grouping.formats_of(group):
            options[name][each] = grouping.weight_bytes(group, each) + _LAYER_BYTES
    return options


def in_time(groups: Groups, traced: Mapping[str, Measurement]) -> Options:
    """`traced` has, by format, a program in which every layer that can take that format has it."""
    times = {name: group_times(groups, each) for name, each in traced.items()}
    fastest = min(times, key=lambda name: sum(times[name].values()))
    options: dict[str, dict[str, float]] = {}
    for name, group in groups.items():
        options[name] = {}
        for each in (FLOAT32, *grouping.formats_of(group)):
            if each in times and (each == FLOAT32 or not group[0].is_embedding):
                is_free = each == fastest or not (
                    FORMATS[each].calibrates or FORMATS[fastest].calibrates
                )
                options[name][each] = times[each][name] * (1 if is_free else 1 + _SWITCH_SHARE)
    return options


def group_times(groups: Groups, measurement: Measurement) -> dict[str, float]:
    """Each group's milliseconds, with those of the conversions and transposes next to it."""
    group_of = {layer.place: name for name, group in groups.items() for layer in group}
    places = calls.places(measurement.calls)
    times: dict[str, float] = defaultdict(float)
    for row in Evidence(measurement).layers.itertuples():
        members = [row.layer, *row.fused, row.near]
        owners = [group_of[places[each]] for each in members if places.get(each) in group_of]
        if owners and row.et_ms > 0:
            times[owners[0]] += row.et_ms
    return {name: times[name] for name in groups}
