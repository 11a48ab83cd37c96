"""The backend itself: Arm's quantizer and partitioner, and what etprof keeps of each program that they make."""

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.exir.backend.utils import WhyNoPartitionReporter
from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs

from etprof.capture import graph, toolchain
from etprof.capture.backends.backend import Backend, Runner
from etprof.capture.backends.ethos_u import compiler, reference
from etprof.capture.backends.ethos_u import estimate as vela_estimate
from etprof.errors import EtprofError
from etprof.records.measurement import Measurement
from etprof.records.program import Program


class EthosU(Backend):
    default_recipe = "int8"
    runs_here = False

    def __init__(self, name: str, given: Mapping[str, Any], options: tuple[str, ...]) -> None:
        self.options, self._name, self._given = options, name, given
        self._programs: weakref.WeakKeyDictionary[Any, reference.Lowered] = (
            weakref.WeakKeyDictionary()
        )

    def _spec(self) -> EthosUCompileSpec:
        given = self._given
        return EthosUCompileSpec(
            self._name,
            given.get("system_config"),
            given.get("memory_mode"),
            list(given.get("vela_flags", ())),
            compiler.CONFIG if "vela_config" in given else None,
        )

    def partitioners(self) -> list[Any]:
        return [EthosUPartitioner(self._spec())]

    def quantizer(self, per_channel: bool, dynamic: bool) -> Any:
        return EthosUQuantizer(self._spec()).set_global(
            get_symmetric_quantization_config(per_channel)
        )

    def keep_float(self, quantizer: Any, kept: Callable[[Any], bool]) -> Any:
        if not getattr(quantizer, "use_composable_quantizer", False):
            cause = f"keep_float needs Arm's composable quantizer, and this {type(quantizer).__name__} is not one"
            raise EtprofError("Quantization", cause, "exclude the modules in the quantizer itself")
        finder = SimpleNamespace(find_nodes=lambda model: filter(kept, model.graph.nodes))
        quantizer = copy.deepcopy(quantizer)
        quantizer.set_node_finder(None, finder)
        return quantizer

    @contextmanager
    def refusals(self) -> Iterator[dict[str, str]]:
        reasons: dict[str, str] = {}

        def record(_: Any, node: Any, reason: str) -> None:
            if node.op == "call_function" and not graph.converts(node):
                reasons.setdefault(graph.provenance(node).name, reason)

        with mock.patch.object(WhyNoPartitionReporter, "report_reject", record):
            yield reasons

    def compile(
        self, partition: Callable[[], Any], finish: Callable[[Any], Any], probe: bool = False
    ) -> Any:
        with compiler.watching(not probe, self._given.get("vela_config")) as compiled:
            lowered = partition()
        # `finish` rewrites the graph in place, into a form that only the runtime can run.
        kept = reference.Lowered(lowered.exported_program(), compiled)
        manager = finish(
            _with_integer_io(lowered) if self._given.get("quantized_io") and not probe else lowered
        )
        self._programs[manager] = kept
        return manager

    def runner(
        self, manager: Any, pte: Path, program: Program, threads: int
    ) -> AbstractContextManager[Runner]:
        return reference.Reference(self._programs[manager], threads)

    def estimate(self, manager: Any, measurement: Measurement) -> Measurement:
        budget, version = self._given.get("sram_budget"), toolchain.version("ethos-u-vela")
        clock_hz = self._given.get("clock_hz")
        size = int(self._name.rpartition("-")[2])
        npu = vela_estimate.Npu(
            self._name,
            size,
            f"Vela {version}",
            clock_hz and float(clock_hz),
            budget and int(budget),
        )
        compiled = self._programs[manager].partitions.values()
        partitions = [
            vela_estimate.Partition(each.graph, each.handles, each.report)
            for each in compiled
            if each.report
        ]
        return vela_estimate.estimated(measurement, partitions, npu)


def _with_integer_io(lowered: Any) -> Any:
    """Only an input that is quantized at once, or an output that was just dequantized, can be left in integers."""
    program = lowered.exported_program()
    nodes = {node.name: node for node in program.graph.nodes}
    readers = [
        list(nodes[name].users) if name in nodes else []
        for name in program.graph_signature.user_inputs
    ]
    inputs = [
        index
        for index, each in enumerate(readers)
        if len(each) == 1 and graph.is_static_quantize(each[0])
    ]
    outputs = [
        index
        for index, node in enumerate(program.graph.output_node().args[0])
        if getattr(node, "name", None) in program.graph_signature.user_outputs
        and graph.target(node) == "quantized_decomposed.dequantize_per_tensor.default"
    ]
    return lowered.transform([QuantizeInputs(lowered, inputs), QuantizeOutputs(lowered, outputs)])
