"""Reads torch's graphs, for both the patches in this folder and `model.graph`."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etprof.upstream import private


def target(node: Node) -> str:
    """The full name of the node's ATen or edge operator, such as "aten.conv2d.default"."""
    name = getattr(node.target, "__name__", "")
    if isinstance(node.target, private.HigherOrderOperator):
        return f"higher_order.{name}"
    return name if name.count(".") == 2 else str(node.target)


def schema(node: Node) -> Any:
    """The signature of the node's ATen or edge operator. Any other node has None."""
    if isinstance(node.target, private.OpOverload):
        return node.target._schema  # if torch renames this, fail here and do not return None
    return getattr(node.target, "_schema", None)


def weights(program: ExportedProgram) -> dict[str, Any]:
    """The program's parameters, buffers and constants, by name."""
    return program.constants | program.state_dict


def is_plain_tensor(value: Any) -> bool:
    """False for subclasses, such as fake or quantized ones, which store values differently."""
    return type(value) in (torch.Tensor, torch.nn.Parameter)
