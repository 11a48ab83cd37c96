"""Reads an ETDump's timings and logged tensors. Field positions follow etdump_schema_flatcc.fbs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from etprof.errors import EtprofError
from etprof.formats import console, files
from etprof.formats.flatbuffer import SCALAR_TYPES, Column, Table
from etprof.records.measurement import DEVICE, Event, Trace

MAX_EVENTS = 20_000_000
MS_PER_TICK = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "cycles": 1.0}
EXECUTE = "Method::execute"
OPERATOR = "OPERATOR_CALL"
DELEGATE = "DELEGATE_CALL"
NATIVE = "native_call_"
_BRANCH = "JF_CALL"
_LOAD = "Program::load_method"
_RUN_BLOCK = "Execute"
_STAMP = b"\0recorded by etprof on "
_COUNTER = 1 << 32  # a microcontroller's cycle counter wraps around at this value
_WRAPPED = (
    "The dump's 32-bit counter wrapped, and etprof has undone that. A single kernel of more than "
    "2^32 ticks would read too short."
)
_TIMER_ADVICE = "record it again, with a 64-bit timer"
_NO_TICKS = (
    "There are no times: every event in the dump lasts 0 ticks, so the device's timer did not run. "
    "A core with no PMU, or with its cycle counter off, reads 0. Give the runner a working "
    "et_pal_current_ticks."
)
_NO_RUN_ADVICE = (
    "build the runtime with EXECUTORCH_ENABLE_EVENT_TRACER=ON, and run a method before the dump. "
    "For a float16 or bfloat16 model, record without a debug buffer, which spoils the dump"
)


class _Log(NamedTuple):
    """Profile events as columns, in the order of the dump. Times are in ticks."""

    block: np.ndarray
    instruction: np.ndarray
    name: np.ndarray  # an index into the list of names
    start: np.ndarray
    ticks: np.ndarray

    def take(self, rows: np.ndarray) -> "_Log":
        return _Log(*(column[rows] for column in self))


def read(
    path: files.FilePath, time_unit: str = "ns", clock_hz: float | None = None, origin: str = DEVICE
) -> Trace:
    """Read all the runs of a dump that is known to contain only one method."""
    dump = Dump(path, time_unit, clock_hz)
    return replace(dump.trace(range(len(dump.totals))), origin=origin)


class Dump:
    """The runs in a dump or console log, numbered from 0. They may belong to different methods."""

    def __init__(
        self, path: files.FilePath, time_unit: str = "ns", clock_hz: float | None = None
    ) -> None:
        _check_clock(time_unit, clock_hz)
        self.file, self._tick, self._clock_hz = files.expect(path, "etdump"), time_unit, clock_hz
        self.unit = "cycles" if time_unit == "cycles" else "ms"
        with files.reading(self.file):
            data, self._notes = _contents(self.file)
            self.stamp = _stamp_in(data)
            self._names, log, wrapped = _profile_events(self.file, data)
            ends = np.flatnonzero(log.name == self._names.index(EXECUTE))
            if not ends.size:
                cause = "the dump records no run of a method"
                raise files.refusal(self.file, cause, _NO_RUN_ADVICE)
            self._split(log, ends)
            ticks = log.ticks[ends]
            if wrapped:
                ticks = self._unwrap(ticks)
        self._scale = MS_PER_TICK[time_unit]  # from ticks to `unit`
        if not ticks.any():
            self._scale = math.nan
            self._notes.append(_NO_TICKS)
        self.totals = ticks * self._scale
        self.loads = log.ticks[log.name == self._names.index(_LOAD)] * self._scale

    def _split(self, log: _Log, ends: np.ndarray) -> None:
        """Keep the events inside runs, record each one's run, and time them from its start."""
        # An event is logged as it ends, so it belongs to the next `Method::execute` of its block.
        rows = np.arange(len(log.name))
        run = np.minimum(np.searchsorted(ends, rows), len(ends) - 1)
        is_outer = np.array([name.startswith(("Method::", "Program::")) for name in self._names])
        inside = (log.block == log.block[ends][run]) & (rows < ends[run]) & ~is_outer[log.name]
        offsets = (log.start - log.start[ends][run]).astype(np.int64)
        self._log, self._run = log._replace(start=offsets).take(inside), run[inside]
        self._bounds = np.searchsorted(self._run, np.arange(len(ends) + 1))
        self._blocks = log.block[ends]

    def _unwrap(self, totals: np.ndarray) -> np.ndarray:
        """Return each run's ticks, adding the counter wraparounds that its instructions imply."""
        log = self._log
        is_call = np.isin(self._names, (OPERATOR, DELEGATE))[log.name]
        calls = log.take(is_call)
        parts = np.bincount(self._run[is_call], calls.ticks, len(totals))
        wraps = np.maximum(np.ceil((parts - totals) / _COUNTER), 0)
        if (calls.ticks[wraps[self._run[is_call]] > 0] > _COUNTER // 2).any():
            cause = "an event ends before it starts, and its run is too short for a wrapped counter"
            raise files.refusal(self.file, cause, _TIMER_ADVICE)
        self._log = log._replace(start=log.start % _COUNTER)
        self._notes.append(_WRAPPED)
        return totals + wraps * _COUNTER

    def _rows(self, run: int) -> np.ndarray:
        return np.arange(self._bounds[run], self._bounds[run + 1])

    def kinds(self, runs: Iterable[int]) -> list[tuple[int, ...]]:
        """Group `runs` by their events up to the first branch, after which runs may differ."""
        is_branch = self._log.name == self._names.index(_BRANCH)
        keys = self._log.instruction.astype(np.int64) * len(self._names) + self._log.name
        groups = defaultdict(list)
        for run in runs:
            rows = self._rows(run)
            before_branch = np.cumsum(is_branch[rows]) == 0
            groups[np.unique(keys[rows][before_branch]).tobytes()].append(run)
        return [tuple(group) for group in groups.values()]

    def trace(self, runs: Sequence[int]) -> Trace:
        """Return a `Trace` of `runs`. An event that repeats in a run, as in a loop, is summed."""
        rows = np.concatenate([self._rows(run) for run in runs])
        run = np.searchsorted(runs, self._run[rows])
        with files.reading(self.file):
            events = _gather(self._names, self._log.take(rows), run, len(runs), self._scale)
        # A load event does not name its method, so use its time only if it must belong to these
        # runs.
        own_load = len(self.loads) == 1 or (len(self.loads) and len(runs) == len(self.totals))
        return Trace(
            events,
            totals=tuple(self.totals[list(runs)].tolist()),
            unit=self.unit,
            origin=DEVICE,
            clock_hz=self._clock_hz,
            load=float(self.loads[0]) if own_load else math.nan,
            name=self.file.name,
            tick=self._tick,
            first_block=int(self._blocks[runs[0]]),
            notes=tuple(self._notes),
        )


def _check_clock(time_unit: str, clock_hz: float | None) -> None:
    stage = "Reading the dump"
    if time_unit not in MS_PER_TICK:
        advice = f"one of {', '.join(MS_PER_TICK)}"
        raise EtprofError(stage, f"unknown time_unit {time_unit!r}", advice)
    if clock_hz is not None and not (isinstance(clock_hz, int | float) and 0 < clock_hz < math.inf):
        raise EtprofError(stage, f"clock_hz is {clock_hz!r}", "a positive number, such as 500e6")


def _contents(file: Path) -> tuple[memoryview, list[str]]:
    """Return the dump's bytes, and notes about anything else in the file."""
    data, notes = files.mapped(file), []
    if not files.is_raw_dump(data):
        *earlier, data = console.dumps(file)
        if earlier:
            notes.append(f"The log holds {len(earlier) + 1} dumps. This is the last.")
        stated = int.from_bytes(data[:4], "little") + 4
        if stated != len(data):
            cause = f"the dump in it has {len(data):,} bytes, and its header says {stated:,}"
            advice = (
                "capture the log again: it is cut short, or other output is mixed into the dump"
            )
            raise files.refusal(file, cause, advice)

    prefix = _prefix(data)
    if data[prefix + 4 : prefix + 8] != b"ED00":
        cause = "its format is not ED00, the one that etprof reads"
        raise files.refusal(file, cause, "upgrade etprof")
    stated = int.from_bytes(data[:4], "little") + 4 if prefix else len(data)
    if stated > len(data):
        cause = f"it is cut short: its header says {stated:,} bytes, and there are {len(data):,}"
        raise files.refusal(file, cause, "copy it from the device again")
    tail = data[stated:]
    if files.is_raw_dump(tail):
        cause = f"its header says {stated:,} bytes, and another dump follows them"
        raise files.refusal(file, cause, "keep one dump to a file")
    # an Android runner may overwrite a dump without truncating
    if np.frombuffer(tail, np.uint8).any():
        notes.append(
            f"The {len(tail):,} bytes after the dump's end were ignored. Writing over a longer "
            "file leaves such a tail."
        )
    return data[:stated], notes


def _prefix(data: memoryview) -> int:
    """Return the size prefix's length: the runtime writes one, and Python's serializer does not."""
    return 0 if data[4:6] == b"ED" else 4


def _blocks(file: Path, data: memoryview) -> list[Table]:
    root = Table.at_offset(data, _prefix(data))
    _check_count(file, root.span(1, 4)[1])
    blocks = root.tables(1)
    _check_count(file, sum(block.span(3, 4)[1] for block in blocks))
    return blocks


def _check_count(file: Path, count: int) -> None:
    if count > MAX_EVENTS:
        cause = f"it holds {count:,} events, and the limit is {MAX_EVENTS:,}"
        raise files.refusal(file, cause, "record fewer runs")


def _profile_events(file: Path, data: memoryview) -> tuple[list[str], _Log, bool]:
    """Return the distinct event names, the events, and whether a 32-bit counter wrapped around."""
    spans = [block.span(3, 4) for block in _blocks(file, data)]
    pointers = [start + 4 * np.arange(count) for start, count in spans]
    block = np.repeat(np.arange(len(spans)), [count for _, count in spans])
    places = Column(data, np.concatenate([np.zeros(0, np.int64), *pointers])).places(0)
    events = Column(data, places[places > 0])

    # The runtime names its own events. A delegate gives a string or a number in another field.
    codes = {"": 0, EXECUTE: 1, _LOAD: 2, _BRANCH: 3}
    name = events.texts(0, codes)
    name = np.where(name, name, events.texts(4, codes))
    numbered = events.numbers(3, "<i4", -1)
    for number in np.unique(numbered[name == 0]).tolist():
        name[(name == 0) & (numbered == number)] = codes.setdefault(str(number), len(codes))
    start, end = events.numbers(6, "<u8"), events.numbers(7, "<u8")
    backwards = end < start
    if (start[backwards] >= _COUNTER).any():
        cause = "an event ends before it starts, so the dump is corrupt"
        raise files.refusal(file, cause, "record it again")
    ticks = np.where(backwards, (end - start) % _COUNTER, end - start)
    log = _Log(block[places > 0], events.numbers(2, "<i4", -1), name, start, ticks)
    return list(codes), log, bool(backwards.any())


def _gather(
    names: list[str], log: _Log, run: np.ndarray, runs: int, scale: float
) -> tuple[Event, ...]:
    """Build one `Event` per kernel, in order of appearance. `run` gives each log row's run."""
    keys = _kernel_keys(log, run)
    _, firsts, kernel = np.unique(keys, return_index=True, return_inverse=True)
    cells = len(firsts) * runs
    if cells > 2 * MAX_EVENTS:
        raise ValueError("its runs have almost no events in common, so it is corrupt")
    cell = kernel * runs + run
    starts = np.full(cells, np.nan)
    starts[cell[::-1]] = log.start[::-1]  # assign in reverse, so that a loop's first iteration wins
    sums = np.where(np.isnan(starts), np.nan, np.bincount(cell, log.ticks * scale, cells))
    durations = sums.reshape(-1, runs).tolist()
    median = np.nanmedian if np.isnan(starts).any() else np.median  # np.median is faster
    median_starts = (median(starts.reshape(-1, runs), axis=1) * scale).tolist()
    return tuple(
        Event(int(log.instruction[first]), names[log.name[first]], tuple(times), start)
        for first, times, start in sorted(zip(firsts, durations, median_starts))
    )


def _kernel_keys(log: _Log, run: np.ndarray) -> np.ndarray:
    """Return a key for each event. Events of the same kernel have the same key.

    Within one call of an instruction, a name that repeats is another kernel.
    """
    call = np.cumsum(_changes(log.instruction) | _changes(run))
    order, rows = np.lexsort((log.name, call)), np.arange(len(run))
    is_first = _changes(call[order]) | _changes(log.name[order])
    repeat = np.empty_like(rows)
    repeat[order] = rows - np.maximum.accumulate(np.where(is_first, rows, 0))
    keys = log.instruction.astype(np.int64) * (log.name.max(initial=0) + 1) + log.name
    return keys * (repeat.max(initial=0) + 1) + repeat


def _changes(column: np.ndarray) -> np.ndarray:
    """Return a mask that is true where a value differs from the previous one."""
    return np.diff(column, prepend=column[:1] - 1) != 0


def read_tensors(
    path: files.FilePath, debug_buffer: files.FilePath, first_block: int = 0
) -> dict[int | None, list[np.ndarray | None]]:
    """Return each instruction's logged tensors, from the first run that has any.

    Blocks before `first_block` are skipped.

    The method's outputs are under the key None. Values that are not tensors appear as None.
    """
    file, source = files.expect(path, "etdump"), files.existing(debug_buffer)
    logged: dict[int | None, list[np.ndarray | None]] = {}
    with files.reading(debug_buffer, "pass the debug buffer that was written with this dump"):
        buffer = files.mapped(source)
        if source.samefile(file):  # a console log holds both
            buffer = console.debug_buffer(source) or memoryview(b"")
        data, _ = _contents(file)
        for block in _blocks(file, data)[first_block:]:
            for debug in filter(None, (event.optional(2) for event in block.tables(3))):
                if debug.number(3, "i", -1) != -1 or debug.text(4):
                    continue  # a tensor from inside a delegate, not a result of the call
                value = debug.table(2)
                output = value.optional(7)
                key = None if output and output.number(0, "?") else debug.number(1, "i", -1)
                tensors: list = [_tensor(each, buffer) for each in _tensor_tables(value)]
                logged.setdefault(key, []).extend(tensors or [None])
            if logged:
                return logged
    cause = "it logs no tensors, so no debug buffer belongs to it"
    raise files.refusal(file, cause, "leave debug_buffer out")


def _tensor_tables(value: Table) -> list[Table]:
    if single := value.optional(1):
        return [single]
    many = value.optional(2)
    return many.tables(0) if many else []


def _tensor(tensor: Table, buffer: memoryview) -> np.ndarray:
    dtype, size = SCALAR_TYPES[tensor.number(0, "b")]
    shape, offset = tensor.numbers(1, "q"), tensor.number(3, "q")
    if offset < 0 or offset + math.prod(shape) * size > len(buffer):
        cause = "the dump points past its end, so it is cut short or belongs to another dump"
        raise ValueError(cause)
    # Use the tensor's own strides: a channels_last tensor read as contiguous would be scrambled.
    strides = [stride * size for stride in tensor.numbers(2, "q")]
    return tensor_from_bytes(buffer, dtype, shape, strides, offset)


def tensor_from_bytes(
    data: memoryview, dtype: str, shape: tuple[int, ...], strides: list[int], offset: int = 0
) -> np.ndarray:
    """A copy of a tensor's elements."""
    if dtype == "bfloat16":  # numpy lacks it, but it is the upper half of a float32
        halves = tensor_from_bytes(data, "uint16", shape, strides, offset)
        return (halves.astype(np.uint32) << 16).view(np.float32)
    return np.ndarray(shape, dtype, data, offset, strides or None).copy()


def finish(path: Path, kept: Sequence[bool], machine: str) -> None:
    """Drop warm-up runs from a dump that was just written, so that readers see only timed ones.

    Only the list of blocks is rewritten: the dropped blocks stay in the file, unreferenced.
    `machine` is appended at the end, where other readers ignore it and `stamp` finds it.
    """
    data = bytearray(path.read_bytes())
    root = Table.at_offset(memoryview(data), 4)
    start, count = root.span(1, 4)
    runs = [index for index, block in enumerate(root.tables(1)) if block.text(0) == _RUN_BLOCK]
    if len(runs) != len(kept):
        raise ValueError(f"the dump has {len(runs)} runs, and the runtime made {len(kept)}")
    pointers = np.frombuffer(data, "<u4", count, start)
    chosen = np.array([*range(runs[0]), *itertools.compress(runs, kept)])
    # Offsets are relative to their own position, so moving one earlier must increase it.
    pointers[: len(chosen)] = pointers[chosen] + 4 * (chosen - np.arange(len(chosen)))
    data[start - 4 : start] = len(chosen).to_bytes(4, "little")
    body = data[4:] + _STAMP + machine.encode()
    body += bytes(-(len(body) + 4) % 8)
    path.write_bytes(len(body).to_bytes(4, "little") + body)


def stamp(path: Path) -> str:
    """Return the machine and thread count of a dump that etprof recorded, or "" for other dumps."""
    data, _ = _contents(path)
    return _stamp_in(data)


def _stamp_in(data: memoryview) -> str:
    _, found, machine = bytes(data[-1024:]).rpartition(_STAMP)
    return machine.rstrip(b"\0").decode(errors="replace") if found else ""
