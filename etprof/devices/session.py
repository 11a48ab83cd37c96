"""What the engine asks of a device: a `Connection` opens a `Session` for each program."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etprof.devices.hardware import Conditions
from etprof.records.measurement import FixedWorkload, Machine, Trace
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
    note: str = ""


class Runner:
    """Computes a program's outputs. That is all that a backend's simulator can do."""

    def outputs(self, scenario: Scenario) -> list[list[Any]]:
        """Each step's outputs, starting from the program's initial state."""
        raise NotImplementedError

    def restart(self) -> None:
        """Put the program back in its initial state."""

    def advance(self, step: Step, spooled: bool = False) -> Sequence[Any]:
        """One step's outputs, from the state that the last step left. See `Connection.can_step`.

        With `spooled`, they are kept on disk where that is possible.
        """
        return self.outputs([step])[0]


class Session(Runner):
    """One program, loaded on a device. After a first `time`, the two flags are right."""

    machine: Machine
    times_untraced = True  # whether what `time` gives is free of a tracer's cost
    traces = True

    def time(self, scenario: Scenario, runs: int) -> list[list[float]]:
        """Warm up, then run the scenario `runs` times. Gives each step's milliseconds.

        Where several steps share state, each includes passing its inputs and fetching its outputs.
        """
        raise NotImplementedError

    def time_fixed_workload(self, samples: int, longest_ms: float) -> FixedWorkload | None:
        """Time work that never changes, where the program runs. None if this device cannot."""
        return None

    def timed_outputs(self, step: Step) -> list[Any]:
        """The outputs of the step that `time` has run, which may still lie in the program's memory.

        They must be planned there, as they are in a program that etprof built.
        """
        return self.outputs([step])[0]

    def trace(self, scenario: Scenario, runs: int) -> None:
        """Warm up, then record `runs` more runs with tracing on."""
        raise NotImplementedError

    def collect_traces(self) -> list[Recording]:
        """All that `trace` has recorded, step by step."""
        raise NotImplementedError

    def peak_rss_bytes(self, scenario: Scenario) -> int | None:
        """The most that loading and running added to the process. Asked before any `trace`."""
        return None


class Connection:
    """A device, for the length of one call."""

    address = ""  # empty for this machine
    machine: Machine
    can_step = False  # whether its sessions keep a program's state from one `advance` to the next

    def has_llm_operators(self) -> bool:
        """Whether the runtime there can load ExecuTorch's own attention and cache kernels."""
        return False

    def open(self, runnable: Runnable, threads: int) -> AbstractContextManager[Session]:
        raise NotImplementedError

    def expect_program(self, threads: int) -> None:
        """Get ready for an `open`, without waiting. It is called before a lowering."""

    def find_runtime(self) -> str:
        """Name the runtime there, or raise. It is asked first, so that no build is wasted."""
        return ""

    def check_version(self, runtime: str) -> str:
        """Whether what `find_runtime` named suits this machine's executorch, in words; or raise."""
        return "it does not state one, so only running a program can tell"

    def read_conditions(self) -> Conditions:
        return Conditions()
