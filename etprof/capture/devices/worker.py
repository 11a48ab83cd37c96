"""The process that holds the ExecuTorch runtime, which aborts on some inputs and must not take a notebook with it.

It is run by path and imports nothing of etprof's. It answers pickled (method name, arguments) requests from its
parent until its input closes.
"""

import ctypes
import gc
import importlib
import os
import pickle
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

Input = tuple[
    Any, str, tuple[int, ...]
]  # a value, and the dtype and dim order that the program states


class Worker:
    def start(
        self, threads: int, with_torch: bool, libraries: list[str]
    ) -> tuple[list[str], list[str]]:
        """The runtime's operators and backends. Without torch it starts in a fraction of a second."""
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
        portable_lib._unsafe_reset_threadpool(threads)  # the pool ignores torch.set_num_threads
        self.loaded: dict[bool, tuple[Any, Any]] = {}
        gc.disable()
        return portable_lib._get_operator_names(), portable_lib._get_registered_backend_names()

    def load(self, traced: bool, pte: str, ptd: str | None, method: str) -> None:
        """Only a new load resets mutable buffers. There is no debug buffer: with one, the runtime aborts easily."""
        self.unload(traced)
        verify = self.runtime.Verification.InternalConsistency
        program = self.runtime._load_program(
            pte, traced, 0, verify, **({"data_path": ptd} if ptd else {})
        )
        self.loaded[traced] = program, program.load_method(method)

    def unload(self, traced: bool) -> None:
        program, method = self.loaded.pop(traced, (None, None))
        del (
            method,
            program,
        )  # in this order: 1.5 crashes if a traced program is freed before its method

    def run(self, inputs: list[Input]) -> list[Any]:
        method, values = self.loaded[False][1], self._values(inputs)
        method.set_inputs(values)
        method.execute()
        return [self._exported(output) for output in method.get_outputs()]

    def time(
        self, traced: bool, inputs: list[Input], count: int, restart: str | None
    ) -> list[float | None]:
        """The milliseconds of `count` runs, and None for each that failed on the way.

        A cache that counts its own position fills up. Then the method `restart` is loaded again, to empty it.
        """
        program, method = self.loaded[traced]
        times: list[float | None] = []
        while len(times) < count:
            values = self._values(inputs)  # anew, since the program may write to them
            method.set_inputs(values)
            start = time.perf_counter_ns()
            try:
                method.execute()
                times.append((time.perf_counter_ns() - start) / 1e6)
            except RuntimeError:
                if not restart or times[-1:] == [None]:
                    raise
                times.append(None)
                count += 1
                _, method = self.loaded[traced] = program, program.load_method(restart)
        return times

    def dump(self, path: str) -> bool:
        """A second dump of one program aborts, so the program goes with the first."""
        recorded = bool(self.loaded[True][0].has_etdump())
        if recorded:
            self.loaded[True][0].write_etdump_result_to_file(path)
        self.unload(True)
        return recorded

    def function(self, module: str, name: str, *arguments: Any) -> Any:
        """Call into another library that can abort, such as a backend's simulator."""
        return getattr(importlib.import_module(module), name)(*arguments)

    def _values(self, inputs: list[Input]) -> list[Any]:
        values = []
        for value, dtype, order in inputs:
            if isinstance(value, np.ndarray):
                # The runtime reads memory as the program's layout, whatever the strides say.
                value = value.transpose(order).copy().transpose(np.argsort(order).tolist())
                value = (
                    self.torch.from_numpy(value).to(getattr(self.torch, dtype))
                    if self.torch
                    else value
                )
            values.append(value)
        return values

    def _exported(self, output: Any) -> Any:
        if self.torch and isinstance(output, self.torch.Tensor):
            return (output.float() if output.dtype == self.torch.bfloat16 else output).numpy()
        return np.array(output) if hasattr(output, "shape") else output


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(
        2, 1
    )  # whatever the runtime prints is kept as its last words, and cannot corrupt a reply
    worker = Worker()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        name, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = True, getattr(worker, name)(*arguments)
        except Exception as error:
            reply = False, f"{type(error).__name__}: {error}"
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
