"""Finds the parts of an output that the model joined from several tensors.

A detector puts pixels and probabilities in one tensor. The pixels hold nearly all of its energy, so
its SQNR can be high while every probability is lost. Each part is therefore measured alone too.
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
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
    *("permute", "transpose", "t", "movedim", "swapaxes", "slice", "select", "narrow", "flip"),
}


class Joins:
    """Follows each value of a joined output back to its part.

    The float graph runs with a second tensor beside each one from the join to the output. That
    holds the number of the part in place of every value, and is rearranged as the real one is.
    """

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._shapes: list[Any] | None = None  # of the sample that `_places` is for
        self._places: dict[int, Places] = {}

    def places(self, batch: Batch, expected: Sequence[tuple[str, Any]]) -> dict[int, Places]:
        """For each joined output, by its position in `expected`: where its parts lie."""
        values = [value for _name, value in expected]
        shapes = [getattr(each, "shape", None) for each in (*batch.tensors(), *values)]
        if shapes != self._shapes:
            self._shapes = shapes
            try:
                with stage("Finding the outputs' parts", ""):
                    self._places = self._find(batch, values)
            except EtprofError:  # a reference need not be exportable; its outputs are then whole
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
        """For each node of `tail`, the part number of each of its values; and the parts' names."""
        ids = {call.node: call.id for call in calls.calls_of(self._subject.nodes)}
        numbers: dict[str, int] = {}
        numbered: dict[Node, Any] = {}

        def visit(node: Node, value: Any) -> Any:
            if node in tail and _keeps_places(node):
                numbered[node] = numbered[node.args[0]]
            elif node in tail:
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), numbered.get)
                numbered[node] = node.target(*args, **kwargs)
            elif not torch.is_tensor(value):
                numbered[node] = value if isinstance(value, int) else None  # a size
            elif not tail.isdisjoint(node.users):
                name = ids.get(graph.provenance(_maker(node)).name, node.name)
                number = numbers.setdefault(name, len(numbers))
                numbered[node] = torch.full_like(value, number, dtype=torch.int32)
            return value

        self._subject.run_graph(batch, visit)
        return numbered, list(numbers)


def _tail(node: Any) -> set[Node]:
    """The nodes on the way from the joins that `node` is made of, up to itself. Empty if none."""
    if not isinstance(node, Node) or node.op != "call_function":
        return set()
    if graph.op(node) in operators.JOINS:
        return {node}.union(*map(_tail, node.args[0]))
    if graph.op(node) in _REARRANGING or _keeps_places(node):
        earlier = _tail(node.args[0])
        return earlier | {node} if earlier else set()
    return set()


def _keeps_places(node: Node) -> bool:
    """Whether each of its values follows from the one at the same place in its first input."""
    op = graph.op(node)
    if op in operators.IDENTITIES or graph.converts(node):
        return True
    return operators.category(op) == "elementwise" and node.all_input_nodes == [node.args[0]]


def _maker(node: Node) -> Node:
    """The node that computed a part, before it was rearranged for the join."""
    while node.op == "call_function" and (graph.op(node) in _REARRANGING or graph.converts(node)):
        if node.args[0].op != "call_function" or len(node.args[0].users) > 1:
            break  # another part may come from there too
        node = node.args[0]
    return node
