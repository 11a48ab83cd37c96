"""Names the line and the module of the user's model at which something happened."""

import linecache
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType

import torch
from torch.fx import Node

from etprof.analysis.attribution.calls import source_line
from etprof.model import graph

# Frames from these packages are skipped when looking for the user's own code.
_TOOLS = ("torch", "etprof", "sympy", "numpy", "contextlib", "functools")


@dataclass(frozen=True)
class Place:
    line: str = ""  # as in "model.py:12: y = self.rnn(x)"
    path: str = ""  # the path of the innermost module; "" for the model itself
    module: torch.nn.Module | None = None

    def __str__(self) -> str:
        """Format as " (module 'rnn', model.py:12: y = self.rnn(x))", or "" if nothing is known."""
        parts = [f"module {self.path!r}"] if self.path else []
        if self.line:
            parts.append(self.line)
        return f" ({', '.join(parts)})" if parts else ""


def of_frames(frames: Iterable[tuple[FrameType, int]], model: torch.nn.Module) -> Place:
    """Find the user's innermost line and module in `frames`, which are outermost first."""
    # A module is known by its `__dict__`, which a view of one of its methods shares.
    paths = {id(vars(module)): path for path, module in model.named_modules()}
    stack_trace, innermost = "", None
    for frame, number in frames:
        owner = frame.f_locals.get("self")
        if isinstance(owner, torch.nn.Module) and id(vars(owner)) in paths:
            innermost = owner
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        file = frame.f_code.co_filename
        if innermost is not None and package not in _TOOLS:
            stack_trace += f'File "{file}", line {number}\n{linecache.getline(file, number)}\n'
    path = "" if innermost is None else paths[id(vars(innermost))]
    return Place(source_line(stack_trace), path, innermost)


def of_node(node: Node) -> Place:
    return Place(source_line(node.meta.get("stack_trace") or ""), graph.module_of(node))
