"""A `Session` that runs programs on the ExecuTorch runtime, through a worker process."""

import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from etprof.devices import warm_up, worker
from etprof.devices.process import WorkerProcess
from etprof.devices.session import Recording, Runnable, Scenario, Session, Step
from etprof.devices.signature import check_inputs, keeps_state
from etprof.devices.spool import Spool
from etprof.errors import EtprofError, Kind, space_advice, stage
from etprof.formats import etdump
from etprof.records.measurement import HOST, REMOTE, FixedWorkload, Machine
from etprof.records.program import Method
from etprof.upstream import toolchain

LLM_PREFIX = "llama::"  # the namespace of ExecuTorch's operators for language models
_RUNNING = "Running the program"
_RUN_ADVICE = (
    "check the inputs; if they are right, backend='portable' shows whether the backend or the "
    "model is at fault"
)


@dataclass(frozen=True)
class Runtime:
    """A worker that has started the runtime, and the operators and backends that it has."""

    worker: WorkerProcess
    machine: Machine
    operators: list[str]
    backends: list[str]


class RuntimeSession(Session):
    """`place` makes a local file available to the worker, and returns its path there."""

    def __init__(
        self, runtime: Runtime, runnable: Runnable, place: Callable[[Path], str] = str
    ) -> None:
        check_weights(runnable)
        for method in runnable.methods:
            _check_kernels(method, runtime)
        names = [method.name for method in runnable.methods]
        self._worker, self.machine = runtime.worker, runtime.machine
        self._methods = {each.name: each for each in runnable.program.methods}
        self._source = place(runnable.pte), runnable.ptd and place(runnable.ptd), *names
        # The step that each block of the dump belongs to, or None for a warm-up or failed run.
        self._traced_steps: list[int | None] = []
        # The last timed scenario and its shortest step's time, keyed by whether it was traced.
        self._last: dict[bool, tuple[Scenario, float]] = {}
        self._fastest_run_ms = math.inf
        self._load(traced=False)

    def outputs(self, scenario: Scenario) -> list[list[Any]]:
        if self._keeps_state(scenario):
            self._load(traced=False)
        return self._worker.call(_RUNNING, _RUN_ADVICE, "run", self._check(scenario))

    def restart(self) -> None:
        if any(map(keeps_state, self._methods.values())):
            self._load(traced=False)

    def advance(self, step: Step, spooled: bool = False) -> Sequence[Any]:
        request = _RUNNING, _RUN_ADVICE, "run", self._check([step])
        if not spooled:
            return self._worker.call(*request)[0]
        spool = Spool()
        with stage("Keeping the layers' tensors", space_advice()):
            (spool.values,) = self._worker.call(*request, keep=spool.keep)
        return spool

    def time(self, scenario: Scenario, runs: int) -> list[list[float]]:
        return _times_by_step(self._repeat(scenario, runs, traced=False), scenario, runs)

    def time_fixed_workload(self, samples: int, longest_ms: float) -> FixedWorkload | None:
        # A sample lasts as long as a run, so that other processes interrupt the two equally often.
        sample_ms = min(self._fastest_run_ms, longest_ms)
        request = "fixed_workload", self.machine.threads or 1, samples, sample_ms
        name, times = self._worker.call("Timing the machine", "run etprof doctor", *request)
        return FixedWorkload(name, tuple(times))

    def timed_outputs(self, step: Step) -> list[Any]:
        if self._keeps_state([step]):
            return super().timed_outputs(step)
        return self._worker.call(_RUNNING, _RUN_ADVICE, "last_outputs", step[0])

    def trace(self, scenario: Scenario, runs: int) -> list[list[float]]:
        if not self._traced_steps:
            self._load(traced=True)
        is_warm = not self._warm_ups(scenario, traced=True)
        attempts = self._repeat(scenario, runs, traced=True)
        for attempt in attempts:
            if len(attempt) < len(scenario):
                self._traced_steps += [None] * (len(attempt) + 1)  # the failed step is logged too
            elif is_warm:
                self._traced_steps += range(len(scenario))
            else:
                self._traced_steps += [None] * len(scenario)
                is_warm = True
        return _times_by_step(attempts, scenario, runs)

    def collect_traces(self) -> list[Recording]:
        content = self._worker.call("Writing the ETDump", space_advice(), "dump")
        if not content:
            cause = "this build of executorch has no event tracer, so its trace is empty"
            raise EtprofError("Tracing", cause, f"use a Linux wheel: {toolchain.INSTALL}")
        steps, self._traced_steps = self._traced_steps, []
        return split_dump(content, steps, self.machine)

    def peak_rss_bytes(self, scenario: Scenario) -> int | None:
        return self._worker.call("Measuring memory", "", "added_memory")

    def _load(self, traced: bool) -> None:
        advice = "export the program again with this ExecuTorch, and check that any .ptd is its own"
        self._worker.call("Loading the program", advice, "load", traced, *self._source)
        self._last.pop(traced, None)

    def _warm_ups(self, scenario: Scenario, traced: bool) -> int:
        """Count the warm-up runs. A remote device always needs one: its clock slows when idle."""
        last_scenario, last_ms = self._last.get(traced, ((), 0.0))
        if self.machine.address or last_scenario is not scenario:
            return 1
        return warm_up.runs_needed(last_ms)

    def _repeat(self, scenario: Scenario, runs: int, traced: bool) -> list[list[float]]:
        runs += self._warm_ups(scenario, traced)
        request = "time", traced, self._check(scenario), runs, self._keeps_state(scenario)
        attempts = self._worker.call(_RUNNING, _RUN_ADVICE, *request, runs=runs)
        self._last[traced] = scenario, min(attempts[-1])
        whole_runs = [sum(attempt) for attempt in attempts if len(attempt) == len(scenario)]
        self._fastest_run_ms = min(self._fastest_run_ms, *whole_runs)
        return attempts

    def _check(self, scenario: Scenario) -> list[worker.Step]:
        return [(name, check_inputs(inputs, self._methods[name])) for name, inputs in scenario]

    def _keeps_state(self, scenario: Scenario) -> bool:
        return any(keeps_state(self._methods[name]) for name, _ in scenario)


def _times_by_step(attempts: list[list[float]], scenario: Scenario, runs: int) -> list[list[float]]:
    """Each step's milliseconds, without the warm-up and the runs that failed."""
    whole = [attempt for attempt in attempts if len(attempt) == len(scenario)]
    return [list(step) for step in zip(*whole[-runs:])]


def split_dump(content: bytes, steps: list[int | None], machine: Machine) -> list[Recording]:
    """Split a dump into one per step, without warm-ups. `steps` gives each block's step."""
    recordings = []
    with (
        stage("Reading the ETDump", "check the free space, here and on any device"),
        tempfile.NamedTemporaryFile(prefix="etprof-") as scratch,
    ):
        path = Path(scratch.name)
        for step in sorted({each for each in steps if each is not None}):
            path.write_bytes(content)
            etdump.finish(path, [each == step for each in steps], stamp_of(machine))
            origin = REMOTE if machine.address else HOST
            trace = replace(etdump.read(path, origin=origin), machine=machine)
            recordings.append(Recording(trace, path.read_bytes()))
    return recordings


def stamp_of(machine: Machine) -> str:
    """Return the text that etprof appends to its own dumps to record where they were made."""
    place = f" at {machine.address}" if machine.address else ""
    return f"{machine.processor}{place}, threads={machine.threads}"


def operators_of(method: Method) -> set[str]:
    return {each.name for each in method.instructions if not (each.delegated or each.control)}


def uses_llm_operators(method: Method) -> bool:
    return any(name.startswith(LLM_PREFIX) for name in operators_of(method))


def uses_bfloat16(method: Method) -> bool:
    """If so, the worker needs torch, because numpy has no bfloat16."""
    return any(value.dtype == "bfloat16" for value in (*method.inputs, *method.outputs))


def check_weights(runnable: Runnable) -> None:
    if runnable.program.needs_ptd and not runnable.ptd:
        cause = f"the weights of {runnable.pte.name} are in a .ptd file"
        raise EtprofError("Loading the program", cause, "pass it as ptd=")


def _check_kernels(method: Method, runtime: Runtime) -> None:
    delegates = {each.name for each in method.instructions if each.delegated}
    missing = sorted(operators_of(method).difference(runtime.operators))
    missing += sorted(delegates.difference(runtime.backends))
    if not missing:
        return
    if runtime.machine.address:
        cause = f"the runtime on {runtime.machine.address} lacks {', '.join(missing)}"
        advice = "build an executor_runner that has it, and pass that as runner=, in etprof.Device"
    else:
        cause = f"this machine's runtime lacks {', '.join(missing)}"
        advice = "etprof.inspect(pte=...) describes it, and adds times from a device's etdump=. "
        if missing[0].startswith("aten::"):
            advice += "To run it here, write that layer with other operators"
        else:
            advice += "For a custom operator, import its kernel library first"
    raise EtprofError(
        "Loading the program", cause, advice, kind=Kind.MISSING_KERNEL, operator=missing[0]
    )
