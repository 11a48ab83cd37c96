"""Times measured on a real board, to show next to a simulator's estimate.

The board's ETDump times each instruction, but nothing inside the NPU.
"""

import math

import numpy as np

from etprof.delegates import READERS
from etprof.formats.etdump import DELEGATE, NATIVE, OPERATOR
from etprof.records.measurement import Event, Measurement, Trace


def by_instruction(measurement: Measurement) -> dict[int, dict[str, float]]:
    """Return the measured time of each CPU operator, as an extra column for the kernel table."""
    board = measurement.board
    if board is None:
        return {}
    column = f"measured_{board.unit}"
    return {index: {column: _median_sum([event])} for index, event in _operators(board).items()}


def figures(measurement: Measurement) -> dict[str, float]:
    """Return the summary's measured times: the whole run, the delegates, the NPU and the CPU."""
    board = measurement.board
    if board is None:
        return {}
    waits = tuple(reader.npu_event for reader in READERS.values() if reader.npu_event)
    npu = [event for event in board.events if event.name.endswith(waits)]
    delegates = [event for event in board.events if event.name == DELEGATE]
    cpu = list(_operators(board).values())
    return {
        f"measured_{board.unit}": float(np.median(board.totals)),
        f"measured_delegate_{board.unit}": _median_sum(delegates),
        f"measured_npu_{board.unit}": _median_sum(npu),
        f"measured_cpu_{board.unit}": _median_sum(cpu) if cpu else 0.0,
    }


def notes(measurement: Measurement) -> list[str]:
    board = measurement.board
    if board is None:
        return []
    note = f"The measured_ figures come from the dump {board.name}."
    if board.unit == "cycles":
        note += " It counts the CPU's cycles, which are the NPU's only if the two share a clock."
    return [note, *board.notes]


def _median_sum(events: list[Event]) -> float:
    """Add up the events in each run, and return the median over the runs."""
    if not events:
        return math.nan
    return float(np.median(np.nansum([event.durations for event in events], axis=0)))


def _operators(board: Trace) -> dict[int, Event]:
    """Map each instruction to its kernel's event, or to its OPERATOR_CALL event if it has none."""
    calls = {event.instruction: event for event in board.events if event.name == OPERATOR}
    kernels = {event.instruction: event for event in board.events if event.name.startswith(NATIVE)}
    return calls | kernels
