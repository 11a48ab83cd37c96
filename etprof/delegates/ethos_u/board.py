"""A board's dump beside an estimate. It times each instruction, and nothing inside the NPU."""

import math

import numpy as np

from etprof.formats.etdump import DELEGATE, NATIVE, OPERATOR
from etprof.records.measurement import Event, Measurement, Trace

_NPU = "EthosUBackend::execute()NPU"  # the driver's wait for the NPU, nested in the delegate call


def _measured(events: list[Event]) -> float:
    """The median over the runs of their sum."""
    return (
        float(np.median(np.nansum([event.durations for event in events], axis=0)))
        if events
        else math.nan
    )


def _operators(board: Trace) -> dict[int, Event]:
    """By instruction: the kernel's own event where there is one, and else the call around it."""
    outer = {event.instruction: event for event in board.events if event.name == OPERATOR}
    return outer | {
        event.instruction: event for event in board.events if event.name.startswith(NATIVE)
    }


def by_instruction(measurement: Measurement) -> dict[int, dict[str, float]]:
    """A column of the kernel table, for the operators on the CPU."""
    board = measurement.board
    if board is None:
        return {}
    return {
        index: {f"measured_{board.unit}": _measured([each])}
        for index, each in _operators(board).items()
    }


def figures(measurement: Measurement) -> dict[str, float]:
    board = measurement.board
    if board is None:
        return {}
    cpu = list(_operators(board).values())
    return {
        f"measured_{board.unit}": float(np.median(board.totals)),
        f"measured_delegate_{board.unit}": _measured(
            [e for e in board.events if e.name == DELEGATE]
        ),
        f"measured_npu_{board.unit}": _measured([e for e in board.events if e.name.endswith(_NPU)]),
        f"measured_cpu_{board.unit}": _measured(cpu) if cpu else 0.0,
    }


def notes(measurement: Measurement) -> list[str]:
    board = measurement.board
    if board is None:
        return []
    counted = " It counts the CPU's cycles, which are the NPU's only if the two share a clock."
    return [
        f"The measured_ figures come from the dump {board.name}.{counted * (board.unit == 'cycles')}"
    ]
