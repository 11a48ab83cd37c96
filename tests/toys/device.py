"""A whole device in one file. It computes only zeros, and its times are known beforehand.

Node `i` of a delegate takes `i + 1` ms. The untraced runs take 100, 101, 102 ms and so on.
"""

import itertools
from contextlib import nullcontext

import numpy as np

from etprof.devices.session import Connection, Recording, Session
from etprof.records.measurement import REMOTE, Event, Machine, Trace

LOG = []  # of what the engine asked for


class ToySession(Session):
    machine = Machine("Toy CPU", address="toy://box")

    def __init__(self, runnable):
        self.method = runnable.program.methods[0]
        self.clock, self.traced_runs = itertools.count(100.0), 0

    def outputs(self, scenario):
        return [
            [np.zeros(each.shape, each.dtype) for each in self.method.outputs] for _ in scenario
        ]

    def time(self, scenario, runs):
        LOG.append(("time", runs))
        return [list(itertools.islice(self.clock, runs)) for _ in scenario]

    def trace(self, scenario, runs):
        LOG.append(("trace", runs))
        self.traced_runs += runs

    def collect_traces(self):
        (delegate,) = self.method.instructions
        times = {f"toy kernel {index}": index + 1.0 for index in range(len(delegate.nodes))}
        total = sum(times.values())
        times["DELEGATE_CALL"] = total
        events = [Event(0, name, (ms,) * self.traced_runs) for name, ms in times.items()]
        totals = (total + 0.5,) * self.traced_runs
        return [Recording(Trace(tuple(events), totals, origin=REMOTE, machine=self.machine))]


class ToyConnection(Connection):
    address = "toy://box"

    def open(self, runnable, threads):
        return nullcontext(ToySession(runnable))


def connect(device):
    LOG.clear()
    return nullcontext(ToyConnection())
