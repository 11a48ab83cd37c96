"""Finds the parts of an output that the model concatenated or stacked from several tensors.

A detector returns pixel coordinates and probabilities in one tensor. The coordinates hold nearly
all of its energy, so its SQNR can be high even if every probability is wrong. Each part is
therefore also measured separately.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from etprof.analysis import operators
from etprof.analysis.accuracy.metrics import Places
from etprof.analysis.attribution import calls
from etprof.errors import EtprofError, stage
from etprof.model import graph
from etprof.model.export import Subject
from etprof.model.inputs import Batch

_REARRANGING = {
    "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand",
    "permute", "transpose", "t", "movedim", "swapaxes", "slice", "select", "narrow", "flip",
}  # fmt: skip


class Joins:
    """Works out which part each element of a concatenated output came from.

    While the float graph runs, each tensor between the concatenation and the output gets a shadow
    tensor. The shadow holds each element's part number, and is rearranged in the same way as the
    real tensor.
    """

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        # the shapes of the sample that `_places` was computed for
        self._shapes: list[Any] | None = None
        self._places: dict[int, Places] = {}

    def places(self, batch: Batch, expected: Sequence[tuple[str, Any]]) -> dict[int, Places]:
        """Map each concatenated output's position in `expected` to its parts' element indices."""
        values = [value for _name, value in expected]
        shapes = [getattr(each, "shape", None) for each in (*batch.tensors(), *values)]
        if shapes != self._shapes:
            self._shapes = shapes
            try:
                with stage("Finding the outputs' parts", ""):
                    self._places = self._find(batch, values)
            # a reference model may not be exportable; its outputs are then not split
            except EtprofError:
                self._places = {}
        return self._places

    def _find(self, batch: Batch, expected: list[Any]) -> dict[int, Places]:
        program = self._subject.program
        outputs = graph.user_outputs(program)
        tail = set().union(*map(_tail, outputs))
        if not tail or len(outputs) != len(expected):
            return {}

        numbered, names = self._number(batch, tail)
        found: dict[int, Places] = {}
        for position, (node, value) in enumerate(zip(outputs, expected)):
            if node in tail and numbered[node].shape == value.shape:
                flat = numbered[node].numpy().ravel()
                order = np.argsort(flat, kind="stable")
                numbers, starts = np.unique(flat[order], return_index=True)
                found[position] = dict(
                    zip((names[n] for n in numbers), np.split(order, starts[1:]))
                )
        return found

    def _number(self, batch: Batch, tail: set[Node]) -> tuple[dict[Node, Any], list[str]]:
        """Return the tensor of part numbers for each node in `tail`, and the parts' names."""
        ids = {call.node: call.id for call in calls.calls_of(self._subject.nodes)}
        numbers: dict[str, int] = {}
        numbered: dict[Node, Any] = {}

        def visit(node: Node, value: Any) -> Any:
            if node in tail and _is_elementwise(node):
                numbered[node] = numbered[node.args[0]]
            elif node in tail:
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), numbered.get)
                numbered[node] = node.target(*args, **kwargs)
            elif not torch.is_tensor(value):
                # pass on ints, which are sizes
                numbered[node] = value if isinstance(value, int) else None
            elif not tail.isdisjoint(node.users):
                name = ids.get(graph.provenance(_producer(node)).name, node.name)
                number = numbers.setdefault(name, len(numbers))
                numbered[node] = torch.full_like(value, number, dtype=torch.int32)
            return value

        self._subject.run_graph(batch, visit)
        return numbered, list(numbers)


def _tail(node: Any) -> set[Node]:
    """Return the nodes between `node` and the concatenations that feed it, inclusive, if any."""
    if not isinstance(node, Node) or node.op != "call_function":
        return set()
    if graph.op(node) in operators.JOINS:
        return {node}.union(*map(_tail, node.args[0]))
    if graph.op(node) in _REARRANGING or _is_elementwise(node):
        earlier = _tail(node.args[0])
        return earlier | {node} if earlier else set()
    return set()


def _is_elementwise(node: Node) -> bool:
    """Return whether each output element depends only on the same element of the first input."""
    op = graph.op(node)
    if op in operators.IDENTITIES or graph.converts(node):
        return True
    return operators.category(op) == "elementwise" and node.all_input_nodes == [node.args[0]]


def _producer(node: Node) -> Node:
    """The node that computed a part, before it was rearranged for the join."""
    while node.op == "call_function" and (graph.op(node) in _REARRANGING or graph.converts(node)):
        if node.args[0].op != "call_function" or len(node.args[0].users) > 1:
            break  # the source may feed another part too
        node = node.args[0]
    return node
