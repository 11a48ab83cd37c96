"""Computes the shapes in a graph with dynamic inputs, for the input size that it was run with.

A graph states each dynamic dimension as a formula, such as "(s65 - 3)//2 + 1", beside its value
for the export's example. The text may come from a file, so it is never executed: it is parsed, and
only the arithmetic in the tables below is carried out.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from etprof.records.graph import GraphNode, Lowering, Shape

UNKNOWN = (
    "The program takes dynamic shapes, and its files do not say at what size it ran. So shape and "
    "macs are empty where they depend on the size. To fill them in, pass reference=, and args= "
    "with inputs of that size."
)

_LARGEST = 2**63
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # overflows at once on a huge power, where ** would hang
}
# The function names that torch.utils._sympy.functions and sympy print.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("FloorToInt", "floor"), math.floor),
    **dict.fromkeys(("CeilToInt", "ceiling"), math.ceil),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Max": max,
    "Min": min,
    "ToFloat": float,
    "TruncToInt": math.trunc,
}


def is_dynamic(lowering: Lowering) -> bool:
    return any(node.formulas for node in lowering.edge if node.target == "input")


def resize_lowering(lowering: Lowering, shapes: Sequence[Shape] | None) -> Lowering:
    source, edge = resize(lowering.source, shapes), resize(lowering.edge, shapes)
    return replace(lowering, source=source, edge=edge)


def resize(graph: Sequence[GraphNode], shapes: Sequence[Shape] | None) -> tuple[GraphNode, ...]:
    """Return the graph for tensor inputs of `shapes`. A shape that cannot be computed is None."""
    inputs = [node for node in graph if node.target == "input" and node.shape is not None]
    example = [node.shape or () for node in inputs]
    as_exported = shapes is not None and all(a == b for a, b in zip(example, shapes))
    before, now = _bind(inputs, example), _bind(inputs, shapes or ())

    def at_size(node: GraphNode) -> GraphNode:
        # A data-dependent dimension has no example value, and is recorded as 0.
        if not node.formulas or (as_exported and all(node.shape or ())):
            return node
        understood = _shape(node, before) == node.shape
        return replace(node, shape=_shape(node, now) if understood else None)

    return tuple(map(at_size, graph))


def _bind(inputs: Sequence[GraphNode], shapes: Sequence[Shape]) -> dict[str, int]:
    """Solve for each symbol's value. An input's dimension is always `a * symbol + b`."""
    symbols = {}
    for node, shape in zip(inputs, shapes):
        for formula, size in zip(node.formulas, shape):
            name = next(iter(re.findall(r"\b[a-z]\d+\b", formula)), "")
            offset, at_one = _value(formula, {name: 0}), _value(formula, {name: 1})
            if offset is not None and at_one is not None and at_one != offset:
                symbols[name] = (size - offset) // (at_one - offset)
    fit = all(_shape(node, symbols) == s for node, s in zip(inputs, shapes) if node.formulas)
    return symbols if fit else {}


def _shape(node: GraphNode, symbols: Mapping[str, int]) -> Shape | None:
    sizes = [_value(formula, symbols) for formula in node.formulas]
    known = tuple(size for size in sizes if size is not None and size >= 0)
    return known if len(known) == len(sizes) else None


def _value(formula: str, symbols: Mapping[str, int]) -> int | None:
    """Evaluate a formula. Return None unless it is plain arithmetic with a whole-number result."""
    try:
        value = _compute(ast.parse(formula, mode="eval").body, symbols)
        return int(value) if value == int(value) and abs(value) < _LARGEST else None
    except (
        SyntaxError,
        LookupError,
        TypeError,
        ValueError,
        ArithmeticError,
        RecursionError,
        MemoryError,
    ):
        return None


def _compute(tree: ast.expr, symbols: Mapping[str, int]) -> float:
    match tree:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name):
            return symbols[name]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_compute(operand, symbols)
        case ast.BinOp(left=left, op=op, right=right):
            return _OPERATORS[type(op)](_compute(left, symbols), _compute(right, symbols))
        case ast.Call(func=ast.Name(id=name), args=arguments):
            return _FUNCTIONS[name](*(_compute(each, symbols) for each in arguments))
    raise ValueError("not arithmetic")
