"""Starts and talks to child processes, and turns their failures into an `EtprofError`."""

import contextlib
import os
import select
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO, Any

from etprof.devices import worker
from etprof.errors import EtprofError, Kind

RUN_TIMEOUT_S = 600
_EXIT_TIMEOUT_S = 5
_STDERR_LINES = 6
# The signals that mean a process crashed. Any other signal was sent to it from outside.
_CRASHES = ("SIGSEGV", "SIGABRT", "SIGFPE", "SIGBUS", "SIGILL", "SIGTRAP")


class Child:
    """A child process with pipes for requests and replies. Its stderr goes to a temporary file."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], **options: Any
    ) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | dict(environment),
            **options,
        )
        assert self.process.stdin and self.process.stdout
        self.requests: IO[bytes] = self.process.stdin
        self.replies: IO[bytes] = self.process.stdout

    def kill(self) -> None:
        self.process.kill()

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(BrokenPipeError), self.process, self._log:
            pass  # leaving the block closes the pipes and waits

    def wait(self) -> int:
        """Wait for the process and return its exit code. Kill it if it does not exit soon."""
        try:
            return self.process.wait(_EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.kill()
            return self.process.wait()

    def describe_end(self) -> str:
        """Describe how the process ended, such as "SIGSEGV" or "exit code 1"."""
        code = self.wait()
        return signal.Signals(-code).name if code < 0 else f"exit code {code}"

    def log_size(self) -> int:
        return os.fstat(self._log.fileno()).st_size

    def read_log(self, start: int = 0) -> str:
        return os.pread(self._log.fileno(), self.log_size(), start).decode(errors="replace")


class WorkerProcess:
    """A child that runs worker.py, here or on a device."""

    def __init__(self, child: Child) -> None:
        self.child = child

    def close(self) -> None:
        self.child.close()

    def call(
        self, stage: str, advice: str, name: str, *arguments: Any, runs: int = 1, keep: Any = None
    ) -> Any:
        """Call the method `name` of the worker. `stage` and `advice` are for the error.

        `keep` is passed on to `worker.receive`.
        """
        # If starting fails, the reason may be in what the worker printed before this request.
        log_start = 0 if name == "start" else self.child.log_size()
        failure, reply = self._exchange((name, arguments), RUN_TIMEOUT_S * runs, keep)
        if failure is None:
            return reply
        if name == "start" and failure in (Kind.REFUSED, Kind.CRASHED):
            failure = Kind.OTHER  # no program has been loaded yet, so none is at fault
        # ExecuTorch 1.5 puts only a hex code in its exceptions, and logs the reason to stderr.
        cause = with_stderr(reply, self.child.read_log(log_start))
        raise EtprofError(stage, cause, advice, kind=Kind(failure))

    def _exchange(self, request: Any, timeout_s: float, keep: Any) -> tuple[str | None, Any]:
        """Send a request, and return (None, result) or (kind of failure, cause)."""
        try:
            worker.send(self.child.requests, request)
            answered, _, _ = select.select([self.child.replies], [], [], timeout_s)
            if answered:
                return worker.receive(self.child.replies, keep)
        except (BrokenPipeError, ValueError):
            end = self.child.describe_end()
            kind = Kind.CRASHED if end in _CRASHES else Kind.KILLED
            return kind, f"the runtime's worker process died ({end})"
        self.child.kill()
        cause = f"the runtime took over {RUN_TIMEOUT_S} s for one run, which is the limit"
        return Kind.TIMEOUT, cause


def with_stderr(cause: str, log: str) -> str:
    # After the reason, the runtime logs a line for each argument of the failed kernel.
    lines = [line[:300] for line in log.strip().splitlines() if "with type id" not in line]
    if not lines:
        return cause[:1000]
    return "\n".join([f"{cause[:1000]}. The end of its stderr:", *lines[-_STDERR_LINES:]])
