"""Runs of a four-layer model, built by hand, for the check and the history."""

from dataclasses import replace

import handmade

import etprof
from etprof.records.measurement import FixedWorkload

MODULES = ("a", "b", "c", "d")  # 1, 2, 3 and 4 ms


def run(et=1.0, machine=1.0, layers=None, grown=False, spikes=False, torch=None, **environment):
    """`et` multiplies the runtime's times, and `layers` single modules'. `machine` multiplies the
    fixed workload's, and PyTorch's unless `torch` is given.

    Layers that have `grown` also have more MACs, and are as much slower in PyTorch. With `spikes`,
    two runs in three are interrupted.
    """
    m = handmade.chain(MODULES)
    factors = {handmade.layer_id(name): each for name, each in (layers or {}).items()}
    torch = torch or machine
    work = factors if grown else {}

    def samples(ms):
        return tuple(
            ms * (1 + number / 3000) * (2 if spikes and number % 3 else 1) for number in range(30)
        )

    def total(series):
        return tuple(map(sum, zip(*(each.durations for each in series))))

    events = [
        replace(e, durations=samples(et * factors.get(e.call, 1) * e.durations[1]))
        for e in m.trace.events[1:]
    ]
    eager = [
        replace(op, durations=samples(torch * work.get(op.call, 1) * op.durations[1]))
        for op in m.eager
    ]
    return etprof.Profile(
        replace(
            m,
            calls=tuple(replace(call, macs=call.macs * work.get(call.id, 1)) for call in m.calls),
            trace=replace(m.trace, events=tuple(events), totals=total(events)),
            eager=tuple(eager),
            timings={"et": total(events), "torch": total(eager)},
            fixed_workload=FixedWorkload("fixed", samples(0.1 * machine)),
            environment=m.environment | environment,
        )
    )


def changed(profile, **fields):
    return etprof.Profile(replace(profile.measurement, **fields))
