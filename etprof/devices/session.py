"""The interface of a device: a `Connection` opens a `Session` for each program."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etprof.devices.hardware import Conditions
from etprof.records.measurement import FixedWorkload, Machine, Trace
from etprof.records.program import Method, Program

Step = tuple[str, Sequence[Any]]  # a method's name, and its inputs as numpy arrays and scalars
Scenario = Sequence[Step]  # state carries over between steps; a plain profile has one


@dataclass(frozen=True)
class Runnable:
    """A program's files on this machine, and what they hold."""

    pte: Path
    program: Program
    ptd: Path | None = None
    other_methods: tuple[str, ...] = ()  # those that will be called besides the program's first

    @property
    def methods(self) -> list[Method]:
        """The methods that will be called."""
        first, *rest = self.program.methods
        return [first, *(each for each in rest if each.name in self.other_methods)]

    def call(self, inputs: Sequence[Any]) -> Step:
        """Return the step that calls the profiled method with `inputs`."""
        return self.program.methods[0].name, inputs


@dataclass(frozen=True)
class Recording:
    """The traced runs of one step."""

    trace: Trace
    etdump: bytes | None = None
    note: str = ""


class Runner:
    """Computes a program's outputs without timing it, which is all that a simulator can do."""

    def outputs(self, scenario: Scenario) -> list[list[Any]]:
        """Each step's outputs, starting from the program's initial state."""
        raise NotImplementedError

    def restart(self) -> None:
        """Put the program back in its initial state."""

    def advance(self, step: Step, spooled: bool = False) -> Sequence[Any]:
        """Run one step from the current state, and return its outputs. See `Connection.can_step`.

        With `spooled`, they are kept on disk where that is possible.
        """
        return self.outputs([step])[0]


class Session(Runner):
    """One program, loaded on a device. The two flags are reliable only after `time` is called."""

    machine: Machine
    times_untraced = True  # whether the results of `time` are free of tracing overhead
    traces = True

    def time(self, scenario: Scenario, runs: int) -> list[list[float]]:
        """Warm up, then run the scenario `runs` times. Gives each step's milliseconds.

        Where several steps share state, each includes passing its inputs and fetching its outputs.
        """
        raise NotImplementedError

    def time_fixed_workload(self, samples: int, longest_ms: float) -> FixedWorkload | None:
        """Time a constant workload to gauge the device's load. None if it is not supported."""
        return None

    def timed_outputs(self, step: Step) -> list[Any]:
        """Return the outputs of the step that `time` just ran, if possible without rerunning it.

        The outputs must be memory-planned, as they are in a program that etprof built.
        """
        return self.outputs([step])[0]

    def trace(self, scenario: Scenario, runs: int) -> list[list[float]] | None:
        """Warm up, then record `runs` more traced runs. It may return times, as `time` does."""
        raise NotImplementedError

    def collect_traces(self) -> list[Recording]:
        """Return everything that `trace` has recorded, as one recording per step."""
        raise NotImplementedError

    def peak_rss_bytes(self, scenario: Scenario) -> int | None:
        """Return the peak memory that loading and running added. Call this before `trace`."""
        return None


class Connection:
    """An open connection to a device. It lasts for one etprof call, such as `profile`."""

    address = ""  # empty for this machine
    machine: Machine
    can_step = False  # whether its sessions keep a program's state from one `advance` to the next

    def has_llm_operators(self) -> bool:
        """Whether the runtime there can load ExecuTorch's own attention and cache kernels."""
        return False

    def open(self, runnable: Runnable, threads: int) -> AbstractContextManager[Session]:
        raise NotImplementedError

    def usable_cores(self) -> int | None:
        """How many cores a program may run on, given any CPU affinity. None if it is not known."""
        return None

    def expect_program(self, threads: int, count: int = 1) -> None:
        """Prepare for `count` calls of `open`, without blocking. This is called before lowering."""

    def find_runtime(self) -> str:
        """Name the device's runtime, or raise. This is called before any slow build."""
        return ""

    def check_version(self, runtime: str) -> str:
        """Say whether `runtime` can run programs built here, or raise if it cannot."""
        return "it does not state one, so only running a program can tell"

    def read_conditions(self) -> Conditions:
        return Conditions()
