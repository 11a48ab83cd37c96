"""The Core ML backend: Apple's partitioner and quantizer."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import coremltools
import torch
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.backends.apple.coreml.partition import coreml_partitioner

from etprof.errors import EtprofError
from etprof.lowering.backends.backend import Backend, ScriptLines
from etprof.lowering.backends.partitioner_filter import refusing
from etprof.lowering.backends.quantizer_filter import skipping
from etprof.model import graph
from etprof.records.number_format import FORMATS, Format
from etprof.records.recipe import Recipe
from etprof.upstream.coreml import IS_SUPPORTED, is_partitioning
from etprof.upstream.patching import wrap

_FIRST_WITH_INT8 = "iOS17"
_FILLER = re.compile(r"^Skipping op for CoreML delegation because |\s+Overriding (op )?support\.")


class CoreMl(Backend):
    """Core ML's compiler turns a float32 graph into float16 unless it is told not to."""

    default_recipe = "fp16"
    own_formats = (FORMATS["fp16"],)
    mixes_formats = False

    def __init__(self, recipe: Recipe, options: tuple[str, ...]) -> None:
        self._recipe, self.options = recipe, options

    def _settings(self) -> tuple[str, str | None, str]:
        """The names of the compute unit, the deployment target and the precision."""
        number_format, given = self._recipe.format, self._recipe.options
        default_target = _FIRST_WITH_INT8 if number_format.is_quantized else None
        return (
            given.get("compute_unit", "all").upper(),
            given.get("deployment_target", default_target),
            "FLOAT32" if number_format.is_float32 else "FLOAT16",
        )

    def partitioners(self) -> list[Any]:
        unit, target, precision = self._settings()
        specs = CoreMLBackend.generate_compile_specs(
            compute_unit=coremltools.ComputeUnit[unit],
            minimum_deployment_target=target and coremltools.target[target],
            compute_precision=coremltools.precision[precision],
        )
        return [coreml_partitioner.CoreMLPartitioner(compile_specs=specs)]

    def script_lines(self) -> ScriptLines:
        unit, target, precision = self._settings()
        settings = [f"compute_unit=coremltools.ComputeUnit[{unit!a}]"]
        settings.append(f"compute_precision=coremltools.precision[{precision!a}]")
        if target:
            settings.append(f"minimum_deployment_target=coremltools.target[{target!a}]")
        specs = f"CoreMLBackend.generate_compile_specs({', '.join(settings)})"
        return ScriptLines(
            imports=(
                "import coremltools",
                "from executorch.backends.apple.coreml.compiler import CoreMLBackend",
                f"from {coreml_partitioner.__name__} import CoreMLPartitioner",
            ),
            partitioners=(f"CoreMLPartitioner(compile_specs={specs})",),
        )

    def quantizer(self, number_format: Format) -> Any:
        from coremltools.optimize.torch import quantization
        from executorch.backends.apple.coreml.quantizer import CoreMLQuantizer

        if number_format.is_dynamic:
            raise EtprofError("Quantization", "Core ML has no dynamic scales", "keep_float=[...]")
        config = quantization.ModuleLinearQuantizerConfig(
            quantization_scheme="symmetric",
            activation_dtype=torch.quint8,
            weight_dtype=torch.qint8,
            weight_per_channel=number_format.scale_per == "channel",
        )
        return CoreMLQuantizer(quantization.LinearQuantizerConfig(global_config=config))

    def keep_float(self, quantizer: Any, kept: Callable[[Any], bool]) -> Any:
        """Apple's quantizer has no filter."""
        return skipping(quantizer, kept)

    def keep_portable(self, partitioner: Any, kept: Callable[[Any], bool]) -> Any:
        return refusing(partitioner, IS_SUPPORTED, kept)

    @contextmanager
    def collect_refusals(self) -> Iterator[dict[str, str]]:
        """The partitioner logs each reason only once, and without the node that it is about."""
        reasons: dict[str, str] = {}

        def ask_and_record(is_supported: Any, support: Any, submodules: Any, node: Any) -> bool:
            said: list[str] = []
            support.log_once = said.append
            is_taken = is_supported(support, submodules, node)
            if is_partitioning(support) and said and not is_taken and node.op == "call_function":
                reasons.setdefault(graph.provenance(node).name, _FILLER.sub("", said[0]))
            return is_taken

        with wrap(IS_SUPPORTED, ask_and_record):
            yield reasons
