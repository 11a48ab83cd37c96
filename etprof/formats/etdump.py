"""ETDump: timings, and the tensors of a debug buffer. Field positions follow etdump_schema_flatcc.fbs."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from etprof.errors import EtprofError
from etprof.formats import files
from etprof.formats.flatbuffer import SCALAR_TYPES, Column, Table
from etprof.records.measurement import DEVICE, Event, Trace

MAX_EVENTS = 20_000_000
MS_PER_TICK = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "cycles": 1.0}
EXECUTE, OPERATOR, DELEGATE, NATIVE = (
    "Method::execute",
    "OPERATOR_CALL",
    "DELEGATE_CALL",
    "native_call_",
)
_STAMP = b"\0recorded by etprof on "
_LOAD, _RUN_BLOCK = "Program::load_method", "Execute"


def read(
    path: files.FilePath, time_unit: str = "ns", clock_hz: float | None = None, origin: str = DEVICE
) -> Trace:
    """Every run in the dump. An event that repeats within a run, as in a loop, is summed."""
    if time_unit not in MS_PER_TICK:
        raise EtprofError(
            "Reading the dump",
            f"unknown time_unit {time_unit!r}",
            f"one of {', '.join(MS_PER_TICK)}",
        )
    if clock_hz is not None and not (isinstance(clock_hz, int | float) and 0 < clock_hz < math.inf):
        raise EtprofError(
            "Reading the dump", f"clock_hz is {clock_hz!r}", "a positive number, such as 500e6"
        )
    file = files.expect(path, "etdump")
    with files.reading(file):
        names, block, name, instruction, start, end = _profile_events(file)
        if (end < start).any():
            cause = "an event ends before it starts, so the dump is corrupt or its counter wrapped"
            raise files.refusal(file, cause, "record it again, with a 64-bit timer")
        scale = MS_PER_TICK[time_unit]
        duration = (end - start) * scale
        is_run, is_load = (name == (names.index(n) if n in names else -1) for n in (EXECUTE, _LOAD))
        if not is_run.any():
            advice = (
                "build the runtime with EXECUTORCH_ENABLE_EVENT_TRACER=ON, and run a method before the dump. For a "
                "float16 or bfloat16 model, record without a debug buffer, which spoils the dump"
            )
            raise files.refusal(file, "the dump records no run of a method", advice)

        # An event is logged as it ends, so it belongs to the next `Method::execute` of its block.
        ends = np.flatnonzero(is_run)
        run = np.minimum(np.searchsorted(ends, np.arange(len(name))), len(ends) - 1)
        outer = np.array([n.startswith(("Method::", "Program::")) for n in names])[name]
        kept = (block == block[ends][run]) & (np.arange(len(name)) < ends[run]) & ~outer
        offset = (start.astype(np.int64) - start[ends].astype(np.int64)[run]) * scale
        events = _gather(
            names, run[kept], len(ends), instruction[kept], name[kept], duration[kept], offset[kept]
        )
    unit = "cycles" if time_unit == "cycles" else "ms"
    load = float(duration[is_load][0]) if is_load.any() else math.nan
    return Trace(
        events, tuple(duration[is_run].tolist()), unit, origin, clock_hz, load, file.name, time_unit
    )


def _blocks(file: Path) -> list[Table]:
    data = files.mapped(file)
    prefix = 4 * (
        data[4:6] != b"ED"
    )  # the runtime starts a dump with its size; the stock Python serializer does not
    if data[prefix + 4 : prefix + 8] != b"ED00":
        raise files.refusal(
            file, "its format is not ED00, the one that etprof reads", "upgrade etprof"
        )
    stated = int.from_bytes(data[:4], "little") + 4 if prefix else len(data)
    if stated > len(data):
        cause = f"it is cut short: its header says {stated:,} bytes, and there are {len(data):,}"
        raise files.refusal(file, cause, "copy it from the device again")
    if stated < len(data) and np.frombuffer(data[stated:], np.uint8).any():
        cause = f"its header says {stated:,} bytes, and other data follows them"
        raise files.refusal(file, cause, "keep one dump to a file")
    root = Table.at_offset(data, prefix)
    _within_limit(file, root.span(1, 4)[1])
    blocks = root.tables(1)
    _within_limit(file, sum(block.span(3, 4)[1] for block in blocks))
    return blocks


def _within_limit(file: Path, count: int) -> None:
    if count > MAX_EVENTS:
        raise files.refusal(
            file, f"it holds {count:,} events, and the limit is {MAX_EVENTS:,}", "record fewer runs"
        )


def _profile_events(
    file: Path,
) -> tuple[list[str], np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    blocks = _blocks(file)
    data, spans = files.mapped(file), [block.span(3, 4) for block in blocks]
    pointers = np.concatenate(
        [np.zeros(0, np.int64), *(start + 4 * np.arange(count) for start, count in spans)]
    )
    block = np.repeat(np.arange(len(spans)), [count for _, count in spans])
    places = Column(data, pointers).places(0)
    events = Column(data, places[places > 0])

    codes = {"": 0}
    name = events.texts(0, codes)
    name = np.where(name, name, events.texts(4, codes))
    numbered = events.numbers(3, "<i4", -1)
    for number in np.unique(numbered[name == 0]).tolist():
        name[(name == 0) & (numbered == number)] = codes.setdefault(str(number), len(codes))
    start, end = events.numbers(6, "<u8"), events.numbers(7, "<u8")
    return list(codes), block[places > 0], name, events.numbers(2, "<i4", -1), start, end


def _gather(
    names: list[str],
    run: np.ndarray,
    runs: int,
    instruction: np.ndarray,
    name: np.ndarray,
    *times: np.ndarray,
) -> tuple[Event, ...]:
    """One `Event` for each name at each instruction, in the order of first appearance."""
    duration, offset = times
    key = instruction.astype(np.int64) * len(names) + name
    # Within one call of an instruction, a name that repeats is another kernel.
    call = np.cumsum(
        np.diff(instruction, prepend=-2).astype(bool) | np.diff(run, prepend=-1).astype(bool)
    )
    order = np.lexsort((name, call))
    fresh = np.diff(call[order], prepend=-1).astype(bool) | np.diff(name[order], prepend=-1).astype(
        bool
    )
    repeat = np.empty(len(key), np.int64)
    repeat[order] = np.arange(len(key)) - np.maximum.accumulate(np.arange(len(key)) * fresh)
    _, first, column = np.unique(
        key * (repeat.max(initial=0) + 1) + repeat, return_index=True, return_inverse=True
    )
    if len(first) * runs > 2 * MAX_EVENTS:
        raise ValueError("its runs have next to nothing in common, so it is corrupt")

    cell, shape = column * runs + run, (len(first), runs)
    sums = np.bincount(cell, duration, math.prod(shape)).astype(float)
    starts = np.full(math.prod(shape), np.nan)
    starts[cell[::-1]] = offset[::-1]
    sums[np.isnan(starts)] = np.nan
    rows, middles = sums.reshape(shape), np.nanmedian(starts.reshape(shape), axis=1)
    return tuple(
        Event(
            int(instruction[first[i]]),
            names[name[first[i]]],
            tuple(rows[i].tolist()),
            float(middles[i]),
        )
        for i in np.argsort(first)
    )


def read_tensors(
    path: files.FilePath, debug_buffer: files.FilePath
) -> dict[int | None, list[np.ndarray | None]]:
    """What each instruction logged in the first run that logged anything. The key None has the method's outputs."""
    file, buffer = files.expect(path, "etdump"), files.mapped(files.existing(debug_buffer))
    with files.reading(debug_buffer, "pass the debug buffer that was written with this dump"):
        for block in _blocks(file):
            logged: dict[int | None, list[np.ndarray | None]] = {}
            for debug in filter(None, (event.optional(2) for event in block.tables(3))):
                if debug.number(3, "i", -1) != -1 or debug.text(4):
                    continue  # a tensor from inside a delegate, which is none of the call's results
                value = debug.table(2)
                output, single, many = value.optional(7), value.optional(1), value.optional(2)
                tensors = [single] if single else many.tables(0) if many else []
                key = None if output and output.number(0, "?") else debug.number(1, "i", -1)
                logged.setdefault(key, []).extend(
                    (_tensor(each, buffer) for each in tensors) if tensors else [None]
                )
            if logged:
                return logged
    raise files.refusal(
        file, "it logs no tensors, so no debug buffer belongs to it", "leave debug_buffer out"
    )


def _tensor(tensor: Table, buffer: memoryview) -> np.ndarray:
    dtype, size = SCALAR_TYPES[tensor.number(0, "b")]
    shape, offset = tensor.numbers(1, "q"), tensor.number(3, "q")
    if offset < 0 or offset + math.prod(shape) * size > len(buffer):
        raise ValueError(
            "the dump points past its end, so it is cut short or belongs to another dump"
        )
    # The bytes lie in the tensor's own layout: read as contiguous, a channels_last tensor is scrambled.
    strides = [stride * size for stride in tensor.numbers(2, "q")]
    return tensor_from_bytes(buffer, dtype, shape, strides, offset)


def tensor_from_bytes(
    data: memoryview, dtype: str, shape: tuple[int, ...], strides: list[int] | None, offset: int = 0
) -> np.ndarray:
    """A copy of a tensor's elements. numpy has no bfloat16, which is the upper half of a float32."""
    array: np.ndarray = np.ndarray(
        shape, "uint16" if dtype == "bfloat16" else dtype, data, offset, strides or None
    ).copy()
    return (array.astype(np.uint32) << 16).view(np.float32) if dtype == "bfloat16" else array


def finish(path: Path, kept: Sequence[bool], machine: str) -> None:
    """Drop warm-up runs from a dump that the runtime has just written, so that every reader sees only timed ones.

    Only the list of blocks is rewritten; what it no longer names is never read.
    Nor is `machine`, which goes at the end, by any reader but `stamp`.
    """
    data = bytearray(path.read_bytes())
    root = Table.at_offset(memoryview(data), 4)
    (start, count), names = root.span(1, 4), [block.text(0) for block in root.tables(1)]
    runs = [index for index, name in enumerate(names) if name == _RUN_BLOCK]
    if len(runs) != len(kept):
        raise ValueError(f"the dump has {len(runs)} runs, and the runtime made {len(kept)}")
    pointers = np.frombuffer(data, "<u4", count, start)
    chosen = np.array([*range(runs[0]), *itertools.compress(runs, kept)])
    pointers[: len(chosen)] = pointers[chosen] + 4 * (chosen - np.arange(len(chosen)))
    data[start - 4 : start] = len(chosen).to_bytes(4, "little")
    body = data[4:] + _STAMP + machine.encode()
    body += bytes(-(len(body) + 4) % 8)
    path.write_bytes(len(body).to_bytes(4, "little") + body)


def stamp(path: Path) -> str:
    """The machine and thread count that etprof recorded a dump with; "" for anyone else's dump."""
    _, found, machine = bytes(files.mapped(path)[-1024:]).rpartition(_STAMP)
    return machine.rstrip(b"\0").decode(errors="replace") if found else ""
