"""What the engine asks of a device: a `Connection` opens a `Session` for each program."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from etprof.records.measurement import Trace
from etprof.records.program import Program

Step = tuple[str, Sequence[Any]]  # a method's name, and its inputs as numpy arrays and scalars
Scenario = Sequence[Step]  # state lasts from step to step; a plain profile has one step


@dataclass(frozen=True)
class Runnable:
    """A program's files on this machine, and what they hold."""

    pte: Path
    program: Program
    ptd: Path | None = None

    def call(self, inputs: Sequence[Any]) -> Step:
        """One call of the profiled method."""
        return self.program.methods[0].name, inputs


@dataclass(frozen=True)
class Recording:
    """The traced runs of one step."""

    trace: Trace
    etdump: bytes | None = None


class Runner(Protocol):
    """Computes a program's outputs. That is all that a backend's simulator can do."""

    def outputs(self, scenario: Scenario) -> list[list[Any]]:
        """Each step's outputs, starting from the program's initial state."""


class Session(Runner, Protocol):
    """One program, loaded on a device."""

    def time(self, scenario: Scenario, runs: int) -> list[list[float]]:
        """Warm up, then run the scenario `runs` times. Gives each step's milliseconds."""

    def trace(self, scenario: Scenario, runs: int) -> None:
        """Warm up, then record `runs` more runs with tracing on."""

    def collect_traces(self) -> list[Recording]:
        """All that `trace` has recorded, step by step."""


class Connection(Protocol):
    def open(self, runnable: Runnable, threads: int) -> AbstractContextManager[Session]: ...
