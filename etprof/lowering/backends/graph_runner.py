"""Runs a lowered graph in PyTorch, for a backend whose programs no runtime here can run."""

import copy
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Interpreter, Node

from etprof.devices.session import Runner, Scenario, Step
from etprof.errors import Kind, stage
from etprof.model import graph
from etprof.model.inputs import to_numpy

ADVICE = (
    "check the inputs; if they are right, keep_float=[...] with the module that the error names"
)


class KeptGraph:
    """A copy of a graph, since PyTorch cannot run the original after `to_executorch` changes it."""

    def __init__(self, program: ExportedProgram) -> None:
        self.graph, self.module = Graph(), torch.nn.Module()
        self.graph.output(self.graph.graph_copy(program.graph, {}))
        self.input_specs = list(program.graph_signature.input_specs)
        self.output_specs = list(program.graph_signature.output_specs)
        self.weights = graph.weights(program)
        for node in self.graph.find_nodes(op="get_attr"):
            # A `cond`'s branch is copied. A delegate is left out, since its backend simulates it.
            member = getattr(program.graph_module, node.target)
            kept = copy.deepcopy(member) if isinstance(member, GraphModule) else None
            setattr(self.module, node.target, kept)


class GraphRunner(Interpreter, Runner):
    """`stage_name` says in an error message what was being run."""

    def __init__(self, kept: KeptGraph, stage_name: str) -> None:
        super().__init__(kept.module, graph=kept.graph)
        self.extra_traceback, self._kept, self._stage_name = False, kept, stage_name
        self.restart()

    def restart(self) -> None:
        self._weights = dict(self._kept.weights)

    def outputs(self, scenario: Scenario) -> list[list[Any]]:
        self.restart()
        return [self.advance(step) for step in scenario]

    def advance(self, step: Step, spooled: bool = False) -> list[Any]:
        given = iter(step[1])
        arguments = []
        for spec, node in zip(self._kept.input_specs, self.graph.nodes):
            is_input = spec.kind == InputKind.USER_INPUT
            arguments.append(
                _in_traced_layout(node, next(given)) if is_input else self._weights[spec.target]
            )
        with stage(self._stage_name, ADVICE, Kind.SIMULATOR):
            values = self.run(*arguments, enable_io_processing=False)
        outputs = []
        for value, spec in zip(values, self._kept.output_specs):
            if spec.kind == OutputKind.BUFFER_MUTATION:
                self._weights[spec.target] = value
            else:
                outputs.append(to_numpy(value))
        return outputs


def _in_traced_layout(placeholder: Node, value: Any) -> Any:
    """Make a tensor of an input, in the memory layout that the graph was traced with."""
    if not isinstance(value, np.ndarray):
        return value
    traced = placeholder.meta["val"]
    if traced.ndim == 4 and not traced.is_contiguous():
        return torch.tensor(value).contiguous(memory_format=torch.channels_last)
    return torch.tensor(value).contiguous()
