"""Runs programs in the device's own Python, with the same worker as on this machine."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from etprof.devices import hardware, worker
from etprof.devices.process import WorkerProcess
from etprof.devices.remote.connection import ShellConnection
from etprof.devices.remote.shell import Shell, quote_program
from etprof.devices.runtime import (
    LLM_PREFIX,
    Runtime,
    RuntimeSession,
    uses_bfloat16,
    uses_llm_operators,
)
from etprof.devices.session import Runnable, Session
from etprof.errors import EtprofError
from etprof.upstream import toolchain

_WHEEL = "executorch==1.6.*"  # the first release whose runtime starts without torch


class PythonConnection(ShellConnection):
    can_step = True

    def __init__(self, shell: Shell, python: str | os.PathLike[str]) -> None:
        super().__init__(shell)
        self._python = quote_program(python)
        self._worker = shell.write("worker.py", Path(worker.__file__).read_text())

    def find_runtime(self) -> str:
        if not self.shell.ask(f"command -v {self._python}").strip():
            raise EtprofError(
                f"Starting the runtime on {self.address}",
                f"the device has no {self._python}",
                "install Python there; or pass python= with its path, or runner= with a native "
                "runner's, in etprof.Device",
            )
        with self.start_runtime(threads=1) as runtime:
            return runtime.machine.runtime

    def has_llm_operators(self) -> bool:
        try:
            with self.start_runtime(threads=1, with_llm=True) as runtime:
                return any(name.startswith(LLM_PREFIX) for name in runtime.operators)
        except EtprofError:
            return False

    def check_version(self, runtime: str) -> str:
        """Reject a runtime older than this machine's, since it may not load newer programs."""
        ours = toolchain.version("executorch") or "0"
        if Version(runtime.removeprefix("executorch ")).release[:2] < Version(ours).release[:2]:
            cause = f"the device has {runtime}, and programs are built here with {ours}"
            raise EtprofError("Checking the device", cause, self._install_advice())
        return f"it runs the programs of this machine's executorch {ours}"

    def _install_advice(self) -> str:
        """Use --no-deps to skip torch, which the device does not need. It does need libcudart."""
        pip = f"{self._python} -m pip install"
        needs = "numpy" if "Darwin" in self.machine.system else "numpy 'nvidia-cuda-runtime<14'"
        return f"on the device, run: {pip} {needs} && {pip} --no-deps '{_WHEEL}'"

    @contextmanager
    def open(self, runnable: Runnable, threads: int) -> Iterator[Session]:
        with_torch = any(map(uses_bfloat16, runnable.methods))
        with_llm = any(map(uses_llm_operators, runnable.methods))
        with self.start_runtime(threads, with_torch, with_llm) as runtime:
            yield RuntimeSession(runtime, runnable, self.shell.upload)

    @contextmanager
    def start_runtime(
        self, threads: int, with_torch: bool = False, with_llm: bool = False
    ) -> Iterator[Runtime]:
        """Start the runtime on the device. -B keeps Python from leaving bytecode files there."""
        script = (
            f"export OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS={threads}\n"
            f"{self._python} -B -W ignore {shlex.quote(self._worker)}"
        )
        advice = self._install_advice()
        if with_torch:
            advice = "install torch on the device too, which bfloat16 inputs and outputs need"
        elif with_llm:
            advice = "install torch on the device too, which ExecuTorch's LLM operators link to"
        with self.shell.running(script) as job:
            process = WorkerProcess(job)
            stage = f"Starting the runtime on {self.address}"
            found = process.call(stage, advice, "start", threads, with_torch, [], with_llm)
            machine = replace(self.machine, threads=threads, runtime=found["version"])
            if self.is_foreign(found["architecture"]):
                # An emulator may report the host's real processor, which the shell also sees.
                emulated = hardware.name_processor(found["cpuinfo"])
                if not emulated or emulated in self.machine.processor:
                    emulated = found["architecture"]
                system = f"{self.machine.system.partition(' ')[0]} {found['architecture']}"
                machine = replace(machine, processor=emulated, system=system, emulated=True)
            yield Runtime(process, machine, found["operators"], found["backends"])
