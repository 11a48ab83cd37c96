"""Runs programs on this machine, in a worker process so that a crash cannot kill the notebook."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace

from etprof.devices import hardware, worker
from etprof.devices.process import Child, WorkerProcess
from etprof.devices.runtime import (
    LLM_PREFIX,
    Runtime,
    RuntimeSession,
    operators_of,
    uses_bfloat16,
    uses_llm_operators,
)
from etprof.devices.session import Connection, Runnable, Session
from etprof.errors import EtprofError
from etprof.records.device import Device
from etprof.records.measurement import Machine
from etprof.records.program import Method
from etprof.upstream import toolchain

_BUILT_IN = (
    "aten::",
    "dim_order_ops::",
    "executorch_prim::",
    "quantized_decomposed::",
    "et_copy::",
    LLM_PREFIX,
)
_MOST_SPARES = 2

# On ExecuTorch 1.5 a worker must import torch, which takes seconds, so healthy workers are reused.
# They are keyed by process id, because a forked child must not use its parent's workers.
_spares: dict[int, list[WorkerProcess]] = defaultdict(list)


def connect(device: Device) -> AbstractContextManager[Connection]:
    return closing(ThisMachine())


class ThisMachine(Connection):
    can_step = True

    def __init__(self) -> None:
        # By thread count, the workers that were launched in advance for `open`.
        self._early: dict[int, list[WorkerProcess]] = defaultdict(list)

    def expect_program(self, threads: int, count: int = 1) -> None:
        """Launch the workers now, so that they start up while the model is being lowered."""
        while len(self._early[threads]) < count and not _spares[os.getpid()]:
            self._early[threads].append(launch_worker(threads))

    def close(self) -> None:
        for workers in self._early.values():
            for process in workers:
                process.close()

    def usable_cores(self) -> int | None:
        if hasattr(os, "sched_getaffinity"):  # macOS has no CPU affinity
            return len(os.sched_getaffinity(0))
        return os.cpu_count()

    def has_llm_operators(self) -> bool:
        return True

    @contextmanager
    def open(self, runnable: Runnable, threads: int) -> Iterator[Session]:
        method = runnable.program.methods[0]
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if method.arena_bytes > memory:
            raise EtprofError(
                "Loading the program",
                f"it plans {method.arena_bytes:,} bytes of memory, and this machine has {memory:,}",
                "etprof.inspect(pte=...) describes it without running it",
            )
        early = self._early[threads].pop() if self._early[threads] else None
        with start_runtime(threads, *needs_of(runnable.methods), early) as runtime:
            yield RuntimeSession(runtime, runnable)

    def read_conditions(self) -> hardware.Conditions:
        return hardware.read_conditions(hardware.run_here(hardware.CONDITIONS))


def describe(threads: int) -> Machine:
    return replace(hardware.this_machine(), threads=threads)


def needs_of(methods: Sequence[Method]) -> tuple[bool, bool]:
    """Whether a worker needs torch, and the operators for language models, to run these."""
    return any(map(_needs_torch, methods)), any(map(uses_llm_operators, methods))


def _needs_torch(method: Method) -> bool:
    """The worker needs torch for bfloat16 tensors, and to load custom operator libraries."""
    is_built_in = all(name.startswith(_BUILT_IN) for name in operators_of(method))
    return uses_bfloat16(method) or not is_built_in


@contextmanager
def start_runtime(
    threads: int,
    with_torch: bool = False,
    with_llm: bool = False,
    launched: WorkerProcess | None = None,
) -> Iterator[Runtime]:
    """Start the runtime in a worker. When the block ends, the worker is killed or kept idle."""
    libraries = []
    if with_torch and "torch" in sys.modules:
        libraries = sorted(sys.modules["torch"].ops.loaded_libraries)
    process = launched or _take_spare() or launch_worker(threads)
    try:
        advice = f"run `etprof doctor`, or reinstall: {toolchain.INSTALL}"
        request = "start", threads, with_torch, libraries, with_llm
        found = process.call("Starting the runtime", advice, *request)
        yield Runtime(process, describe(threads), found["operators"], found["backends"])
        _keep_as_spare(process)
    finally:
        if process not in _spares[os.getpid()]:
            process.close()


def launch_worker(threads: int) -> WorkerProcess:
    command = [sys.executable, "-P", "-W", "ignore", worker.__file__]
    return WorkerProcess(
        Child(command, {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": str(threads)})
    )


def _take_spare() -> WorkerProcess | None:
    spares = _spares[os.getpid()]
    while spares:
        spare = spares.pop()
        if spare.child.process.poll() is None:  # interrupting a Jupyter kernel kills idle workers
            return spare
    return None


def _keep_as_spare(process: WorkerProcess) -> None:
    spares = _spares[os.getpid()]
    if toolchain.check_pair().startswith("executorch 1.5") and len(spares) < _MOST_SPARES:
        with suppress(EtprofError):
            for traced in (False, True):
                process.call("Unloading the program", "", "unload", traced)
            spares.append(process)
