"""The XNNPACK backend, and the portable backend, which uses the same quantizer."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from etprof.errors import EtprofError
from etprof.lowering.backends.backend import Backend, ScriptLines
from etprof.lowering.backends.quantizer_filter import skipping
from etprof.lowering.backends.xnnpack import written_weights
from etprof.model import graph
from etprof.records.number_format import Format
from etprof.records.program import PORTABLE
from etprof.records.recipe import Recipe
from etprof.upstream import shortcuts
from etprof.upstream import xnnpack as hooks
from etprof.upstream.patching import wrap

_GROUP_MULTIPLE = 32  # XNNPACK's 4-bit kernels work on blocks of this many weights
_KEEP_PORTABLE_SOURCE = """\
def keep_portable(partitioner):
    for config in getattr(partitioner, "target_partitioner_configs", {}).values():

        def check(node, program, stock_check=config.check_constraints):
            return not node.meta.get("keep_portable") and stock_check(node, program)

        config.check_constraints = check
    return partitioner"""


class Portable(Backend):
    def check_recipe(self, recipe: Recipe) -> None:
        if recipe.format.scale_per == "group":
            cause = f"the portable backend has no kernels for {recipe.base}"
            raise EtprofError(
                "Choosing the recipe", cause, "backend='xnnpack', or recipe='int8-dynamic'"
            )

    def partitioners(self) -> list[Any]:
        return []

    def script_lines(self) -> ScriptLines:
        return ScriptLines()

    def quantizer(self, number_format: Format) -> Any:
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

        config = xnnpack.get_symmetric_quantization_config(
            is_per_channel=number_format.scale_per == "channel", is_dynamic=number_format.is_dynamic
        )
        return xnnpack.XNNPACKQuantizer().set_global(config)

    def keep_float(self, quantizer: Any, kept: Callable[[Any], bool]) -> Any:
        """executorch 1.5 ignores the filter for a `cat`, so those are skipped in another way."""
        filtered = super().keep_float(quantizer, kept)
        return skipping(filtered, lambda node: graph.op(node) == "cat" and kept(node))

    def keep_portable(self, partitioner: Any, kept: Callable[[Any], bool]) -> Any:
        """XNNPACK's partitioner has one config for each operator, which says what it takes."""
        if not hasattr(partitioner, "target_partitioner_configs"):
            return super().keep_portable(partitioner, kept)
        configs = partitioner.target_partitioner_configs
        changed = copy.copy(partitioner)
        changed.target_partitioner_configs = {op: _refusing(configs[op], kept) for op in configs}
        return changed

    @contextmanager
    def collect_refusals(self) -> Iterator[dict[str, str]]:
        """The reasons are only logged, at a log level that also writes graph files to disk."""
        reasons: dict[str, str] = {}

        def record(_log: Any, _reporter: Any, node: Any, reason: str) -> None:
            reasons.setdefault(graph.provenance(node).name, reason)

        with wrap(hooks.REFUSE_NODE, record, optional=True):
            yield reasons


class Xnnpack(Portable):
    def __init__(self, recipe: Recipe) -> None:
        self._has_users_passes = bool(recipe.passes)

    def check_recipe(self, recipe: Recipe) -> None:
        size = recipe.group_size
        if recipe.format.scale_per == "group" and size % _GROUP_MULTIPLE:
            cause = f"group_size is {size}, and XNNPACK needs a multiple of {_GROUP_MULTIPLE}"
            raise EtprofError("Choosing the recipe", cause, "options={'group_size': 32}")

    def partitioners(self) -> list[Any]:
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        return [written_weights.refuse(XnnpackPartitioner())]

    def script_lines(self) -> ScriptLines:
        module = "executorch.backends.xnnpack.partition.xnnpack_partitioner"
        return ScriptLines(
            imports=(f"from {module} import XnnpackPartitioner",),
            partitioners=("XnnpackPartitioner()",),
            keep_portable=_KEEP_PORTABLE_SOURCE,
            refuses=written_weights.has_written_weights,
        )

    def quantizer(self, number_format: Format) -> Any:
        with shortcuts.take("quantizer"):
            return super().quantizer(number_format)

    def take_shortcuts(self) -> AbstractContextManager[Any]:
        if self._has_users_passes:
            return shortcuts.take("xnnpack")
        return shortcuts.take("xnnpack", "stock passes")


def _refusing(config: Any, kept: Callable[[Any], bool]) -> Any:
    def check_constraints(node: Any, program: Any) -> bool:
        is_kept = kept(node) and not graph.converts(node)
        return not is_kept and config.check_constraints(node, program)

    changed = copy.copy(config)
    changed.check_constraints = check_constraints
    return changed


def backend(recipe: Recipe) -> Backend:
    return Portable() if recipe.backend == PORTABLE else Xnnpack(recipe)
