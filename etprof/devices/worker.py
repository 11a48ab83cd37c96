"""The worker process that hosts the ExecuTorch runtime, which can abort on bad input.

This file imports nothing from etprof, and needs only numpy and executorch. Each request calls a
method of `Worker`, until stdin closes. A message is a line of JSON followed by its arrays' bytes.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import gc
import importlib.metadata
import json
import math
import os
import platform
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

Input = tuple[Any, str, list[int]]  # a value, and the dtype and dim order that the program states
Step = tuple[str, list[Input]]


def send(stream: Any, message: Any) -> None:
    payloads: list[Any] = []

    def describe(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            payloads.append(value.ravel().view(np.uint8).data)  # no copy, if it is contiguous
            return {"array": value.dtype.str, "shape": value.shape}
        if isinstance(value, bytes):
            payloads.append(value)
            return {"bytes": len(value)}
        return value.item() if isinstance(value, np.generic) else str(value)

    stream.write(json.dumps(message, default=describe).encode() + b"\n")
    stream.writelines(payloads)
    stream.flush()


def receive(stream: Any, keep: Any = None) -> Any:
    """Read one message. Raises `ValueError` if it is truncated or malformed.

    `keep` is given each array as it arrives, and its result takes the array's place.
    """

    def fill(entry: dict[str, Any]) -> Any:
        if "array" in entry:
            dtype, shape = np.dtype(entry["array"]), entry["shape"]
            payload = bytearray(dtype.itemsize * math.prod(shape))
            if stream.readinto(payload) < len(payload):
                raise ValueError("the message is cut short")
            array = np.frombuffer(payload, dtype).reshape(shape)  # which refuses Python objects
            return keep(array) if keep else array
        return stream.read(entry["bytes"]) if "bytes" in entry else entry

    return json.loads(stream.readline(), object_hook=fill)


def peak_memory() -> int:
    """Return this process's peak RSS. On Linux, getrusage would include the parent's peak."""
    if sys.platform == "darwin":
        import resource  # imported here because Windows lacks it, and etprof reads dumps there

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kib)


def trim_heap() -> None:
    """Ask glibc to return freed memory to the operating system."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def reset_peak_memory() -> None:
    trim_heap()  # otherwise a program could reuse freed memory without the RSS growing
    with contextlib.suppress(OSError):  # only Linux can reset the peak
        Path("/proc/self/clear_refs").write_text("5")


def time_matmuls(samples: int, sample_ms: float) -> list[float]:
    """Run the fixed workload. Each sample is the mean time of a matmul over `sample_ms`.

    Saved profiles are compared using it, so any change here needs a new name in `fixed_workload`.
    """
    left, right = np.ones((256, 128), np.float32), np.ones((128, 128), np.float32)
    product = left @ right  # this is the warm-up too
    times = []
    for _ in range(samples):
        start, count, elapsed_ms = time.perf_counter_ns(), 0, 0.0
        while count == 0 or elapsed_ms < sample_ms:
            np.matmul(left, right, out=product)
            count += 1
            elapsed_ms = (time.perf_counter_ns() - start) / 1e6
        times.append(elapsed_ms / count)
    return times


class Loaded:
    """A program, and those of its methods that have been loaded."""

    def __init__(self, program: Any) -> None:
        self.program = program
        self.methods: dict[str, Any] = {}

    def method(self, name: str) -> Any:
        if name not in self.methods:
            self.methods[name] = self.program.load_method(name)
        return self.methods[name]


class Worker:
    def start(
        self, threads: int, with_torch: bool, libraries: list[str], with_llm: bool = False
    ) -> dict[str, Any]:
        """Import the runtime, and describe it and this machine. It is faster without torch."""
        os.environ["EXECUTORCH_PYBINDINGS_TENSOR_OUTPUT"] = "torch" if with_torch else "executorch"
        from executorch.extension.pybindings import portable_lib

        self.runtime, self.torch = portable_lib, sys.modules.get("torch")
        if self.torch:
            import executorch.kernels.quantized  # noqa: F401

            for library in libraries:
                self.torch.ops.load_library(library)
        else:
            for kernels in Path(portable_lib.__file__).parents[2].glob("lib/*kernels_quantized.*"):
                ctypes.CDLL(str(kernels))
        if with_llm:
            # These link to torch's C++ libraries, so torch must be installed, but not imported.
            folder = Path(portable_lib.__file__).parents[1] / "llm" / "custom_ops"
            for kernels in folder.glob("*custom_ops_aot_lib.*"):
                ctypes.CDLL(str(kernels))
        portable_lib._unsafe_reset_threadpool(threads)  # the pool ignores torch.set_num_threads
        self.loaded: dict[bool, Loaded] = {}  # keyed by whether the program is traced
        gc.disable()
        cpuinfo = Path("/proc/cpuinfo")
        found = {
            "operators": portable_lib._get_operator_names(),
            "backends": portable_lib._get_registered_backend_names(),
            "version": f"executorch {importlib.metadata.version('executorch')}",
            "architecture": platform.machine(),
            "cpuinfo": cpuinfo.read_text() if cpuinfo.exists() else "",
        }
        reset_peak_memory()
        self.idle_bytes = peak_memory()
        return found

    def added_memory(self) -> int:
        """Return how far the peak RSS has risen since `start`."""
        return peak_memory() - self.idle_bytes

    def load(self, traced: bool, pte: str, ptd: str | None, *methods: str) -> None:
        """Load or reload the program. Reloading is the only way to reset mutable buffers.

        No debug buffer is used, because it easily makes the runtime abort.
        """
        self.unload(traced)
        verify, debug_buffer_size = self.runtime.Verification.InternalConsistency, 0
        weights = {"data_path": ptd} if ptd else {}
        program = self.runtime._load_program(pte, traced, debug_buffer_size, verify, **weights)
        self.loaded[traced] = Loaded(program)
        # Loading a method writes its buffers' initial values. Done later, that would overwrite
        # the state that it shares with a method that has run already.
        for name in methods:
            self.loaded[traced].method(name)

    def unload(self, traced: bool) -> None:
        if traced in self.loaded:
            # ExecuTorch 1.5 crashes if a traced program is freed before its methods.
            self.loaded[traced].methods.clear()
            del self.loaded[traced]

    def run(self, scenario: list[Step]) -> list[list[Any]]:
        loaded = self.loaded[False]
        return [self._exchange(loaded.method(name), inputs) for name, inputs in scenario]

    def last_outputs(self, name: str) -> list[Any]:
        """Return the outputs of the method's last untraced run."""
        return [self._to_numpy(each) for each in self.loaded[False].method(name).get_outputs()]

    def time(self, traced: bool, scenario: list[Step], runs: int, stateful: bool) -> list[Any]:
        """Time the scenario. For each attempt, return the milliseconds of the successful steps.

        A KV cache that tracks its own position eventually fills up, which makes a step fail.
        Reloading the methods empties it, and the run is then tried once more.
        """
        loaded = self.loaded[traced]
        attempts: list[list[float]] = []
        may_fail = stateful
        time_step = self._time_execution if len(scenario) == 1 else self._time_exchange
        while runs:
            attempts.append([])
            try:
                for name, inputs in scenario:
                    attempts[-1].append(time_step(loaded.method(name), inputs))
            except RuntimeError:
                if not may_fail:
                    raise
                may_fail = False
                names = list(loaded.methods)
                loaded.methods.clear()
                for name in names:
                    loaded.method(name)
            else:
                may_fail = stateful
                runs -= 1
        return attempts

    def _time_execution(self, method: Any, inputs: list[Input]) -> float:
        values = self._lay_out(inputs)  # a fresh copy, since the program may write to its inputs
        method.set_inputs(values)
        start = time.perf_counter_ns()
        method.execute()
        return (time.perf_counter_ns() - start) / 1e6

    def _time_exchange(self, method: Any, inputs: list[Input]) -> float:
        """Time a step including setting inputs and fetching outputs, as a real loop must do."""
        start = time.perf_counter_ns()
        self._exchange(method, inputs)
        return (time.perf_counter_ns() - start) / 1e6

    def _exchange(self, method: Any, inputs: list[Input]) -> list[Any]:
        values = self._lay_out(inputs)  # keep a reference: the runtime reads this memory as it runs
        method.set_inputs(values)
        method.execute()
        return [self._to_numpy(output) for output in method.get_outputs()]

    def fixed_workload(self, threads: int, samples: int, sample_ms: float) -> list[Any]:
        """Return the workload's name and times. As in a program, the slowest thread sets the time.

        It uses numpy, not the runtime, so that a slower runtime is not mistaken for a busy machine.
        """
        name = f"float32 matmul 256x128x128, numpy {np.__version__}, threads={threads}"
        with ThreadPoolExecutor() as pool:
            helpers = min(threads, os.cpu_count() or 1) - 1
            others = [pool.submit(time_matmuls, samples, sample_ms) for _ in range(helpers)]
            times = [time_matmuls(samples, sample_ms), *(each.result() for each in others)]
        return [name, np.max(times, axis=0).tolist()]

    def dump(self) -> bytes:
        """Return the ETDump (empty without a tracer), and unload: dumping twice would abort."""
        content = b""
        if self.loaded[True].program.has_etdump():
            with tempfile.NamedTemporaryFile(prefix="etprof-") as file:
                self.loaded[True].program.write_etdump_result_to_file(file.name)
                content = file.read()
        self.unload(True)
        return content

    def verify_bundle(self, path: str, name: str, cases: int, rtol: float, atol: float) -> None:
        """Run ExecuTorch's own check on each of a .bpte's test cases. It raises if one fails."""
        bundle = self.runtime._load_bundled_program_from_buffer(Path(path).read_bytes())
        for number in range(cases):
            bundle.verify_result_with_bundled_expected_output(name, number, rtol, atol)

    def function(self, module: str, name: str, *arguments: Any) -> Any:
        """Call into another library that can abort, such as a backend's simulator."""
        return getattr(importlib.import_module(module), name)(*arguments)

    def _lay_out(self, inputs: list[Input]) -> list[Any]:
        """Copy the inputs into the program's dim order, because the runtime ignores strides."""
        values = []
        for value, dtype, order in inputs:
            if isinstance(value, np.ndarray):
                value = value.transpose(order).copy().transpose(np.argsort(order).tolist())
                if self.torch:
                    value = self.torch.from_numpy(value).to(getattr(self.torch, dtype))
            values.append(value)
        return values

    def _to_numpy(self, output: Any) -> Any:
        if self.torch and isinstance(output, self.torch.Tensor):
            return (output.float() if output.dtype == self.torch.bfloat16 else output).numpy()
        # `get_outputs` has copied it already, so a later run cannot change it.
        return np.asarray(output) if hasattr(output, "shape") else output


def kind_of(error: Exception) -> str:
    """Classify an error as a value of `etprof.errors.Kind`, which this file cannot import."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "no-space"
    # The runtime's Python bindings raise a RuntimeError for each of its error codes.
    return "refused" if isinstance(error, RuntimeError) else "other"


def main() -> None:
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # send the runtime's stdout to stderr, so that it cannot corrupt a reply
    worker = Worker()
    while requests.peek(1):
        name, arguments = receive(requests)
        reply: tuple[str | None, Any]  # the kind of failure, if any; then the result or the cause
        try:
            reply = None, getattr(worker, name)(*arguments)
        except Exception as error:
            reply = kind_of(error), f"{type(error).__name__}: {error}"
        send(replies, reply)
        del reply  # free large outputs before the next request produces more
    os._exit(0)


if __name__ == "__main__":
    main()
