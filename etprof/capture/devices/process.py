"""The parent's end of a worker process. A worker that fails or dies becomes an `EtprofError`."""

import contextlib
import os
import select
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from etprof.capture.devices import worker
from etprof.errors import EtprofError

RUN_TIMEOUT_S = 600
_LAST_WORDS = 6


class WorkerProcess:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | dict(environment),
        )

    def close(self) -> None:
        self.process.kill()
        with contextlib.suppress(BrokenPipeError), self.process, self._log:
            pass  # leaving the block closes the pipes and waits

    def call(self, stage: str, advice: str, name: str, *arguments: Any, runs: int = 1) -> Any:
        """Call the method `name` of the worker. `stage` and `advice` are for the error."""
        log_start = os.fstat(self._log.fileno()).st_size
        succeeded, reply = self._exchange((name, arguments), RUN_TIMEOUT_S * runs)
        if succeeded:
            return reply
        cause = reply[:1000]
        # 1.5 puts only a hex code in its exceptions, and the reason in its log.
        if words := last_words(os.pread(self._log.fileno(), 1 << 20, log_start)):
            cause += f". Its last words:\n{words}"
        raise EtprofError(stage, cause, advice)

    def _exchange(self, request: Any, timeout_s: float) -> tuple[bool, Any]:
        assert self.process.stdout
        try:
            worker.send(self.process.stdin, request)
            answered, _, _ = select.select([self.process.stdout], [], [], timeout_s)
            if answered:
                return worker.receive(self.process.stdout)
        except (BrokenPipeError, ValueError):
            code = self.process.wait()
            how = signal.Signals(-code).name if code < 0 else f"exit code {code}"
            return False, f"the runtime's worker process died ({how})"
        self.process.kill()
        return False, f"the runtime took over {RUN_TIMEOUT_S} s for one run, which is the limit"


def last_words(log: bytes) -> str:
    lines = log.decode(errors="replace").strip().splitlines()
    # After the reason, the runtime logs a line for each argument of the failed kernel.
    lines = [line for line in lines if "with type id" not in line]
    return "\n".join(line[:300] for line in lines[-_LAST_WORDS:])
