"""XNNPACK; and, with the same quantizer, portable kernels or the user's own partitioners."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest import mock

from etprof.capture import graph, shortcuts
from etprof.capture.backends.backend import Backend
from etprof.errors import EtprofError
from etprof.records.program import PORTABLE
from etprof.records.recipe import Recipe


class Xnnpack(Backend):
    def __init__(self, partitioners: list[Any] | None) -> None:
        self._partitioners = partitioners

    def partitioners(self) -> list[Any]:
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        return [XnnpackPartitioner()] if self._partitioners is None else self._partitioners

    def quantizer(self, per_channel: bool, dynamic: bool) -> Any:
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

        config = xnnpack.get_symmetric_quantization_config(
            is_per_channel=per_channel, is_dynamic=dynamic
        )
        return shortcuts.without_training_patterns(xnnpack.XNNPACKQuantizer().set_global(config))

    def keep_float(self, quantizer: Any, kept: Callable[[Any], bool]) -> Any:
        if not hasattr(quantizer, "set_filter_function"):
            cause = f"{type(quantizer).__name__} has no set_filter_function, which keep_float needs"
            raise EtprofError("Quantization", cause, "exclude the modules in the quantizer itself")
        own = quantizer.filter_fn or (lambda node: True)
        return copy.copy(quantizer).set_filter_function(lambda node: own(node) and not kept(node))

    def shortcuts(self) -> AbstractContextManager[None]:
        return nullcontext() if self._partitioners == [] else shortcuts.lean_xnnpack_passes()

    @contextmanager
    def refusals(self) -> Iterator[dict[str, str]]:
        from executorch.exir.backend.utils import WhyNoPartition

        reasons: dict[str, str] = {}

        # The reasons are only logged, at a level that also makes the backend write graphs to the working folder.
        def record(_: Any, node: Any, reason: str) -> None:
            reasons.setdefault(graph.provenance(node).name, reason)

        with mock.patch.object(WhyNoPartition, "__call__", record):
            yield reasons


def backend(recipe: Recipe) -> Backend:
    if isinstance(recipe.backend, str):
        return Xnnpack([] if recipe.backend == PORTABLE else None)
    given = list(recipe.backend) if isinstance(recipe.backend, list | tuple) else [recipe.backend]
    if not all(hasattr(each, "partition") and not isinstance(each, str | type) for each in given):
        advice = "a backend's name, or a list of Partitioner objects"
        raise EtprofError(
            "Choosing the backend", f"{recipe.backend!r} is not a list of partitioners", advice
        )
    return Xnnpack(given)
