"""The float model: exported once, and run as the reference."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from etprof.capture import graph, inputs, state
from etprof.capture.inputs import Batch, Data
from etprof.errors import EtprofError, stage
from etprof.records.graph import GraphNode

_EXPORT_ADVICE = (
    "make torch.export.export(model, args, kwargs) succeed. Replace Python branches on tensor values with torch.cond "
    "or torch.where, and return tensors, tuples or dicts (for transformers models, pass use_cache=False)"
)


@dataclass
class Subject:
    """The float model, in eval mode, with its example input."""

    model: torch.nn.Module
    example: Batch
    title: str
    dynamic_shapes: Any = None
    given: ExportedProgram | None = None  # where the user did the export
    channels_last: bool = False  # whether the program is to take channels_last inputs as they are
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._snapshot, self.stateful = state.Snapshot(self.model), True
        batch = self.example.copy()
        with stage(
            "Running the model in PyTorch",
            "check that model(*args, **kwargs) runs on the example input",
        ):
            try:
                self.model(*batch.args, **batch.kwargs)
            finally:
                self.stateful = self._snapshot.restore()
        pairs = zip(batch.tensors(), self.example.tensors())
        self.writes_inputs = any(
            not torch.equal(after.nan_to_num(), before.nan_to_num()) for after, before in pairs
        )
        if self.stateful:
            self.notes.append(
                "The model keeps state. Errors are measured from its initial state on both sides."
            )

    def reset(self) -> None:
        if self.stateful:
            self._snapshot.restore()

    def outputs(self, batch: Batch) -> list[tuple[str, Any]]:
        """The float model's outputs, flat and named, from its initial state."""
        batch = batch.copy()
        with stage("Running the model in PyTorch", "check that the model runs on every sample"):
            found = inputs.named_leaves(self.model(*batch.args, **batch.kwargs))
        found = [
            (name, value.clone() if isinstance(value, torch.Tensor) else value)
            for name, value in found
        ]
        self.reset()
        return found

    def data(self, name: str, source: Any, dynamic: bool = False) -> Data:
        return Data(
            name, source, self.example, inputs.parameter_names(self.model), dynamic or self.dynamic
        )

    @property
    def dynamic(self) -> bool:
        return bool(self.dynamic_shapes or (self.given and self.given.range_constraints))

    @cached_property
    def tracing_example(self) -> Batch:
        """Export takes a transposed example for the program's layout, and one tensor passed twice for one input."""

        def dense(tensor: torch.Tensor) -> torch.Tensor:
            last = self.channels_last and tensor.ndim == 4
            return tensor.clone(
                memory_format=torch.channels_last if last else torch.contiguous_format
            )

        return self.example.map(dense)

    @cached_property
    def program(self) -> ExportedProgram:
        if self.given:
            shared = itertools.chain(self.given.state_dict.values(), self.given.constants.values())
            program = copy.deepcopy(self.given, {id(tensor): tensor for tensor in shared})
        else:
            with stage("Export", _EXPORT_ADVICE), _contiguous_weights(self.model):
                program = self.export(self.model, self.tracing_example)
        graph.claim_branches(program)
        hints = inputs.leaves(self.dynamic_shapes)
        if any(
            isinstance(hint, type(Dim.AUTO)) and hint.type.name != "STATIC" and hint.max is None
            for hint in hints
        ):
            self.notes.append(
                "With Dim.AUTO or Dim.DYNAMIC the example's size is the largest that the program accepts. "
                "Use Dim(name, max=...) to allow more."
            )
        if not self.channels_last and any(
            t.ndim == 4 and not t.is_contiguous() for t in self.example.tensors()
        ):
            self.notes.append(
                "The program takes its input in contiguous layout. For channels_last, use "
                "etprof.Recipe(options={'channels_last': True})."
            )
        return program

    def export(self, module: torch.nn.Module, example: Batch) -> ExportedProgram:
        shapes = self.dynamic_shapes
        if module is not self.model and self.dynamic:
            shapes = _shapes_of(self.program, example)
        return torch.export.export(module, example.args, example.kwargs, dynamic_shapes=shapes)

    @cached_property
    def nodes(self) -> tuple[GraphNode, ...]:
        return graph.nodes(self.program)


def _shapes_of(program: ExportedProgram, example: Batch) -> Any:
    """The dynamic shapes of `program`, for exporting a graph made from it, whose arguments have other names."""
    values = [
        node.meta.get("val")
        for node in program.graph.nodes
        if node.name in program.graph_signature.user_inputs
    ]
    shapes = torch.export.ShapesCollection()
    for tensor, value in zip(
        example.tensors(), (each for each in values if isinstance(each, torch.Tensor))
    ):
        sizes = {
            axis: size.node.expr
            for axis, size in enumerate(value.shape)
            if not isinstance(size, int)
        }
        bounds = {axis: program.range_constraints.get(size) for axis, size in sizes.items()}
        shapes[tensor] = {
            axis: Dim.AUTO(min=int(b.lower), max=int(b.upper))
            if b and b.upper.is_Integer
            else Dim.AUTO
            for axis, b in bounds.items()
        }
    return shapes


@contextmanager
def _contiguous_weights(model: torch.nn.Module) -> Iterator[None]:
    """channels_last weights fail to lower, so export sees contiguous copies."""
    with state.preserved(model):
        copies: dict[int, torch.nn.Parameter] = {}
        for module in model.modules():
            for name, weight in list(
                module.named_parameters(recurse=False, remove_duplicate=False)
            ):
                if not weight.is_contiguous():
                    dense = torch.nn.Parameter(weight.contiguous(), weight.requires_grad)
                    setattr(module, name, copies.setdefault(id(weight), dense))
        yield


@contextmanager
def subject(
    model: Any, example: Batch | None, title: str = "", **options: Any
) -> Iterator[Subject]:
    """`model`, an `nn.Module` or an `ExportedProgram`, ready to measure. Afterwards it is as it was."""
    notes, given = [], model if isinstance(model, ExportedProgram) else None
    if given:
        if example is None and given.example_inputs:
            example = inputs.example(*given.example_inputs)
            notes.append("No inputs were given, so the exported program's own example was used.")
        keywords = given.call_spec.in_spec.child(1).context
        if example and example.kwargs.keys() == {
            *keywords
        }:  # the graph takes them in the order that export saw
            example = Batch(example.args, {name: example.kwargs[name] for name in keywords})
        with stage(
            "Reading the exported program", "export the model again with this version of torch"
        ):
            model = given.module()
        notes.append(
            "PyTorch's times are those of the exported graph. Pass the nn.Module to time the model itself."
        )
    if not isinstance(model, torch.nn.Module):
        advice = "pass an nn.Module, an ExportedProgram, a lowered program, or a path to a .pt2, .pte or .bpte"
        raise EtprofError("Reading the model", f"it is a {type(model).__name__}", advice)
    if example is None:
        raise EtprofError(
            "Reading the inputs",
            "there is no example input",
            "pass args=, as in profile(model, (x,))",
        )
    with state.preserved(model):
        if not given:
            if any(module.training for module in model.modules()):
                notes.append(
                    "The model was in train mode. It was profiled in eval mode, and left as it was."
                )
            model.eval()
        title = title or ("exported program" if given else type(model).__name__)
        yield Subject(model, example, title, given=given, notes=notes, **options)
