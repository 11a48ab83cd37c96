"""What shared code asks of a backend. The defaults suit one whose programs a device runs."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from etprof.devices.session import Runnable, Runner
from etprof.errors import EtprofError
from etprof.records.graph import Call
from etprof.records.measurement import Measurement
from etprof.records.number_format import Format
from etprof.records.recipe import Recipe


class Simulator(Protocol):
    """Stands in for the device, for one program that no runtime here can run."""

    def open(self, runnable: Runnable, threads: int) -> AbstractContextManager[Runner]: ...

    def estimate(self, measurement: Measurement) -> Measurement:
        """Add the facts and notes of the backend's compiler, and its trace if it has one."""


class Backend:
    default_recipe = "fp32"
    options: tuple[str, ...] = ()  # the keys of `Recipe.options` that it reads
    default_options: Mapping[str, Any] = {}  # those that it needs, unless the recipe sets them
    own_formats: tuple[Format, ...] = ()  # those that its own compiler applies to a float graph
    preserved_ops: tuple[Any, ...] = ()  # ATen operators to keep whole, with no partitioner to ask

    def check_recipe(self, recipe: Recipe) -> None:
        """Refuse a recipe that is sure to fail here. Of several backends, the first is asked."""

    def partitioners(self) -> list[Any]:
        raise NotImplementedError

    def quantizer(self, number_format: Format) -> Any:
        raise NotImplementedError

    def keep_float(self, quantizer: Any, kept: Callable[[Any], bool]) -> Any:
        """`quantizer`, or a copy, that leaves alone the nodes for which `kept` is true."""
        if not hasattr(quantizer, "set_filter_function"):
            cause = f"{type(quantizer).__name__} has no set_filter_function, which keep_float needs"
            raise EtprofError("Quantization", cause, "exclude the modules in the quantizer itself")
        own = quantizer.filter_fn or (lambda node: True)
        changed = copy.copy(quantizer)
        changed.set_filter_function(lambda node: own(node) and not kept(node))
        return changed

    def keep_portable(self, partitioner: Any, kept: Callable[[Any], bool]) -> Any:
        """`partitioner`, or a copy, that does not take the nodes for which `kept` is true."""
        cause = f"keep_portable cannot make a {type(partitioner).__name__} leave a layer out"
        raise EtprofError("Lowering", cause, "exclude the layer in a partitioner of your own")

    def unreadable_calls(self, calls: Sequence[Call]) -> set[str]:
        """The ids of the calls whose results the probe cannot return without changing a kernel."""
        return set()

    def take_shortcuts(self) -> AbstractContextManager[Any]:
        """Around a lowering: skip work that cannot change the result."""
        return nullcontext()

    def collect_refusals(self) -> AbstractContextManager[dict[str, str]]:
        """Around a lowering: why each node stayed outside the delegate, by its provenance."""
        return nullcontext({})

    def compile(
        self, partition: Callable[[], Any], finish: Callable[[Any], Any], probe: bool = False
    ) -> tuple[Any, Simulator | None]:
        """Take the two steps of a lowering, and give the `ExecutorchProgramManager`.

        `partition` makes an `EdgeProgramManager` with delegates, and `finish` the program from it.
        Of a `probe`, only the outputs are ever asked for.
        """
        return finish(partition()), None
