"""PyTorch's own time for the model: whole, and by operator from `torch.profiler`."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as hooks

from etprof.analysis import eager
from etprof.capture import graph
from etprof.capture.export import Subject
from etprof.records.graph import Call
from etprof.records.measurement import EagerOp

_PROFILED_SHARE = (
    0.4  # of the runs; reading the profiler's events can cost more than running the model
)
_RUN, _MODULE = "etprof run", "etprof module "

Run = list[tuple[str, str, float, float]]  # module, operator, start and duration in ms


def timer(
    subject: Subject, model: Callable[..., Any] | None = None
) -> Callable[[int], list[float]]:
    """A function that times `count` runs of the subject, or of `model` on its example, after one that warms up."""

    def timed(count: int) -> list[float]:
        times, batch = [], subject.example.copy()
        for _ in range(count + 1):
            batch = subject.example.copy() if subject.writes_inputs else batch
            start = time.perf_counter_ns()
            (model or subject.model)(*batch.args, **batch.kwargs)
            times.append((time.perf_counter_ns() - start) / 1e6)
            subject.reset()
        return times[1:]

    return timed


@contextmanager
def _no_native_log() -> Iterator[None]:
    """The profiler's C++ library announces every start and stop on the process's own stderr."""
    original = os.dup(2)
    try:
        with Path(os.devnull).open("w") as sink:
            os.dup2(sink.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


class Profiler:
    """Collects profiled runs of the user's own model, a few at a time."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._runs: list[Run] = []
        first: dict[int, str] = {}
        named = list(subject.model.named_modules(remove_duplicate=False))
        self._aliases = {name: first.setdefault(id(module), name) for name, module in named}
        self._names = first

    def record(self, count: int) -> list[float]:
        """Takes a turn like a timer, but keeps its runs to itself. The first is slow, and is dropped."""
        subject = self._subject
        profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
        with _no_native_log(), self._module_ranges(), profile:
            for _ in range(math.ceil(count * _PROFILED_SHARE) + 1):
                batch = subject.example.copy()
                with torch.profiler.record_function(_RUN):
                    self._forward(batch)
                subject.reset()
        self._runs += self._outermost(profile.profiler.kineto_results.events())[1:]
        return []

    def _forward(self, batch: Any) -> None:
        if not self._subject.given:
            self._subject.model(*batch.args, **batch.kwargs)
            return

        # An exported graph has no modules to hook, so each node is run inside a range of its module's name.
        def around(node: torch.fx.Node) -> Any:
            return torch.profiler.record_function(_MODULE + graph.module_of(node))

        graph.run(
            self._subject.program,
            batch.flat(),
            lambda _, value: value,
            self._subject.stateful,
            around,
        )

    @contextmanager
    def _module_ranges(self) -> Iterator[None]:
        """Global hooks, since a hook on a `TransformerEncoderLayer` itself turns off the fast path that users time."""
        ranges: list[Any] = []

        def enter(module: torch.nn.Module, _: Any) -> None:
            name = self._names.get(id(module))
            ranges.append(
                None if name is None else torch.profiler.record_function(_MODULE + name).__enter__()
            )

        def leave(*_: Any) -> None:
            if opened := ranges.pop():
                opened.__exit__(None, None, None)

        with (
            hooks.register_module_forward_pre_hook(enter),
            hooks.register_module_forward_hook(leave),
        ):
            yield

    @staticmethod
    def _outermost(events: Sequence[Any]) -> list[Run]:
        """The profiler's raw events: building its tree of Python objects takes longer than the runs."""
        spans = sorted((event.start_ns(), -event.end_ns(), event.name()) for event in events)
        runs: list[Run] = []
        modules: list[tuple[int, str]] = []
        run_start = run_end = busy_until = 0
        for start, end, name in ((start, -end, name) for start, end, name in spans):
            while modules and modules[-1][0] <= start:
                modules.pop()
            if name == _RUN:
                runs.append([])
                run_start, run_end = start, end
            elif name.startswith(_MODULE):
                modules.append((end, name.removeprefix(_MODULE)))
            elif (
                "::" in name and not name.startswith("profiler::") and busy_until <= start < run_end
            ):
                runs[-1].append(
                    (
                        modules[-1][1] if modules else "",
                        name,
                        (start - run_start) / 1e6,
                        (end - start) / 1e6,
                    )
                )
                busy_until = end
        return runs

    def operators(self, calls: Sequence[Call]) -> tuple[EagerOp, ...]:
        """Over the runs that took the most common path through the model."""
        paths = [tuple(op[:2] for op in run) for run in self._runs]
        seen = Counter(paths).most_common(1)[0][0]
        if not seen:
            return ()
        times = np.array(
            [[op[2:] for op in run] for run, path in zip(self._runs, paths) if path == seen]
        )
        ids, modules = (
            eager.match(seen, calls, self._aliases),
            {call.id: call.module for call in calls},
        )
        starts = np.median(times[:, :, 0], axis=0).tolist()
        return tuple(
            EagerOp(
                name,
                modules.get(call, module),
                call,
                tuple(times[:, index, 1].tolist()),
                starts[index],
            )
            for index, ((module, name), call) in enumerate(zip(seen, ids))
        )
