"""`Subject` holds the user's float model, exports it once, and runs it as the reference."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import InitVar, dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from etprof.analysis.attribution import sizes
from etprof.errors import EtprofError, stage
from etprof.model import (
    dynamic_sizes,
    export_errors,
    graph,
    inputs,
    lost_writes,
    plain_model,
    state,
    unkept_state,
)
from etprof.model.channels_last import allowing_views
from etprof.model.inputs import Batch, Data
from etprof.records.graph import GraphNode
from etprof.records.program import DEFAULT_METHOD


@dataclass
class Subject:
    """The float model, in eval mode, with its example input."""

    model: torch.nn.Module
    example: Batch
    title: str
    dynamic_shapes: Any = None
    given: ExportedProgram | None = None  # set if the user passed an exported program
    channels_last: bool = False  # whether the program should take its inputs in channels_last
    notes: list[str] = field(default_factory=list)
    # Metadata to store in the program, each entry as a method with no arguments.
    constant_methods: dict[str, Any] = field(default_factory=dict)
    method: str = DEFAULT_METHOD  # the name that `model.forward` gets in the program
    # a snapshot of the model from before `make_plain`
    as_found: InitVar[state.Snapshot | None] = None

    def __post_init__(self, as_found: state.Snapshot | None) -> None:
        """Run the model once, to learn whether it keeps state or writes to its inputs."""
        before = state.Snapshot(self.model, earlier=as_found)
        tensors = state.versions(self.model)
        others = unkept_state.read(self.model)
        batch = self.example.copy()
        with stage(plain_model.RUNNING, plain_model.EXAMPLE_ADVICE):
            self.model(*batch.args, **batch.kwargs)
            after = state.versions(self.model)
            buffers = dict(self.model.named_buffers())
            self._unkept = unkept_state.changes(others, self.model)
            has_changed = before.restore()
        # A write can leave the values unchanged, as adding zeros does. A custom operator can change
        # the values without bumping the version counter. So check both to find the state.
        held = dict(state.named_tensors(self.model))
        self.state_names = {
            name
            for name, tensor in held.items()
            if after.get(name) != tensors[name] or state.address(tensor) in before.written
        }
        self._assigned = [name for name in buffers if buffers[name] is not held.get(name)]
        self.stateful = has_changed or bool(self.state_names)
        written = {state.address(held[name]) for name in self.state_names}
        # The addresses of the parameters that running does not change, which is usually all of
        # them.
        self.constant = set(map(state.address, self.model.parameters())) - written
        self._initial = self.snapshot(self.model)
        self._after_last_batch: state.Snapshot | None = None
        self.writes_inputs = not all(map(state.equal, batch.tensors(), self.example.tensors()))

    def snapshot(self, module: torch.nn.Module) -> state.Snapshot | None:
        """Snapshot the model or a graph made from it, or return None if the model is stateless."""
        return state.Snapshot(module, self.constant) if self.stateful else None

    def reset(self) -> None:
        """Put the model back in its initial state."""
        if self._initial:
            self._initial.restore()

    def resume(self) -> None:
        """Put the model in the state that the last call of `outputs` left."""
        if self._after_last_batch:
            self._after_last_batch.restore()

    def outputs(self, batch: Batch) -> list[tuple[str, Any]]:
        """Run the float model, and return its outputs as a flat list of (name, value).

        The model is reset afterwards, because its exported graph shares its buffers.
        """
        batch = batch.copy()
        if batch.continues:
            self.resume()
        try:
            with stage(plain_model.RUNNING, "check that the model runs on every sample"):
                result = self.model(*batch.args, **batch.kwargs)
            self._after_last_batch = self.snapshot(self.model)
            # An output may be one of the model's buffers, which resetting writes to.
            return [
                (name, value.clone() if torch.is_tensor(value) else value)
                for name, value in inputs.named_leaves(result)
            ]
        finally:
            self.reset()

    def run_graph(
        self, batch: Batch, visit: graph.Visit, around: graph.Around = nullcontext
    ) -> None:
        """Run the float graph from its initial state, as `graph.run` does."""
        initial = graph.copy_weights(self.program, self.state_names)
        graph.run(self.program, batch.flat(), visit, initial, around)

    def data(self, name: str, source: Any, dynamic: bool = False) -> Data:
        """Wrap the user's argument `name` so that it yields batches that this model takes."""
        parameters = inspect.signature(self.model.forward).parameters.values()
        names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        return Data(name, source, self.example, names, dynamic or self.dynamic)

    @property
    def is_graph(self) -> bool:
        """Whether it is an exported graph, whose modules are only names on its nodes."""
        return bool(self.given) or plain_model.is_exported(self.model)

    @property
    def has_torchao_weights(self) -> bool:
        """Whether the model was quantized with torchao's `quantize_`."""
        kinds = map(type, self.model.parameters())
        return any(kind.__module__.startswith("torchao.") for kind in kinds)

    @property
    def weight_bytes(self) -> int:
        tensors = (*self.model.parameters(), *self.model.buffers())
        return sum(each.numel() * each.element_size() for each in tensors)

    @property
    def dynamic(self) -> bool:
        return bool(self.dynamic_shapes or (self.given and self.given.range_constraints))

    @cached_property
    def tracing_example(self) -> Batch:
        """The example with dense and distinct tensors.

        Otherwise export would take a transposed example's strides as the program's layout, and
        would treat a tensor that is passed twice as a single input.
        """

        def dense(tensor: torch.Tensor) -> torch.Tensor:
            if self.channels_last and tensor.ndim == 4:
                return tensor.clone(memory_format=torch.channels_last)
            return tensor.clone(memory_format=torch.contiguous_format)

        return self.example.map(dense)

    @cached_property
    def program(self) -> ExportedProgram:
        """The float graph. It shares its weights with the model."""
        program = graph.copy_sharing_weights(self.given) if self.given else self._export_model()
        unkept_state.check(self.model, self.example, self._unkept, self.constant)
        unkept_state.check_assigned(
            self.model, program, self.example, self._assigned, self.constant
        )
        graph.claim_branches(program)
        graph.rewrite_negated_sizes(program)
        if self.dynamic_shapes:
            dynamic_sizes.check(
                self.model, program, self.tracing_example, self.dynamic_shapes, self.constant
            )
            self.notes += dynamic_sizes.notes(program, self.dynamic_shapes)
        images = [tensor for tensor in self.example.tensors() if tensor.ndim == 4]
        if not self.channels_last and not all(image.is_contiguous() for image in images):
            self.notes.append(
                "The program takes its input in contiguous layout. For channels_last, build it "
                "with options={'channels_last': True} in its recipe."
            )
        return program

    def _export_model(self) -> ExportedProgram:
        try:
            return self._trace(strict=False)
        except (Exception, SystemExit) as error:
            failure = error
        if self.dynamic_shapes:
            export_errors.refuse_missing_axis(failure, self.model)
        # If a strict export fails too, the first error says more: the user's own code raised it.
        try:
            program = self._trace(strict=True)
        except EtprofError:
            raise
        except (Exception, SystemExit):
            again = partial(self._trace, strict=False)
            raise export_errors.explain(failure, self.model, again) from failure
        self.notes.append(
            "The model exports only with torch.export.export(strict=True), so that was used."
        )
        return program

    def _trace(self, strict: bool) -> ExportedProgram:
        example = self.tracing_example
        with state.preserved(self.model, self.constant):
            _make_weights_contiguous(self.model)
            with allowing_views() if self.channels_last and not strict else nullcontext():
                program = torch.export.export(
                    self.model,
                    example.args,
                    example.kwargs,
                    dynamic_shapes=self.dynamic_shapes,
                    strict=strict,
                )
            lost_writes.check(program)
            if self.stateful:
                lost_writes.keep_every_write_back(program)
        return program

    def export(self, module: torch.nn.Module, example: Batch) -> ExportedProgram:
        """Export a graph that was made from the model's, with the same dynamic shapes."""
        shapes = _shapes_of(self.program, example) if self.dynamic else None
        with allowing_views() if self.channels_last else nullcontext():
            return torch.export.export(module, example.args, example.kwargs, dynamic_shapes=shapes)

    @cached_property
    def nodes(self) -> tuple[GraphNode, ...]:
        """The float graph's nodes, resized to the example: a given program's sizes may differ."""
        return sizes.resize(graph.nodes(self.program), self.example.shapes())


def _shapes_of(program: ExportedProgram, example: Batch) -> Any:
    """Return the dynamic shapes of `program`, by tensor, since derived graphs rename inputs."""

    def dimension(size: torch.SymInt) -> Any:
        bounds = program.range_constraints.get(size.node.expr)
        if bounds and bounds.upper.is_Integer:
            return Dim.AUTO(min=int(bounds.lower), max=int(bounds.upper))
        return Dim.AUTO

    shapes = torch.export.ShapesCollection()
    for tensor, shape in zip(example.tensors(), dynamic_sizes.traced_shapes(program)):
        axes = enumerate(shape)
        shapes[tensor] = {axis: dimension(size) for axis, size in axes if type(size) is not int}
    return shapes


def _make_weights_contiguous(model: torch.nn.Module) -> None:
    """channels_last weights fail to lower, so export sees contiguous copies."""
    copies: dict[int, torch.nn.Parameter] = {}  # so that tied weights stay tied
    for module in model.modules():
        own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        for name, weight in own.items():
            if not weight.is_contiguous():
                dense = torch.nn.Parameter(weight.contiguous(), weight.requires_grad)
                setattr(module, name, copies.setdefault(id(weight), dense))


@contextmanager
def subject(
    model: Any, example: Batch | None, title: str = "", method: str = DEFAULT_METHOD, **options: Any
) -> Iterator[Subject]:
    """Yield a `Subject` for an `nn.Module` or `ExportedProgram`, then restore the model."""
    notes = []
    given = model if isinstance(model, ExportedProgram) else None
    if given and method != DEFAULT_METHOD:
        cause = f"an exported program has only forward, and no method {method!r}"
        raise EtprofError("Choosing the method", cause, "leave method= out, or pass the nn.Module")
    if given:
        lost_writes.check(given)
        if example is None and given.example_inputs:
            example = inputs.example(*given.example_inputs)
            notes.append("No inputs were given, so the exported program's own example was used.")
        keywords = given.call_spec.in_spec.child(1).context
        if example and example.kwargs.keys() == set(keywords):
            # The graph takes keyword arguments in the order that export saw them.
            example = Batch(example.args, {name: example.kwargs[name] for name in keywords})
        advice = "export the model again with this version of torch"
        with stage("Reading the exported program", advice):
            model = given.module()
        title = title or "exported program"
    if not isinstance(model, torch.nn.Module):
        advice = (
            "pass an nn.Module, an ExportedProgram, a lowered program, "
            "or a path to a .pt2, .pte or .bpte"
        )
        raise EtprofError("Reading the model", f"it is a {type(model).__name__}", advice)
    if example is None:
        advice = "pass args=, as in profile(model, (x,))"
        raise EtprofError("Reading the inputs", "there is no example input", advice)
    lost_writes.check_assignments(model)
    with state.preserved(model) as snapshot:
        if not given:
            model, notes = plain_model.make_plain(model, example, method)
        title = title or type(model).__name__
        yield Subject(
            model,
            example,
            title,
            given=given,
            notes=notes,
            method=method,
            as_found=snapshot,
            **options,
        )
