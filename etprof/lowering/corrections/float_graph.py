"""A copy of the float graph whose weights a correction may replace."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.traceback import NodeSource, NodeSourceAction

from etprof.errors import stage
from etprof.lowering.rewrites import writes
from etprof.model import graph, state
from etprof.model.export import Subject
from etprof.model.inputs import Batch

_CALIBRATION_ADVICE = "pass batches of finite values, shaped like the example input"


class FloatGraph:
    """Its nodes have the names and the provenance of the model's own, so layer ids stay.

    It starts with the model's own tensors. They are only ever replaced, never written to.
    """

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.program = _copy_program(subject.program)
        self.replaced: dict[str, Tensor] = {}  # the new weights, by their names in the model
        placeholders = self.program.graph.find_nodes(op="placeholder")
        specs = self.program.graph_signature.input_specs
        held = graph.weights(self.program)
        self._names = {
            node: spec.target
            for node, spec in zip(placeholders, specs)
            if _is_dense_float32(held.get(spec.target))
        }
        self._original = {node: held[name] for node, name in self._names.items()}
        written = writes.written(self.program.graph)
        self._written_memory = {
            self._memory(node)
            for node, name in self._names.items()
            if node in written or name in subject.state_names
        }
        self._uses: Counter[int] = Counter()
        for node in self._names:
            for reader in readers_of_values(node):
                self._uses[self._memory(node)] += times_read(node, reader)

    @property
    def nodes(self) -> Sequence[Node]:
        return list(self.program.graph.nodes)

    def is_constant(self, node: Any) -> bool:
        """Whether the node is a stored float32 tensor that the model never writes to."""
        if not isinstance(node, Node) or node not in self._names:
            return False
        return self._memory(node) not in self._written_memory

    def is_private(self, node: Any) -> bool:
        """Whether the node is a constant that is read in only one place."""
        return self.is_constant(node) and self._uses[self._memory(node)] == 1

    def name(self, node: Node) -> str:
        return self._names[node]

    def weight(self, node: Node) -> Tensor:
        return self.replaced.get(self._names[node], self._original[node]).detach()

    def replace(self, node: Node, weight: Tensor) -> None:
        name = self._names[node]
        weight = weight.to(torch.float32).contiguous()
        self.replaced[name] = weight
        if isinstance(self._original[node], torch.nn.Parameter):
            weight = torch.nn.Parameter(weight, requires_grad=False)
        is_in_state_dict = name in self.program.state_dict
        (self.program.state_dict if is_in_state_dict else self.program.constants)[name] = weight

    def untie(self, tied: Node) -> None:
        """Let each module that reads a tied weight read it under its own name, where it has one.

        Export keeps a placeholder for every name of a tied weight, and reads only one of them.
        """
        twins = {
            self.name(node): node
            for node, weight in self._original.items()
            if weight.is_set_to(self._original[tied])
        }
        for reader in list(tied.users):
            if own := twins.get(f"{graph.module_of(reader)}.weight"):
                reader.replace_input_with(tied, own)
        self.program.graph_module.recompile()

    def run(self, batches: Iterable[Batch], visit: graph.Visit) -> None:
        """Run the calibration data, and show each node's value to `visit`."""
        kept: dict[str, Tensor] = {}  # copies of the tensors that the model writes to
        for batch in batches:
            if not (kept and batch.continues):
                kept = graph.copy_weights(self.program, self.subject.state_names)
            with stage("Calibration", _CALIBRATION_ADVICE):
                graph.run(self.program, batch.flat(), visit, kept)

    def _memory(self, node: Node) -> int:
        return state.address(self._original[node])


def readers_of_values(node: Node) -> list[Node]:
    """The node's users, without those that look only at its shape or its dtype."""
    return [user for user in node.users if not graph.op(user).startswith(("sym_", "assert_"))]


def times_read(node: Node, reader: Node) -> int:
    operands: list[Node] = []
    torch.fx.map_arg((reader.args, reader.kwargs), operands.append)
    return operands.count(node)


def _is_dense_float32(value: Any) -> bool:
    if not graph.is_plain_tensor(value):
        return False
    return value.dtype == torch.float32 and value.layout == torch.strided and value.numel() > 0


def _copy_program(program: ExportedProgram) -> ExportedProgram:
    copied = graph.copy_sharing_weights(program)
    for node, original in zip(copied.graph.nodes, program.graph.nodes):
        node.name = original.name  # copying a graph renames a node that is called "input"
        node.meta["from_node"] = [NodeSource(original, "etprof", NodeSourceAction.CREATE)]
    copied.graph_module.recompile()
    return copied
