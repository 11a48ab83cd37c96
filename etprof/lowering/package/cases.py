"""Chooses a package's test cases, and runs them on the program and on the PyTorch model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from etprof.analysis import interface
from etprof.devices import local
from etprof.devices.session import Runnable
from etprof.errors import EtprofError, Kind, stage
from etprof.lowering import recorded_graphs
from etprof.model.inputs import to_numpy
from etprof.records.program import Interface
from etprof.upstream import quiet

STAGE = "Making the test cases"
_CALLS_WITH_STATE = 3

Inputs = list[Any]  # the flat inputs of one call


@dataclass(frozen=True)
class Cases:
    """Successive calls of the profiled method, and what the program gave on this machine."""

    inputs: Sequence[Inputs]
    outputs: list[list[Any]] | None  # None if this machine lacks its delegates or kernels


def make(runnable: Runnable, etrecord: Path | None, calls: Sequence[Inputs] = ()) -> Cases:
    """Run `calls`, or by default calls that are made from the ETRecord's example input."""
    if calls:
        return Cases(calls, run_program(runnable, calls))
    with stage(STAGE, ""):
        example = recorded_graphs.read_example(etrecord) if etrecord else None
    if example is None:
        raise EtprofError(STAGE, "there is no ETRecord with an example input")
    calls = _vary(example, interface.of(runnable.program.methods[0]))
    try:
        return Cases(calls, run_program(runnable, calls))
    except EtprofError as error:
        if error.kind == Kind.MISSING_KERNEL:
            return Cases([example], None)
        if len(calls) == 1:
            raise
        # The added calls may be at fault: for example, a second call may overflow a cache.
        return Cases([example], run_program(runnable, [example]))


def _vary(example: Inputs, found: Interface) -> list[Inputs]:
    """Repeat the example if there is state, and add its smallest form if a size is dynamic."""
    calls = [example] * (_CALLS_WITH_STATE if found.state else 1)
    smallest, is_smaller = [], False
    for value, port in zip(example, found.inputs):
        for axis in port.axes:
            is_smaller |= value.shape[axis.index] != axis.minimum
            value = value.narrow(axis.index, 0, axis.minimum)
        smallest.append(value)
    return [*calls, smallest] if is_smaller else calls


def run_program(runnable: Runnable, calls: Sequence[Inputs]) -> list[list[Any]]:
    steps = [runnable.call(list(map(to_numpy, inputs))) for inputs in calls]
    with local.ThisMachine().open(runnable, threads=1) as session:
        return session.outputs(steps)


def run_model(etrecord: Path, calls: Sequence[Inputs], found: Interface) -> list[list[Any]]:
    """The PyTorch model's outputs, after the inputs that it wrote to, as in the program."""
    with stage(STAGE, ""), quiet.native_lines(quiet.ATTENTION_LOG):
        model, results = recorded_graphs.read_model(etrecord), []
        for inputs in calls:
            copies = list(map(_copy, inputs))
            returned = model(*copies)
            updated = [copies[port.updates] for port in found.outputs if port.updates is not None]
            # An output may be a buffer, which the next call writes to.
            results.append([to_numpy(_copy(each)) for each in (*updated, *returned)])
    return results


def _copy(value: Any) -> Any:
    return value.clone() if torch.is_tensor(value) else value
