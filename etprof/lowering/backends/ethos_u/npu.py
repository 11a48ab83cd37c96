"""The Ethos-U backend: Arm's quantizer and partitioner, and the simulator of each program."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.backends.arm.quantizer.arm_quantizer import get_symmetric_a16w8_quantization_config
from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs
from torch.nn import Linear

from etprof.devices import local
from etprof.devices.session import Runnable, Runner
from etprof.errors import EtprofError
from etprof.lowering.backends.backend import Backend, ScriptLines, Simulator
from etprof.lowering.backends.cortex_m import RESTORE_MARKS_SOURCE
from etprof.lowering.backends.ethos_u import compiler, estimate, reference
from etprof.lowering.backends.partitioner_filter import logged_refusals
from etprof.model import graph
from etprof.records.measurement import Measurement
from etprof.records.number_format import Format
from etprof.upstream import toolchain
from etprof.upstream.ethos_u import REFUSE_NODE

_DEQUANTIZE = "quantized_decomposed.dequantize_per_tensor.default"


class EthosU(Backend):
    default_recipe = "int8"
    has_wide_activations = True

    def __init__(self, name: str, given: Mapping[str, Any], options: tuple[str, ...]) -> None:
        self.options, self._name, self._given = options, name, given

    def _compile_spec(self) -> EthosUCompileSpec:
        given = self._given
        return EthosUCompileSpec(
            self._name,
            given.get("system_config"),
            given.get("memory_mode"),
            list(given.get("vela_flags", ())),
            compiler.CONFIG if "vela_config" in given else None,
        )

    def partitioners(self) -> list[Any]:
        return [EthosUPartitioner(self._compile_spec())]

    def script_lines(self) -> ScriptLines | None:
        given = self._given
        if given.get("quantized_io") or "vela_config" in given:
            return None
        settings = [self._name, given.get("system_config"), given.get("memory_mode")]
        settings.append(list(given.get("vela_flags", ())))
        on_cpu = ScriptLines()
        if "cpu" in given:
            from etprof.lowering.backends.cortex_m.kernels import script_lines_for

            on_cpu = script_lines_for(given["cpu"])
        own = "from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner"
        spec = f"EthosUCompileSpec({', '.join(map(ascii, settings))})"
        return ScriptLines(
            imports=(own, *on_cpu.imports),
            partitioners=(f"EthosUPartitioner({spec})",),
            passes=on_cpu.passes,
            restore_marks=RESTORE_MARKS_SOURCE,
        )

    def quantizer(self, number_format: Format) -> Any:
        quantizer = EthosUQuantizer(self._compile_spec()).set_global(_config_of(number_format))
        # CMSIS-NN's Linear takes int8, with one scale for all of its weights.
        if "cpu" in self._given and not number_format.has_wide_activations:
            quantizer.set_module_type(Linear, get_symmetric_quantization_config(False))
        return quantizer

    def keep_float(self, quantizer: Any, kept: Callable[[Any], bool]) -> Any:
        if not getattr(quantizer, "use_composable_quantizer", False):
            kind = type(quantizer).__name__
            cause = f"keep_float needs Arm's composable quantizer, and this {kind} is not one"
            raise EtprofError("Quantization", cause, "exclude the modules in the quantizer itself")
        quantizer = copy.deepcopy(quantizer)
        quantizer.set_node_finder(None, _finder(kept))
        return quantizer

    def add_formats(self, quantizer: Any, formats: Mapping[Format, Callable[[Any], bool]]) -> Any:
        """Arm's quantizer holds several configurations, and the one that was added last wins."""
        for number_format, takes in formats.items():
            quantizer.set_node_finder(_config_of(number_format), _finder(takes))
        return quantizer

    def keep_portable(self, partitioner: Any, kept: Callable[[Any], bool]) -> Any:
        def is_node_supported(submodules: Any, node: Any) -> bool:
            return graph.converts(node) or not kept(node)

        check = SimpleNamespace(is_node_supported=is_node_supported)
        return EthosUPartitioner(self._compile_spec(), additional_checks=[check])

    def collect_refusals(self) -> AbstractContextManager[dict[str, str]]:
        return logged_refusals(REFUSE_NODE)

    def compile(
        self, partition: Callable[[], Any], finish: Callable[[Any], Any], probe: bool = False
    ) -> tuple[Any, Simulator]:
        with compiler.watching(not probe, self._given.get("vela_config")) as compiled:
            manager = partition()
        # The simulator takes and returns floats, even if the program's inputs are integers.
        shipped = self._use_cpu_kernels(manager)
        partitioned = reference.PartitionedGraph(graph.only_method(shipped), compiled)
        if self._given.get("quantized_io") and not probe:
            shipped = self._use_cpu_kernels(_use_integer_io(manager))
        return finish(shipped), _Simulator(partitioned, self._describe_npu())

    def _use_cpu_kernels(self, manager: Any) -> Any:
        if "cpu" not in self._given:
            return manager
        from etprof.lowering.backends.cortex_m.kernels import use_kernels

        return use_kernels(manager, self._given["cpu"])

    def _describe_npu(self) -> estimate.Npu:
        clock_hz, budget = self._given.get("clock_hz"), self._given.get("sram_budget")
        return estimate.Npu(
            self._name,
            macs_per_cycle=int(self._name.rpartition("-")[2]),
            compiler=f"Vela {toolchain.version('ethos-u-vela')}",
            clock_hz=clock_hz and float(clock_hz),
            sram_budget=budget and int(budget),
        )


def _config_of(number_format: Format) -> Any:
    is_per_channel = number_format.scale_per == "channel"
    if number_format.has_wide_activations:
        return get_symmetric_a16w8_quantization_config(is_per_channel)
    return get_symmetric_quantization_config(is_per_channel)


def _finder(is_wanted: Callable[[Any], bool]) -> Any:
    return SimpleNamespace(find_nodes=lambda model: filter(is_wanted, model.graph.nodes))


@dataclass(frozen=True)
class _Simulator:
    partitioned: reference.PartitionedGraph
    npu: estimate.Npu

    @contextmanager
    def open(self, runnable: Runnable, threads: int) -> Iterator[Runner]:
        with closing(local.launch_worker(threads)) as worker:
            yield reference.ReferenceRunner(self.partitioned, worker)

    def estimate(self, measurement: Measurement) -> Measurement:
        partitions = [
            estimate.Partition(each.graph, each.handles, each.report)
            for each in self.partitioned.partitions.values()
            if each.report
        ]
        return estimate.add_estimate(measurement, partitions, self.npu)


def _use_integer_io(manager: Any) -> Any:
    """Drop the quantize node after each input, and the dequantize node before each output."""
    program = graph.only_method(manager)
    nodes = {node.name: node for node in program.graph.nodes}
    inputs, outputs = [], []
    for index, name in enumerate(program.graph_signature.user_inputs):
        readers = list(nodes[name].users) if name in nodes else []
        if len(readers) == 1 and graph.is_static_quantize(readers[0]):
            inputs.append(index)
    for index, node in enumerate(program.graph.output_node().args[0]):
        is_returned = getattr(node, "name", None) in program.graph_signature.user_outputs
        if is_returned and graph.target(node) == _DEQUANTIZE:
            outputs.append(index)
    passes = [
        QuantizeInputs(manager, inputs, exported_program=program),
        QuantizeOutputs(manager, outputs, exported_program=program),
    ]
    return manager.transform(passes)
