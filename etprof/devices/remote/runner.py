"""Runs programs with ExecuTorch's own `executor_runner`, on a device that has no Python.

The runner loads a program, runs it a number of times on one set of inputs, and exits. If it was
built with the event tracer, it traces every run. Otherwise it can only log the run times.
"""

import io
import os
import posixpath
import re
import shlex
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from etprof.devices import signature
from etprof.devices.process import RUN_TIMEOUT_S, with_stderr
from etprof.devices.remote import peak_memory, raw_tensors, runner_log
from etprof.devices.remote.connection import ShellConnection
from etprof.devices.remote.runner_log import BUILD_ADVICE
from etprof.devices.remote.shell import Outcome, Shell, quote_program
from etprof.devices.runtime import check_weights, split_dump
from etprof.devices.session import Recording, Runnable, Scenario, Session, Step
from etprof.errors import EtprofError
from etprof.formats.files import expanded
from etprof.records.measurement import Trace

_TRACER_FLAG = "etdump_path"
# A runner without the tracer lacks --etdump_path, and an older one lacks --print_output. This
# matches the error that gflags then prints.
_UNKNOWN_FLAG = re.compile(rf"(?i)unknown.*\b({_TRACER_FLAG}|print_output)\b")
_ELF_MACHINES = {0x3E: "x86_64", 0x28: "arm", 0xB7: "aarch64"}
_PLAUSIBLE_TIME = 10**9  # tar warns about files dated 1970 or in the future
_LONGEST_WAIT_S = 7 * 24 * 3600  # `poll` overflows at 24 days
_CANNOT_START = ("exit code 126", "exit code 127")

# QNN loads its DSP's libraries from ADSP_LIBRARY_PATH, whose separator is a semicolon.
# The tar of Android 9 and 10 tries to change each file's owner, and fails, unless it is given `o`.
# A runner that was built with ExecuTorch's android preset logs only to logcat.
_LAUNCH_SCRIPT = """\
libraries={libraries}
export LD_LIBRARY_PATH="$libraries${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
export ADSP_LIBRARY_PATH="$libraries${{ADSP_LIBRARY_PATH:+;$ADSP_LIBRARY_PATH}}"
cd "$folder" && rm -rf in out && mkdir in out && tar -xof - || exit
{command} < /dev/null >&2 &
pid=$!
wait $pid
status=$?
if command -v logcat > /dev/null; then
    logcat -d -v tag --pid=$pid -s ExecuTorch 2> /dev/null | grep ExecuTorch >&2
fi
[ $status = 0 ] || exit $status
tar -cf - out"""


class RunnerConnection(ShellConnection):
    def __init__(self, shell: Shell, runner: str | os.PathLike[str]) -> None:
        super().__init__(shell)
        self.machine = replace(self.machine, runtime="executor_runner")
        self.unknown_flags: set[str] = set()
        self._given = os.fspath(runner)

    def find_runtime(self) -> str:
        outcome = self.launch({"help": None}, {}, runs=1)  # gflags then exits with 1
        if outcome.failure in _CANNOT_START or outcome.failure.startswith("SIG"):
            cause = with_stderr(f"it does not start ({outcome.failure})", outcome.log)
            advice = "build the runner for the device, and keep any shared libraries beside it"
            raise EtprofError(f"Starting the runner on {self.address}", cause, advice)
        return self.machine.runtime

    @cached_property
    def _runner(self) -> str:
        """The runner's absolute path on the device. A local file is uploaded first."""
        if (here := expanded(self._given)).is_file():
            return self._upload_runner(here)
        found = self.shell.ask(f"command -v {quote_program(self._given)}").strip()
        if not found:
            cause = f"there is no {self._given}, on this machine or on the device"
            advice = f"check the path, or {BUILD_ADVICE}"
            raise EtprofError(f"Starting the runner on {self.address}", cause, advice)
        return found if found.startswith("/") else f"{self.shell.ask('pwd').strip()}/{found}"

    def _upload_runner(self, runner: Path) -> str:
        content = runner.read_bytes()
        for library in _libraries_of(content, runner.parent):
            self.shell.upload(library, library.name)
        path = self.shell.upload(runner, "runner")
        self.shell.ask(f"chmod +x {shlex.quote(path)}")

        header = content[:20]
        architecture = _ELF_MACHINES.get(header[-2]) if header.startswith(b"\x7fELF") else None
        if architecture and self.is_foreign(architecture):
            self.machine = replace(self.machine, processor=architecture, emulated=True)
        return path

    @cached_property
    def memory_unit(self) -> float | None:
        return peak_memory.find_unit(self.shell)

    @contextmanager
    def open(self, runnable: Runnable, threads: int) -> Iterator[Session]:
        yield RunnerSession(self, runnable, threads)

    def launch(
        self, flags: Mapping[str, object], inputs: Mapping[str, bytes], runs: int, prefix: str = ""
    ) -> Outcome:
        """Run the runner once. `inputs` are sent as a tar, and output files come back as one."""
        words = [self._runner]
        for name, value in flags.items():
            if name not in self.unknown_flags:
                words += [f"--{name}"] if value is None else [f"--{name}", str(value)]
        script = _LAUNCH_SCRIPT.format(
            libraries=shlex.quote(posixpath.dirname(self._runner)),
            command=f"{prefix} {shlex.join(words)}",
        )
        outcome = self.shell.run(script, _pack(inputs), min(RUN_TIMEOUT_S * runs, _LONGEST_WAIT_S))
        lacking = set(_UNKNOWN_FLAG.findall(outcome.log)) - self.unknown_flags
        if outcome.failure and lacking:
            self.unknown_flags |= lacking
            return self.launch(flags, inputs, runs, prefix)
        return outcome


def _libraries_of(runner: bytes, folder: Path) -> list[Path]:
    """The shared libraries in `folder` that the runner needs, directly or through one another."""
    libraries: list[Path] = []
    unread = [runner]
    while unread:
        content = unread.pop()
        for library in sorted(folder.glob("lib*.so*")):
            # QNN's backend builds its library names at run time, so no binary contains them.
            is_for_qnn = library.name.startswith("libQnn") and b"QnnBackend" in content
            if library not in libraries and (is_for_qnn or library.name.encode() in content):
                libraries.append(library)
                unread.append(library.read_bytes())
    return libraries


def _pack(files: Mapping[str, bytes]) -> io.BytesIO:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in {"in/none": b"", **files}.items():  # tar refuses an empty archive
            entry = tarfile.TarInfo(name)
            entry.size, entry.mtime = len(content), _PLAUSIBLE_TIME
            archive.addfile(entry, io.BytesIO(content))
    packed.seek(0)
    return packed


def _unpack(packed: bytes) -> dict[str, bytes]:
    """Unpack into memory, so that a name from the device never becomes a local path."""
    files = {}
    with tarfile.open(fileobj=io.BytesIO(packed), mode="r:") as archive:
        for entry in archive:
            if entry.isfile() and (stream := archive.extractfile(entry)):
                files[entry.name] = stream.read()
    return files


class RunnerSession(Session):
    def __init__(self, connection: RunnerConnection, runnable: Runnable, threads: int) -> None:
        check_weights(runnable)
        self.machine = replace(connection.machine, threads=threads)
        self._connection = connection
        self._methods = {method.name: method for method in runnable.program.methods}
        self._recordings: dict[int, list[Recording]] = {}  # by step
        self._logs_times = False
        self._flags: dict[str, object] = {
            "model_path": connection.shell.upload(runnable.pte),
            "cpu_threads": threads,
            "print_output": "none",
            _TRACER_FLAG: "out/dump",
        }
        if runnable.ptd:
            self._flags["data_path"] = connection.shell.upload(runnable.ptd)

    @property
    def traces(self) -> bool:  # type: ignore[override]
        return _TRACER_FLAG not in self._connection.unknown_flags

    @property
    def times_untraced(self) -> bool:  # type: ignore[override]
        return not self.traces and self._logs_times

    def outputs(self, scenario: Scenario) -> list[list[Any]]:
        results = []
        for step in self._require_stateless(scenario):
            files, _ = self._run(step, 1, {"output_file": "out/value"})
            stated = enumerate(self._methods[step[0]].outputs)
            results.append(
                [raw_tensors.read(files.get(f"out/value-{n}.bin"), value) for n, value in stated]
            )
        return results

    def time(self, scenario: Scenario, runs: int) -> list[list[float]]:
        """Return each step's times. They are empty if the runner has no tracer and no logging."""
        times = []
        for step in self._require_stateless(scenario):
            files, log = self._run(step, runs + 1)
            if self.traces:
                times.append(list(self._read_dump(files, runs).trace.totals))
            else:
                times.append(runner_log.run_times(log, runs))
                self._logs_times = bool(times[-1])
        return times

    def trace(self, scenario: Scenario, runs: int) -> None:
        for number, step in enumerate(self._require_stateless(scenario)):
            files, _ = self._run(step, runs + 1)
            self._recordings.setdefault(number, []).append(self._read_dump(files, runs))

    def collect_traces(self) -> list[Recording]:
        """Join each step's traces. Every launch writes its own ETDump; only the last is kept."""
        joined = []
        for parts in self._recordings.values():
            note = ""
            if len(parts) > 1:
                note = f"The .etdp file holds only the last {len(parts[-1].trace.totals)} runs."
            joined.append(Recording(_join([each.trace for each in parts]), parts[-1].etdump, note))
        self._recordings = {}
        return joined

    def peak_rss_bytes(self, scenario: Scenario) -> int | None:
        """Return the runner's peak RSS, minus that of a runner that only prints its help."""
        unit, timed = self._connection.memory_unit, peak_memory.TIME_COMMAND
        if unit is None:
            return None
        idle = peak_memory.read_peak(self._connection.launch({"help": None}, {}, 1, timed).log)
        logs = [self._run(step, 2, prefix=timed)[1] for step in scenario]
        peaks = [peak for log in logs if (peak := peak_memory.read_peak(log))]
        if idle is None or not peaks:
            return None
        return round(unit * max(max(peaks) - idle, 0))

    def _require_stateless(self, scenario: Scenario) -> Scenario:
        keeps_state = any(signature.keeps_state(self._methods[name]) for name, _ in scenario)
        if keeps_state and len(scenario) > 1:
            cause = "the runner starts afresh for each call, and this program keeps state"
            raise EtprofError("Running the program", cause, "a device with Python")
        return scenario

    def _run(
        self, step: Step, runs: int, more: Mapping[str, object] = {}, prefix: str = ""
    ) -> tuple[dict[str, bytes], str]:
        """Run one step, and return the files that the runner wrote and its log."""
        method = self._methods[step[0]]
        checked = zip(signature.check_inputs(step[1], method), method.inputs)
        inputs = {
            f"in/{number}.bin": raw_tensors.write(given, stated)
            for number, ((given, _, _), stated) in enumerate(checked)
        }
        flags = {**self._flags, "num_executions": runs, **more}
        if inputs:
            flags["inputs"] = ",".join(inputs)
        if len(self._methods) > 1:
            flags["method_name"] = method.name
        outcome = self._connection.launch(flags, inputs, runs, prefix)
        if outcome.failure:
            address = self.machine.address
            raise runner_log.explain_failure(outcome.failure, outcome.log, method, address)
        return _unpack(outcome.output), outcome.log

    def _read_dump(self, files: Mapping[str, bytes], runs: int) -> Recording:
        """The runner has no warm-up, so its first run is dropped."""
        if not files.get("out/dump"):
            cause = "the runner wrote no dump: it has no tracer, or the device's disk is full"
            raise EtprofError("Tracing", cause, BUILD_ADVICE)
        (recording,) = split_dump(files["out/dump"], [None] + [0] * runs, self.machine)
        return recording


def _join(traces: list[Trace]) -> Trace:
    """Concatenate the traces' runs. They used the same inputs, so they have the same events."""
    events = []
    for parts in zip(*(trace.events for trace in traces), strict=True):
        durations = tuple(duration for part in parts for duration in part.durations)
        events.append(replace(parts[0], durations=durations))
    totals = tuple(total for trace in traces for total in trace.totals)
    return replace(traces[0], events=tuple(events), totals=totals)
