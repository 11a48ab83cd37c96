"""Runs a program as the NPU would: partitions in the TOSA reference model, the rest in PyTorch.

Calling the lowered graph itself would only give the fake-quantized result, in floats.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from executorch.backends.arm.constants import NHWC_ORDER, NNHWC_ORDER
from torch.export import ExportedProgram
from torch.fx import Node

from etprof.devices.process import WorkerProcess
from etprof.errors import EtprofError, Kind
from etprof.lowering.backends.ethos_u.compiler import Compiled
from etprof.lowering.backends.graph_runner import ADVICE, GraphRunner, KeptGraph
from etprof.model import graph

_STAGE = "Running the TOSA reference model"


class PartitionedGraph(KeptGraph):
    """A graph, with the compiled partition of each delegate call, in run order."""

    def __init__(self, program: ExportedProgram, compiled: Sequence[Compiled]) -> None:
        super().__init__(program)
        self.partitions: dict[Node, Compiled] = {}
        for node in self.graph.nodes:
            if graph.target(node).endswith("executorch_call_delegate"):
                blob = getattr(program.graph_module, node.args[0].target).processed_bytes
                self.partitions[node] = next(each for each in compiled if each.blob is blob)
        if len(self.partitions) != len(compiled):
            raise EtprofError(
                "Lowering",
                "the CPU decides whether some of its NPU partitions run, so Vela's cycles do not "
                "add up to a run",
                "profile each branch of the torch.cond or loop as a model of its own",
                kind=Kind.LOWERING,
            )


class ReferenceRunner(GraphRunner):
    """The reference model aborts on graphs that it cannot run, so it lives in a worker process."""

    def __init__(self, partitioned: PartitionedGraph, worker: WorkerProcess) -> None:
        super().__init__(partitioned, _STAGE)
        self._partitioned, self._worker = partitioned, worker

    def run_node(self, node: Node) -> Any:
        partition = self._partitioned.partitions.get(node)
        if partition is None:
            return super().run_node(node)
        inputs = [
            self.env[each].permute(_tosa_order(each.meta["val"])).numpy() for each in node.args[1:]
        ]
        request = "function", "tosa_reference_model", "run", partition.graph, inputs
        try:
            arrays, status = self._worker.call(_STAGE, ADVICE, *request)
        except EtprofError as error:
            error.kind = Kind.SIMULATOR  # this worker holds the reference model, not the runtime
            raise
        if not status.endswith(".TOSA_VALID"):
            raise EtprofError(_STAGE, f"it ended with {status}", ADVICE, kind=Kind.SIMULATOR)
        return [_tensor(array, like) for array, like in zip(arrays, node.meta["val"], strict=True)]


def _tosa_order(value: torch.Tensor) -> tuple[int, ...]:
    """The axis order of a TOSA graph's input or output. For channels_last it is the memory's."""
    order = tuple(value.dim_order())
    return order if order in (NHWC_ORDER, NNHWC_ORDER) else tuple(range(value.ndim))


def _tensor(array: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    order = _tosa_order(like)
    stored = torch.from_numpy(array).view(like.dtype).reshape([like.shape[axis] for axis in order])
    return stored.permute(np.argsort(order).tolist())
