"""The interface of a backend. The defaults suit a backend whose programs run on a device."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from etprof.devices.session import Runnable, Runner
from etprof.errors import EtprofError
from etprof.records.graph import Call
from etprof.records.measurement import Measurement
from etprof.records.number_format import Format
from etprof.records.recipe import Recipe


class Simulator(Protocol):
    """Replaces the device for one program that no runtime on this machine can run."""

    def open(self, runnable: Runnable, threads: int) -> AbstractContextManager[Runner]: ...

    def estimate(self, measurement: Measurement) -> Measurement:
        """Add the facts and notes of the backend's compiler, and its trace if it has one."""


@dataclass(frozen=True)
class ScriptLines:
    """Python source that lowers an edge graph as a backend does, for a package's export.py."""

    imports: tuple[str, ...] = ()
    partitioners: tuple[str, ...] = ()  # an expression for each, in order
    passes: tuple[str, ...] = ()  # expressions for the passes that run after partitioning
    # Defines `keep_portable(partitioner)`, which makes it refuse the nodes whose `meta` has a true
    # "keep_portable". It is empty if the backend has no such function.
    keep_portable: str = ""
    # Defines `restore_marks(node)`, if the backend needs metadata that saving a graph drops.
    restore_marks: str = ""
    # Whether etprof's partitioner refuses a node of a program although the stock one takes it.
    refuses: Callable[[Any, Any], bool] = lambda node, program: False


class Backend:
    default_recipe = "fp32"
    options: tuple[str, ...] = ()  # the keys of `Recipe.options` that it reads
    default_options: Mapping[str, Any] = {}  # used unless the recipe sets them
    own_formats: tuple[Format, ...] = ()  # formats that its compiler applies to a float graph
    preserved_ops: tuple[Any, ...] = ()  # ATen operators not to decompose, if it has no partitioner
    mixes_formats = True  # whether one program can have several quantized formats
    has_wide_activations = False  # whether it has kernels for 16-bit integer activations

    def check_recipe(self, recipe: Recipe) -> None:
        """Refuse a recipe that is sure to fail. In a list of backends, only the first is asked."""

    def partitioners(self) -> list[Any]:
        raise NotImplementedError

    def script_lines(self) -> ScriptLines | None:
        """How to lower without etprof, or None if that cannot be written down."""
        return None

    def quantizer(self, number_format: Format) -> Any:
        raise NotImplementedError

    def keep_float(self, quantizer: Any, kept: Callable[[Any], bool]) -> Any:
        """Return a version of `quantizer` that skips the nodes for which `kept` is true."""
        if not hasattr(quantizer, "set_filter_function"):
            cause = f"{type(quantizer).__name__} has no set_filter_function, which keep_float needs"
            raise EtprofError("Quantization", cause, "exclude the modules in the quantizer itself")
        own = quantizer.filter_fn or (lambda node: True)
        changed = copy.copy(quantizer)
        changed.set_filter_function(lambda node: own(node) and not kept(node))
        return changed

    def add_formats(self, quantizer: Any, formats: Mapping[Format, Callable[[Any], bool]]) -> Any:
        """Return a quantizer that also gives each format to the nodes that pass its test.

        `quantizer` skips those nodes already.
        """
        from torchao.quantization.pt2e.quantizer import ComposableQuantizer

        def only_for(number_format: Format) -> Any:
            takes = formats[number_format]
            return self.keep_float(self.quantizer(number_format), lambda node: not takes(node))

        return ComposableQuantizer([quantizer, *map(only_for, formats)])

    def keep_portable(self, partitioner: Any, kept: Callable[[Any], bool]) -> Any:
        """Return a version of `partitioner` that refuses the nodes for which `kept` is true."""
        cause = f"keep_portable cannot make a {type(partitioner).__name__} leave a layer out"
        raise EtprofError("Lowering", cause, "exclude the layer in a partitioner of your own")

    def unreadable_calls(self, calls: Sequence[Call]) -> set[str]:
        """The ids of the calls whose results the probe cannot return without changing a kernel."""
        return set()

    def take_shortcuts(self) -> AbstractContextManager[Any]:
        """A context in which lowering skips work that cannot change the result."""
        return nullcontext()

    def collect_refusals(self) -> AbstractContextManager[dict[str, str]]:
        """While lowering, collect why each node stayed outside the delegate, by provenance name."""
        return nullcontext({})

    def compile(
        self, partition: Callable[[], Any], finish: Callable[[Any], Any], probe: bool = False
    ) -> tuple[Any, Simulator | None]:
        """Run the two steps of a lowering, and return the `ExecutorchProgramManager`.

        `partition` makes an `EdgeProgramManager` with delegates, and `finish` turns that into the
        program. A `probe` is run only for its outputs, so it needs no estimate of its time.
        """
        return finish(partition()), None
