"""The real runtime, in a worker process. A worker that fails or dies becomes an `EtprofError`."""

import contextlib
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from etprof.capture import toolchain
from etprof.errors import EtprofError
from etprof.formats import etdump
from etprof.records.program import Method, Program, Value

RUN_TIMEOUT_S = 600
_BUILT_IN = (
    "aten::",
    "dim_order_ops::",
    "executorch_prim::",
    "quantized_decomposed::",
    "et_copy::",
)
_SCALARS = {"Int": int, "Double": float, "Bool": bool, "String": str, "Null": type(None)}
_LAST_WORDS = 6
_RUN_ADVICE = "check the inputs; if they are right, backend='portable' tells the backend's faults from the model's"
_MOST_SPARES = 2

Process = tuple["subprocess.Popen[bytes]", IO[bytes]]  # with the file that holds what it printed
_spares: dict[int, list[Process]] = defaultdict(
    list
)  # by owner, since a forked child must not share its parent's


def _spare(spares: list[Process]) -> Process | None:
    """Interrupting a notebook's kernel also ends its idle workers."""
    while spares:
        process, log = spares.pop()
        if process.poll() is None:
            return process, log
    return None


def _started(threads: int) -> Process:
    log = tempfile.TemporaryFile()  # noqa: SIM115
    command = [sys.executable, "-P", "-W", "ignore", str(Path(__file__).with_name("worker.py"))]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": str(threads)}
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment
    ), log


class Worker:
    """One worker process. It is never left running anything when the `with` block ends."""

    def __init__(self, threads: int, with_torch: bool = False) -> None:
        # On 1.5 a worker must import torch, which takes seconds, so one that ended well is kept for the next use.
        self._spares = (
            _spares[os.getpid()] if toolchain.check_pair().startswith("executorch 1.5") else None
        )
        self._process, self._log = _spare(self._spares or []) or _started(threads)
        libraries = (
            sorted(sys.modules["torch"].ops.loaded_libraries)
            if with_torch and "torch" in sys.modules
            else []
        )
        try:
            advice = f"run `etprof doctor`, or reinstall: {toolchain.INSTALL}"
            self.operators, self.backends = self.call(
                "Starting the runtime", advice, "start", threads, with_torch, libraries
            )
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None and self._spares is not None and len(self._spares) < _MOST_SPARES:
            with contextlib.suppress(EtprofError):
                for traced in (False, True):
                    self.call("Unloading the program", "", "unload", traced)
                self._spares.append((self._process, self._log))
                return
        self.close()

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(BrokenPipeError), self._process, self._log:
            pass

    def call(self, stage: str, advice: str, name: str, *arguments: Any, runs: int = 1) -> Any:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        start = os.fstat(self._log.fileno()).st_size
        try:
            pickle.dump((name, arguments), requests, pickle.HIGHEST_PROTOCOL)
            requests.flush()
            if select.select([replies], [], [], RUN_TIMEOUT_S * runs)[0]:
                succeeded, reply = pickle.load(replies)
            else:
                self._process.kill()
                succeeded, reply = (
                    False,
                    f"the runtime took over {RUN_TIMEOUT_S} s for one run, which is the limit",
                )
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            code = self._process.wait()
            how = f"{signal.Signals(-code).name}" if code < 0 else f"exit code {code}"
            succeeded, reply = False, f"the runtime's worker process died ({how})"
        if succeeded:
            return reply
        # 1.5 puts only a hex code in its exceptions, and the reason in its log.
        words = (
            os.pread(self._log.fileno(), 1 << 20, start)
            .decode(errors="replace")
            .strip()
            .splitlines()
        )
        words = [
            line for line in words if "with type id" not in line
        ]  # one for each argument, after the reason
        last = "\n".join(line[:300] for line in words[-_LAST_WORDS:])
        raise EtprofError(
            stage, reply[:1000] + (f". Its last words:\n{last}" if last else ""), advice
        )


class Runtime(Worker):
    """A worker with the first method of one program loaded."""

    def __init__(self, pte: Path, program: Program, threads: int, ptd: Path | None = None) -> None:
        self.method = method = program.methods[0]
        if program.needs_ptd and not ptd:
            raise EtprofError(
                "Loading the program",
                f"the weights of {pte.name} are in a .ptd file",
                "pass it as ptd=",
            )
        if method.arena_bytes > (
            memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        ):
            cause = (
                f"it plans {method.arena_bytes:,} bytes of memory, and this machine has {memory:,}"
            )
            raise EtprofError(
                "Loading the program",
                cause,
                "etprof.inspect(pte=...) describes it without running it",
            )
        operators = {
            each.name for each in method.instructions if not (each.delegated or each.control)
        }
        bfloat16 = any(value.dtype == "bfloat16" for value in (*method.inputs, *method.outputs))
        super().__init__(
            threads, bfloat16 or not all(name.startswith(_BUILT_IN) for name in operators)
        )
        self._threads = threads
        self._source = str(pte), ptd and str(ptd), method.name
        self._kept: list[bool] = []  # for each traced run, whether it was timed or a warm-up
        try:
            missing = sorted(operators - set(self.operators))
            missing += sorted(
                {each.name for each in method.instructions if each.delegated} - set(self.backends)
            )
            if missing:
                advice = (
                    "etprof.inspect(pte=...) describes it, and adds times from a device's etdump=. "
                    "For a custom operator, import its kernel library first"
                )
                raise EtprofError(
                    "Loading the program",
                    f"this machine's runtime lacks {', '.join(missing)}",
                    advice,
                )
            self.reset()
        except BaseException:
            self.close()
            raise

    def reset(self, traced: bool = False) -> None:
        advice = "export the program again with this ExecuTorch, and check that any .ptd is its own"
        self.call("Loading the program", advice, "load", traced, *self._source)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        outputs: list[Any] = self.call(
            "Running the program", _RUN_ADVICE, "run", fitted(inputs, self.method)
        )
        return outputs

    def time(self, inputs: Sequence[Any], count: int, traced: bool = False) -> list[float]:
        """The milliseconds of `count` runs, after one that warms the caches."""
        if traced and not self._kept:
            self.reset(traced=True)
        stateful = any(tensor.role == "state" for tensor in self.method.tensors)
        request = (
            "time",
            traced,
            fitted(inputs, self.method),
            count + 1,
            self.method.name if stateful else None,
        )
        times: list[float | None] = self.call(
            "Running the program", _RUN_ADVICE, *request, runs=count + 1
        )
        times[next(index for index, each in enumerate(times) if each is not None)] = None
        self._kept += [each is not None for each in times if traced]
        return [each for each in times if each is not None]

    def dump(self, path: Path) -> None:
        """Write the traced runs as an ETDump."""
        if not self.call("Writing the ETDump", "check the folder's free space", "dump", str(path)):
            cause = "this build of executorch has no event tracer, so its trace is empty"
            raise EtprofError("Tracing", cause, f"use a Linux wheel: {toolchain.INSTALL}")
        etdump.finish(path, self._kept, f"{toolchain.cpu()}, threads={self._threads}")
        self._kept = []


def fitted(inputs: Sequence[Any], method: Method) -> list[tuple[Any, str, tuple[int, ...]]]:
    """`inputs`, checked against what the method states: the runtime aborts on some mistakes, and misreads others."""

    def wrong(cause: str) -> EtprofError:
        return EtprofError(
            "Reading the inputs", cause, f"pass ({', '.join(map(str, method.inputs))})"
        )

    tensors = [value for value in method.inputs if value.shape is not None]
    if len(inputs) == len(tensors) < len(method.inputs) and all(
        isinstance(each, np.ndarray) for each in inputs
    ):
        given = iter(inputs)  # scalars are frozen at export, yet must be passed
        inputs = [value.frozen if value.shape is None else next(given) for value in method.inputs]
    if len(inputs) != len(method.inputs):
        raise wrong(f"{method.name} takes {len(method.inputs)} inputs, and got {len(inputs)}")
    result = []
    for number, (given_value, value) in enumerate(zip(inputs, method.inputs)):
        if not _fits(given_value, value):
            is_array = isinstance(given_value, np.ndarray)
            got = f"{given_value.dtype}{list(given_value.shape)}" if is_array else repr(given_value)
            raise wrong(f"input {number} is {got}, and the program takes {value}")
        cast = given_value.astype("float16") if value.dtype == "float16" else given_value
        result.append((cast, value.dtype, value.dim_order))
    return result


def _fits(given: Any, value: Value) -> bool:
    if value.shape is None:
        return isinstance(given, _SCALARS.get(value.dtype, object)) and given == value.frozen
    if not isinstance(given, np.ndarray) or given.ndim != len(value.shape):
        return False
    narrowed = value.dtype in ("float16", "bfloat16") and given.dtype == np.float32
    sizes = all(
        size <= bound if value.dynamic else size == bound
        for size, bound in zip(given.shape, value.shape)
    )
    return sizes and (narrowed or str(given.dtype) == value.dtype)
