"""What a backend has to say about itself. The defaults are those of one that runs on this machine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol

from etprof.capture.devices.runtime import Runtime
from etprof.records.measurement import Measurement
from etprof.records.program import Program


class Runner(Protocol):
    """Computes a program's outputs."""

    def run(self, inputs: Sequence[Any]) -> list[Any]: ...

    def reset(self) -> None:
        """Put the program's mutable buffers back to their initial values."""


class Backend:
    default_recipe = "fp32"
    options: tuple[str, ...] = ()  # the keys of `Recipe.options` that it reads
    runs_here = True  # if not, `runner` and `estimate` are given the manager, and it stays in memory for them

    def partitioners(self) -> list[Any]:
        raise NotImplementedError

    def quantizer(self, per_channel: bool, dynamic: bool) -> Any:
        raise NotImplementedError

    def keep_float(self, quantizer: Any, kept: Callable[[Any], bool]) -> Any:
        """`quantizer`, or a copy, that leaves alone the nodes for which `kept` is true."""
        raise NotImplementedError

    def shortcuts(self) -> AbstractContextManager[None]:
        """Around a lowering: skips work that cannot change the result."""
        return nullcontext()

    @contextmanager
    def refusals(self) -> Iterator[dict[str, str]]:
        """Around a lowering: by the name of a node's provenance, why it stayed outside the delegate."""
        yield {}

    def compile(
        self, partition: Callable[[], Any], finish: Callable[[Any], Any], probe: bool = False
    ) -> Any:
        """Take the two steps of a lowering: to an `EdgeProgramManager` with delegates, and from it to the program.

        A `probe` is only ever given to `runner`.
        """
        return finish(partition())

    def runner(
        self, manager: Any, pte: Path, program: Program, threads: int
    ) -> AbstractContextManager[Runner]:
        """For a program that this backend lowered, be it the one that ships or a probe."""
        return Runtime(pte, program, threads)

    def estimate(self, manager: Any, measurement: Measurement) -> Measurement:
        """`measurement` with the trace, facts and notes of the backend's compiler, if its runner is no `Runtime`."""
        raise NotImplementedError
