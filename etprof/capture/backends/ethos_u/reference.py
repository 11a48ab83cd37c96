"""Runs a lowered program as the NPU would: each partition in the TOSA reference model, and the rest in PyTorch.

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
from etprof.capture.devices.runtime import Worker
from etprof.capture.inputs import to_numpy
from etprof.errors import EtprofError, stage

_STAGE = "Running the TOSA reference model"
_ADVICE = (
    "check the inputs; if they are right, keep_float=[...] with the module that the error names"
)


class Lowered:
    """A copy of a partitioned graph, with the partition behind each delegate call, in run order."""

    def __init__(self, program: ExportedProgram, compiled: Sequence[Compiled]) -> None:
        self.graph, self.module = Graph(), torch.nn.Module()
        self.graph.output(self.graph.graph_copy(program.graph, {}))
        signature, held = program.graph_signature, program.constants | program.state_dict
        self.held = [
            None if s.kind == InputKind.USER_INPUT else held[s.target]
            for s in signature.input_specs
        ]
        self.returned = [spec.kind != OutputKind.BUFFER_MUTATION for spec in signature.output_specs]
        self.partitions: dict[Node, Compiled] = {}
        for node in self.graph.nodes:
            if (
                node.op == "get_attr"
            ):  # the branch of a `cond`, or a delegate, of which only the partition is used
                branch = getattr(program.graph_module, node.target)
                setattr(
                    self.module,
                    node.target,
                    copy.deepcopy(branch) if isinstance(branch, GraphModule) else None,
                )
            elif graph.target(node).endswith("executorch_call_delegate"):
                blob = getattr(program.graph_module, node.args[0].target).processed_bytes
                self.partitions[node] = next(each for each in compiled if each.blob is blob)
        if len(self.partitions) != len(compiled):
            cause = "the CPU decides whether some of its NPU partitions run, so Vela's cycles do not add up to a run"
            raise EtprofError(
                "Lowering",
                cause,
                "profile each branch of the torch.cond or loop as a model of its own",
            )


class Reference(Worker):
    """The reference model aborts on graphs that it cannot run, so it lives in the worker process."""

    def __init__(self, lowered: Lowered, threads: int) -> None:
        super().__init__(threads)
        self._lowered = lowered

    def reset(self) -> None:
        """Every run starts from the initial state."""

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        given = (torch.tensor(each) if isinstance(each, np.ndarray) else each for each in inputs)
        arguments = [next(given) if held is None else held for held in self._lowered.held]
        with stage(_STAGE, _ADVICE):
            outputs = _Interpreter(self._lowered, self).run(*arguments, enable_io_processing=False)
        return [
            to_numpy(value) for value, returned in zip(outputs, self._lowered.returned) if returned
        ]


class _Interpreter(Interpreter):
    def __init__(self, lowered: Lowered, worker: Worker) -> None:
        super().__init__(lowered.module, graph=lowered.graph)
        self.extra_traceback, self._partitions, self._worker = False, lowered.partitions, worker

    def run_node(self, node: Node) -> Any:
        if node not in self._partitions:
            return super().run_node(node)
        inputs = [
            self.env[each].permute(_order(each.meta["val"])).contiguous().numpy()
            for each in node.args[1:]
        ]
        request = "tosa_reference_model", "run", self._partitions[node].graph, inputs
        arrays, status = self._worker.call(_STAGE, _ADVICE, "function", *request)
        if status.name != "TOSA_VALID":
            raise EtprofError(_STAGE, f"it ended with {status.name}", _ADVICE)
        return [
            _tensor(array, value) for array, value in zip(arrays, node.meta["val"], strict=True)
        ]


def _order(value: torch.Tensor) -> tuple[int, ...]:
    """A TOSA graph takes and gives a channels_last tensor as it lies in memory."""
    order = tuple(value.dim_order())
    return order if order in (NHWC_ORDER, NNHWC_ORDER) else tuple(range(value.ndim))


def _tensor(array: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    order = _order(like)
    stored = torch.from_numpy(array).view(like.dtype).reshape([like.shape[axis] for axis in order])
    return stored.permute(np.argsort(order).tolist())
