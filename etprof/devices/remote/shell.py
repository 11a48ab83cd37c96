"""A shell on a device. It holds the device's lock, keeps a folder there, and starts jobs.

One connection, the keeper, stays open throughout and runs keeper.sh. Each job is a script in the
folder, run over its own connection. So the user's text never reaches the login shell, whose quoting
rules are unknown.
"""

import contextlib
import itertools
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import IO

from etprof.devices.process import Child, with_stderr
from etprof.errors import EtprofError, Kind, stage

ANSWER_TIMEOUT_S = 15
SILENCE_LIMIT_S = 120  # with no heartbeat for this long, the device cleans up
STALE_LOCK_S = 10
_HEARTBEAT_S = 3
_POLL_S = 0.5
_MARK = b"-- etprof --"  # marks the end of each answer, and of any login script's output
_SIGNALLED = 128  # a shell reports a signal as this plus its number
_SPACE_ADVICE = "free some space there, or set TMPDIR on the device to a folder that has room"


@dataclass(frozen=True)
class Transport:
    """How a kind of device is reached.

    One shell command is appended to `command`, as a single argument. It must run on the device with
    no terminal, and its input, output and exit code must pass unchanged.
    """

    command: Sequence[str]
    # Maps a phrase in the client's stderr to advice. The first match wins; the last key is "".
    advice: Mapping[str, str]


class Client(Child):
    """An ssh or adb process. It has no terminal, so it cannot prompt and survives Ctrl-C."""

    def __init__(self, transport: Transport, remote_command: str) -> None:
        super().__init__([*transport.command, remote_command], {}, start_new_session=True)

    def kill(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)

    def read_to_mark(self) -> str | None:
        """Return the output up to the next `_MARK`, or None if the client exits or times out."""
        timer = threading.Timer(ANSWER_TIMEOUT_S, self.kill)
        timer.start()
        lines: list[bytes] = []
        try:
            for line in self.replies:
                if line.rstrip().endswith(_MARK):
                    return b"".join(lines).decode(errors="replace")
                lines.append(line)
        finally:
            timer.cancel()
        return None


class Job(Client):
    """One script, running on the device."""

    def __init__(self, shell: "Shell", script_path: str) -> None:
        super().__init__(shell.transport, f"exec sh {shlex.quote(script_path)}")
        self._shell, self._pid_file = shell, f"{script_path}.pid"

    def close(self) -> None:
        """Stop the job through the keeper, as killing the client would leave it running."""
        self._shell.jobs.discard(self)
        if self.process.poll() != 0:
            with contextlib.suppress(EtprofError):
                self._shell.ask(f"stop {shlex.quote(self._pid_file)}")
        super().close()

    def describe_end(self) -> str:
        """Describe how the job ended, or raise if the connection was lost."""
        code = self.wait()
        self._shell.ask("true")
        if code == 255 or code < 0:  # ssh and adb exit with 255 for a failure of their own
            raise self._shell.connection_error(self)
        if code - _SIGNALLED in signal.valid_signals():
            return signal.Signals(code - _SIGNALLED).name
        return f"exit code {code}"


@dataclass(frozen=True)
class Outcome:
    output: bytes
    log: str
    failure: str  # how the job ended if it failed, otherwise ""


class Shell:
    def __init__(self, address: str, transport: Transport) -> None:
        self.address, self.transport = address, transport
        self.folder = ""  # on the device
        self.jobs: set[Job] = set()
        self._stage = f"Connecting to {address}"
        self._numbers = itertools.count()
        self._uploads: dict[tuple[Path, int], str] = {}
        self._keeper_lock, self._closing = threading.Lock(), threading.Event()
        program = transport.command[0]
        with stage(self._stage, f"install {program}, and put it on the PATH"):
            self._keeper = Client(transport, "exec sh")

    def open(self) -> None:
        """Lock the device, waiting until no other etprof run is using it."""
        self.ask(resources.files(__package__).joinpath("keeper.sh").read_text())
        self.folder = self._wait_for_lock()
        self._stage = f"Running on {self.address}"
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def close(self) -> None:
        """Close the keeper's stdin, which makes it clean up, and wait for it to finish."""
        self._closing.set()
        for job in list(self.jobs):
            job.close()
        with contextlib.suppress(BrokenPipeError), self._keeper_lock:
            self._keeper.requests.close()
        self._keeper.wait()
        self._keeper.close()

    def ask(self, command: str) -> str:
        """Run a quick command in the keeper, and return its stdout and stderr."""
        text = f"{{ {command}\n}} < /dev/null 2>&1; echo {_MARK.decode()}\n"
        with self._keeper_lock:
            if not self._keeper.requests.closed:
                with contextlib.suppress(BrokenPipeError):
                    self._keeper.requests.write(text.encode())
                    self._keeper.requests.flush()
                if (answer := self._keeper.read_to_mark()) is not None:
                    return answer
            raise self.connection_error(self._keeper)

    def connection_error(self, client: Client) -> EtprofError:
        was_killed = client.wait() < 0
        log = client.read_log()
        if self.folder:
            cause = "the connection was lost"
        elif was_killed:
            cause = f"there was no answer within {ANSWER_TIMEOUT_S} s"
        else:
            cause = f"{self.transport.command[0]} could not connect"
        advice = next(text for phrase, text in self.transport.advice.items() if phrase in log)
        return EtprofError(self._stage, with_stderr(cause, log), advice, kind=Kind.CONNECTION)

    def _wait_for_lock(self) -> str:
        holder, since = None, time.monotonic()
        while True:
            answer = self.ask(f"take_lock {SILENCE_LIMIT_S}").strip()
            state, _, detail = answer.partition(" ")
            if state == "ready":
                return detail
            if state != "busy":
                cause = f"etprof could not make its folder there: {answer}"
                raise EtprofError(self._stage, cause, _SPACE_ADVICE)
            if holder is None:
                print(f"Waiting for another etprof run on {self.address}", file=sys.stderr)
            if detail != holder:
                holder, since = detail, time.monotonic()
            elif time.monotonic() - since > STALE_LOCK_S:
                self._break_lock(holder_folder=detail.partition(" ")[2])
                since = time.monotonic()
            time.sleep(_POLL_S)

    def _break_lock(self, holder_folder: str) -> None:
        complaint = self.ask(f"break_lock {shlex.quote(holder_folder)}").strip()
        # "No such file" means that another run removed the lock first
        if complaint and "No such file" not in complaint:
            cause = f"a stale lock from an earlier run could not be removed: {complaint}"
            raise EtprofError(self._stage, cause, "remove that etprof.lock on the device")

    def _send_heartbeats(self) -> None:
        """Send heartbeats to the device. If it stops answering, kill the jobs' clients."""
        while not self._closing.wait(_HEARTBEAT_S):
            try:
                self.ask('mkdir "$folder/heard"')
            except EtprofError:
                for job in list(self.jobs):
                    job.kill()
                return

    def write(self, name: str, text: str) -> str:
        """Write a short text file to the run's folder on the device, and return its path."""
        path = f"{self.folder}/{name}"
        if complaint := self.ask(f"printf %s {shlex.quote(text)} > {shlex.quote(path)}").strip():
            cause = f"the device could not store a file: {complaint}"
            raise EtprofError(self._stage, cause, _SPACE_ADVICE)
        return path

    def start(self, script: str) -> Job:
        """Start `script` in the device's home folder, with the run's folder in `$folder`."""
        path = self.write(
            f"job-{next(self._numbers)}",
            f"folder={shlex.quote(self.folder)}\n"
            'export TMPDIR="$folder"\n'
            "ulimit -c 0\n"
            "trap : HUP\n"
            'echo $$ > "$0.pid" || exit\n'
            f"echo {_MARK.decode()}\n"
            f"({script}\n)\n"
            'status=$?; rm -f "$0" "$0.pid"; exit $status\n',
        )
        job = Job(self, path)
        self.jobs.add(job)
        return job

    @contextmanager
    def running(self, script: str) -> Iterator[Job]:
        with closing(self.start(script)) as job:
            if job.read_to_mark() is None:
                cause = with_stderr(f"a job did not start ({job.describe_end()})", job.read_log())
                raise EtprofError(self._stage, cause, _SPACE_ADVICE)
            yield job

    def run(self, script: str, given: IO[bytes], timeout_s: float | None = None) -> Outcome:
        """Run `script` with `given` as stdin. It must read all of that before it prints much."""
        with self.running(script) as job:
            with contextlib.suppress(BrokenPipeError):
                shutil.copyfileobj(given, job.requests)
            try:
                output, _ = job.process.communicate(timeout=timeout_s)
            except subprocess.TimeoutExpired:
                return Outcome(b"", job.read_log(), f"timed out after {timeout_s} s")
            failure = job.describe_end() if job.process.returncode else ""
            return Outcome(output, job.read_log(), failure)

    def upload(self, file: Path, name: str = "") -> str:
        """Copy a file to the device, unless it is there already, and return its path there."""
        key = file, file.stat().st_mtime_ns
        if key not in self._uploads:
            path = f"{self.folder}/{name or f'file-{next(self._numbers)}{file.suffix}'}"
            with file.open("rb") as stream:
                outcome = self.run(f"cat > {shlex.quote(path)}", stream)
            if outcome.failure:
                cause = f"the device could not store its {file.stat().st_size:,} bytes"
                cause = with_stderr(f"{cause} ({outcome.failure})", outcome.log)
                raise EtprofError(f"Copying {file.name} to {self.address}", cause, _SPACE_ADVICE)
            self._uploads[key] = path
        return self._uploads[key]


def quote_program(path: str | os.PathLike[str]) -> str:
    """Quote a path on the device for the shell. Only a leading "~/" is expanded."""
    text = os.fspath(path)
    if text.startswith("~/"):
        return f'"$HOME"/{shlex.quote(text.removeprefix("~/"))}'
    return shlex.quote(text)
