"""The Cortex-M backend. It has no partitioner: passes replace quantized operators with its own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
from executorch.backends.cortex_m.quantizer.pattern_matcher import PatternMatcher
from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
from executorch.backends.cortex_m.target_config import CortexMTargetConfig
from torch.export import ExportedProgram
from torch.fx import Node

from etprof.delegates import backend_of_operator
from etprof.devices.session import Runnable, Runner
from etprof.errors import EtprofError
from etprof.formats.etrecord import AFTER_BACKEND
from etprof.lowering.backends import options
from etprof.lowering.backends.backend import Backend, ScriptLines, Simulator
from etprof.lowering.backends.cortex_m import RESTORE_MARKS_SOURCE
from etprof.lowering.backends.graph_runner import GraphRunner, KeptGraph
from etprof.lowering.backends.quantizer_filter import skipping
from etprof.model import graph
from etprof.records.graph import Call
from etprof.records.measurement import Fact, Measurement
from etprof.records.number_format import Format
from etprof.records.program import PORTABLE
from etprof.upstream import private
from etprof.upstream.cortex_m import CONV2D
from etprof.upstream.patching import wrap

_NOTES = (
    "Errors are those of ExecuTorch's reference kernels for CMSIS-NN, in integers. Portable "
    "operators ran in PyTorch.",
    "ram_bytes is the planned arena, with the kernels' scratch buffers. flash_bytes is the .pte. "
    "Neither counts the runtime's own code or stack.",
    "Only a board can time the program: with_etdump takes its dump or its console log.",
)


class CortexM(Backend):
    default_recipe = "int8"
    default_options = {"channels_last": True}  # the quantizer leaves any other convolution in float
    options = tuple(options.MICROCONTROLLER)

    def __init__(self, core: str, given: Mapping[str, Any]) -> None:
        self._core, self._given = core, given
        self._refusals: dict[str, str] = {}
        self.preserved_ops = tuple(cortex_m_edge_compile_config().preserve_ops)

    def partitioners(self) -> list[Any]:
        return []

    def script_lines(self) -> ScriptLines:
        return script_lines_for(self._core)

    def quantizer(self, number_format: Format) -> Any:
        if number_format.is_dynamic:
            raise EtprofError("Quantization", "CMSIS-NN has no dynamic scales", "keep_float=[...]")
        return CortexMQuantizer()

    def keep_float(self, quantizer: Any, kept: Callable[[Any], bool]) -> Any:
        """Arm's quantizer has no filter."""
        return skipping(quantizer, kept, PatternMatcher.Q_PATTERN_MATCHED_KEY)

    def unreadable_calls(self, calls: Sequence[Call]) -> set[str]:
        """A hardswish gets integer kernels only while nothing else reads its input."""
        return {source for call in calls if call.op == "hardswish" for source in call.inputs}

    @contextmanager
    def collect_refusals(self) -> Iterator[dict[str, str]]:
        self._refusals = {}
        yield self._refusals

    def compile(
        self, partition: Callable[[], Any], finish: Callable[[Any], Any], probe: bool = False
    ) -> tuple[Any, Simulator]:
        manager = use_kernels(partition(), self._core)
        if not probe:
            self._refusals.update(_refusals(graph.only_method(manager)))
        simulator = _Simulator(KeptGraph(graph.only_method(manager)), self._core, self._given)
        return finish(manager), simulator


def script_lines_for(core: str) -> ScriptLines:
    """The source of what `use_kernels` does."""
    classes = CortexMPassManager, CortexMTargetConfig
    target = f"CortexMTargetConfig.from_target_string({core!a})"
    return ScriptLines(
        imports=tuple(f"from {each.__module__} import {each.__name__}" for each in classes),
        passes=(f"CortexMPassManager(target_config={target})",),
        restore_marks=RESTORE_MARKS_SOURCE,
    )


def use_kernels(manager: Any, core: str) -> Any:
    """Replace the quantized operators outside any delegate, and add the result to the ETRecord."""
    passes = CortexMPassManager(target_config=CortexMTargetConfig.from_target_string(core))
    with graph.inheriting("from_node", "debug_handle", "nn_module_stack", "stack_trace"):
        manager = manager.transform(passes)
    if record := private.etrecord_or_none(manager):
        copied = graph.copy_sharing_weights(graph.only_method(manager))
        record.add_extra_export_modules({AFTER_BACKEND: copied})
    return manager


def _refusals(program: ExportedProgram) -> dict[str, str]:
    reasons: dict[str, str] = {}
    for node in program.graph.nodes:
        if node.op == "call_function" and graph.target(node).startswith("aten."):
            reasons.setdefault(graph.provenance(node).name, _why_portable(node))
    return reasons


def _why_portable(node: Node) -> str:
    values = [source.meta.get("val") for source in node.all_input_nodes]
    tensors = list(filter(torch.is_tensor, values))
    if graph.op(node) == "convolution" and not _is_channels_last(tensors[0]):
        return "a cortex_m convolution takes only a channels_last image"
    if any(tensor.is_floating_point() for tensor in tensors):
        return f"{graph.target(node)} is in float, and the cortex_m operators take only integers"
    return f"no cortex_m operator stands for this {graph.target(node)}"


def _is_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last)


class _KernelRunner(GraphRunner):
    def run_node(self, node: Node) -> Any:
        if not graph.target(node).startswith("cortex_m."):
            return super().run_node(node)
        with wrap(CONV2D, _integer_conv2d):
            return super().run_node(node)


def _integer_conv2d(
    conv2d: Any, image: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, **settings: Any
) -> torch.Tensor:
    """The reference kernels convolve in int32, which PyTorch cannot do with a dilation.

    float64 holds every int32 exactly, so the result is the same.
    """
    return conv2d(image.double(), weight.double(), bias.double(), **settings).to(image.dtype)


@dataclass(frozen=True)
class _Simulator:
    kept: KeptGraph
    core: str
    given: Mapping[str, Any]

    def open(self, runnable: Runnable, threads: int) -> AbstractContextManager[Runner]:
        return nullcontext(_KernelRunner(self.kept, "Running the reference kernels"))

    def estimate(self, measurement: Measurement) -> Measurement:
        """Add the memory figures from the .pte. There is no estimate of time for a Cortex-M."""
        method, program = measurement.method, measurement.program
        assert method and program
        steps = [each for each in method.instructions if not each.control]
        facts: dict[str, Fact] = {
            "core": self.core,
            "portable_operators": sum(backend_of_operator(s.name) == PORTABLE for s in steps),
            "flash_bytes": program.bytes,
            "ram_bytes": method.arena_bytes,
        }
        if "clock_hz" in self.given:
            facts["clock_hz"] = float(self.given["clock_hz"])
        if "sram_budget" in self.given:
            facts["sram_budget"] = int(self.given["sram_budget"])
        notes = (*measurement.notes, *_NOTES)
        return replace(measurement, facts=measurement.facts | facts, notes=notes)
