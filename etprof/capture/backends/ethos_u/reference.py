"""Runs a program as the NPU would: partitions in the TOSA reference model, the rest in PyTorch.

Calling the lowered graph itself would only give the fake-quantized result, in floats.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from executorch.backends.arm.constants import NHWC_ORDER, NNHWC_ORDER
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Interpreter, Node

from etprof.capture import graph
from etprof.capture.backends.ethos_u.compiler import Compiled
from etprof.capture.devices.process import WorkerProcess
from etprof.capture.devices.session import Runner, Scenario
from etprof.capture.inputs import to_numpy
from etprof.errors import EtprofError, stage

_STAGE = "Running the TOSA reference model"
_ADVICE = (
    "check the inputs; if they are right, keep_float=[...] with the module that the error names"
)


class PartitionedGraph:
    """A copy of a partitioned graph, with the partition behind each delegate call, in run order."""

    def __init__(self, program: ExportedProgram, compiled: Sequence[Compiled]) -> None:
        self.graph, self.module = Graph(), torch.nn.Module()
        self.graph.output(self.graph.graph_copy(program.graph, {}))
        self.input_specs = list(program.graph_signature.input_specs)
        self.output_kinds = [spec.kind for spec in program.graph_signature.output_specs]
        self.held = program.constants | program.state_dict
        self.partitions: dict[Node, Compiled] = {}
        for node in self.graph.nodes:
            if node.op == "get_attr":
                # The branch of a `cond`; or a delegate, of which only the partition is used.
                member = getattr(program.graph_module, node.target)
                kept = copy.deepcopy(member) if isinstance(member, GraphModule) else None
                setattr(self.module, node.target, kept)
            elif graph.target(node).endswith("executorch_call_delegate"):
                blob = getattr(program.graph_module, node.args[0].target).processed_bytes
                self.partitions[node] = next(each for each in compiled if each.blob is blob)
        if len(self.partitions) != len(compiled):
            raise EtprofError(
                "Lowering",
                "the CPU decides whether some of its NPU partitions run, so Vela's cycles do not "
                "add up to a run",
                "profile each branch of the torch.cond or loop as a model of its own",
            )


class ReferenceRunner(Interpreter, Runner):
    """The reference model aborts on graphs that it cannot run, so it lives in a worker process."""

    def __init__(self, partitioned: PartitionedGraph, worker: WorkerProcess) -> None:
        super().__init__(partitioned.module, graph=partitioned.graph)
        self.extra_traceback, self._partitioned, self._worker = False, partitioned, worker

    def outputs(self, scenario: Scenario) -> list[list[Any]]:
        """It keeps no state, so it takes one step."""
        ((_, inputs),) = scenario
        given = (torch.tensor(each) if isinstance(each, np.ndarray) else each for each in inputs)
        arguments = [
            next(given)
            if spec.kind == InputKind.USER_INPUT
            else self._partitioned.held[spec.target]
            for spec in self._partitioned.input_specs
        ]
        with stage(_STAGE, _ADVICE):
            values = self.run(*arguments, enable_io_processing=False)
        pairs = zip(values, self._partitioned.output_kinds)
        return [[to_numpy(value) for value, kind in pairs if kind != OutputKind.BUFFER_MUTATION]]

    def run_node(self, node: Node) -> Any:
        partition = self._partitioned.partitions.get(node)
        if partition is None:
            return super().run_node(node)
        inputs = [
            self.env[each].permute(_order(each.meta["val"])).numpy() for each in node.args[1:]
        ]
        request = "function", "tosa_reference_model", "run", partition.graph, inputs
        arrays, status = self._worker.call(_STAGE, _ADVICE, *request)
        if not status.endswith(".TOSA_VALID"):
            raise EtprofError(_STAGE, f"it ended with {status}", _ADVICE)
        return [_tensor(array, like) for array, like in zip(arrays, node.meta["val"], strict=True)]


def _order(value: torch.Tensor) -> tuple[int, ...]:
    """A TOSA graph takes and gives a channels_last tensor as it lies in memory."""
    order = tuple(value.dim_order())
    return order if order in (NHWC_ORDER, NNHWC_ORDER) else tuple(range(value.ndim))


def _tensor(array: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    order = _order(like)
    stored = torch.from_numpy(array).view(like.dtype).reshape([like.shape[axis] for axis in order])
    return stored.permute(np.argsort(order).tolist())
