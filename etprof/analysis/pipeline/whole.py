"""The whole pipeline as one `Measurement`, in which each part is a layer.

That lets a comparison, a regression check and a history treat a pipeline as they treat a profile.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from etprof.analysis import intervals
from etprof.analysis.layers import NAN, median, scales, total
from etprof.analysis.tables import Tables
from etprof.records.graph import Call, Links
from etprof.records.measurement import (
    HOST,
    Event,
    Fact,
    LayerError,
    Measurement,
    Output,
    Samples,
    Trace,
)
from etprof.records.pipeline import REST, SHAPE_CHANGES, TEXT_CHANGES, Breakdown, Usage
from etprof.records.recipe import Recipe

_SUMMED_SIZES = ("pte_bytes", "weight_bytes", "arena_bytes", "peak_rss_bytes")


def runtime_times(profile: Tables, usage: Usage) -> Samples:
    """The milliseconds of all of the first input's calls to one program, in each run."""
    one_call, trace = profile.measurement.timings.get("et", ()), profile.measurement.trace
    if trace and not one_call:
        one_call = tuple(each * scales(trace).ms for each in trace.totals)
    return usage.times or tuple(usage.calls * each for each in one_call) or (NAN,)


def changed_outputs(outputs: Sequence[Output]) -> dict[str, int]:
    found = {}
    for output in outputs:
        if changes := output.metrics.get(SHAPE_CHANGES) or output.metrics.get(TEXT_CHANGES):
            found[output.name] = int(changes)
    return found


def whole_measurement(
    title: str,
    profiles: Mapping[str, Tables],
    breakdown: Breakdown,
    outputs: tuple[Output, ...],
    notes: Sequence[str],
) -> Measurement:
    first = next(iter(profiles.values())).measurement
    et = {name: runtime_times(each, breakdown.usage[name]) for name, each in profiles.items()}
    torch = breakdown.torch_times
    origins = {each.origin for each in profiles.values()}
    if origins == {HOST}:  # a device's times and this machine's are never added up
        et[REST] = torch[REST]
    facts: dict[str, Fact] = {"torch_ms": sum(map(median, torch.values()))}
    facts["torch_margin_ms"] = sum(map(intervals.margin, torch.values()))
    facts |= dict.fromkeys(("delegated_pct", "attributed_pct"), NAN)  # each part has its own
    if changed_outputs(outputs):  # those that kept their shape say nothing about the others
        facts["sqnr_db"] = NAN
    if untimed := sum(each.kernels[f"et_{each.unit}"].isna().sum() for each in profiles.values()):
        facts["untimed_kernels"] = int(untimed)  # such as the CPU's, beside an NPU's estimate
    for key in _SUMMED_SIZES:
        facts[key] = sum(each.summary[key] for each in profiles.values())

    timings, trace = {"torch": _added(torch)}, None
    if len(origins) == 1 and "" not in origins:
        aligned = _aligned(et)
        events = [Event(n, name, aligned[name], call=name) for n, name in enumerate(aligned)]
        tool = first.trace.name if first.trace else ""
        trace = Trace(tuple(events), _added(aligned), origin=origins.pop(), name=tool)
        facts["et_ms"] = sum(map(median, et.values()))
        facts["et_margin_ms"] = sum(map(intervals.margin, et.values()))
        if all(each.untraced for each in profiles.values()):
            timings["et"] = trace.totals
    calls = [_as_call(name, each, breakdown.usage[name]) for name, each in profiles.items()]
    calls += [Call(REST, REST, "pytorch", REST)] if REST in et else []
    backends = [each.measurement.recipe.backend for each in profiles.values()] + ["pytorch"]
    errors = [
        LayerError(name, NAN, NAN, local_sqnr_db=each.weakest.sqnr_db)
        for name, each in profiles.items()
    ]
    return Measurement(
        title,
        _recipe_of(list(profiles.values())),
        calls=tuple(calls),
        links=Links(delegates=dict(enumerate(backends))),
        trace=trace,
        timings=timings,
        errors=tuple(errors),
        outputs=outputs,
        facts=facts,
        notes=tuple(notes),
        environment=first.environment,
        device=first.device,
        fixed_workload=_slowest(profiles, et).measurement.fixed_workload,
    )


def _aligned(series: Mapping[str, Samples]) -> dict[str, Samples]:
    """Each part was timed for its own number of runs. Take as many of each, evenly spread."""
    count = min(map(len, series.values()))
    return {
        name: tuple(samples[n * len(samples) // count] for n in range(count))
        for name, samples in series.items()
    }


def _added(series: Mapping[str, Samples]) -> Samples:
    return tuple(np.sum(list(series.values()), axis=0).tolist())


def _slowest(profiles: Mapping[str, Tables], times: Mapping[str, Samples]) -> Tables:
    return profiles[max(profiles, key=lambda name: median(times[name]))]


def _as_call(name: str, profile: Tables, usage: Usage) -> Call:
    calls = profile.measurement.calls
    return Call(
        name,
        usage.part,
        "part",
        name,
        macs=usage.calls * total(call.macs for call in calls),
        weight_bytes=sum(call.weight_bytes for call in calls),
    )


def _recipe_of(profiles: Sequence[Tables]) -> Recipe:
    """The parts' recipe if they share one. Otherwise it only names their formats."""
    recipes = [each.measurement.recipe for each in profiles]
    if all(recipe == recipes[0] for recipe in recipes):
        return recipes[0]
    bases = " and ".join(sorted({recipe.base for recipe in recipes}))
    backends = " and ".join(sorted({recipe.backend for recipe in recipes}))
    return Recipe(bases, backends)
