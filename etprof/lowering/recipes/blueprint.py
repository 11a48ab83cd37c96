"""The `Blueprint`: the model, recipe, backend and calibration data of one build."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from etprof.analysis.attribution import calls
from etprof.lowering import rewrites
from etprof.lowering.backends.backend import Backend
from etprof.lowering.recipes import embeddings
from etprof.model import graph
from etprof.model.export import Subject
from etprof.model.inputs import Batch
from etprof.records.recipe import EMBEDDING_BITS, Recipe, covers


@dataclass(frozen=True)
class Blueprint:
    subject: Subject
    recipe: Recipe
    backend: Backend
    calibration: Iterable[Batch]
    reference: Subject | None = None  # the float model to compare with, if not the subject
    is_tied: bool = False  # whether the subject's nodes were matched with the reference's layers
    # What `module` did to the graph, which may be less than the recipe asks for.
    _applied: dict[str, Any] = field(default_factory=dict, init=False, compare=False)

    @property
    def title(self) -> str:
        return (self.reference or self.subject).title

    @property
    def source(self) -> Subject:
        """The model whose calls are the layers."""
        return self.reference if self.reference and self.is_tied else self.subject

    def module(self) -> GraphModule:
        """A copy of the float graph for a recipe to change, with rewrites and embeddings applied.

        The copy shares its weights with the model.
        """
        module = self.subject.program.module(check_guards=False)
        if bits := self.recipe.options.get(EMBEDDING_BITS):
            nodes = [node for node in module.graph.nodes if not self.kept(node)]
            self._applied["bits"] = embeddings.quantize(nodes, bits)
        if self.changes_graph:
            self._applied["rewrites"] = rewrites.apply(module, self.recipe.rewrites)
        return module

    def applied_recipe(self) -> Recipe:
        """The recipe without the rewrites and options that changed nothing. Valid after a build."""
        options = dict(self.recipe.options)
        if bits := self._applied.get("bits"):
            options[EMBEDDING_BITS] = bits
        else:
            options.pop(EMBEDDING_BITS, None)
        changed = self._applied.get("rewrites", ())
        applied = tuple(name for name in self.recipe.rewrites if name in changed)
        return replace(self.recipe, options=options, rewrites=applied)

    @property
    def changes_graph(self) -> bool:
        """Whether `module` gives a graph that differs from the model's."""
        return bool(self.recipe.rewrites or self.recipe.options.get(EMBEDDING_BITS))

    @property
    def is_already_quantized(self) -> bool:
        """Whether the recipe names a PT2E format, and the model has static scales already.

        An NPU's default recipe is such a format, and must not quantize the model a second time.
        """
        number_format = self.recipe.format
        if not (number_format.is_known and number_format.has_quantizer):
            return False
        return any(map(graph.is_static_quantize, self.subject.program.graph.nodes))

    @property
    def applies_format(self) -> bool:
        """Whether etprof converts the graph to the recipe's number format before lowering it."""
        if self.recipe.format in self.backend.own_formats or self.is_already_quantized:
            return False
        return bool(self.recipe.format.module)

    def unquantized(self) -> ExportedProgram:
        """The graph with the recipe's rewrites and embeddings, but without its number format."""
        return self.export(self.module()) if self.changes_graph else self.subject.program

    @cached_property
    def layer_ids(self) -> dict[str, str]:
        """The id of each call, by the name of its provenance."""
        return {call.node: call.id for call in calls.calls_of(self.source.nodes)}

    def names(self, places: Collection[str], node: Node) -> bool:
        """Whether one of a recipe's lists of modules and layers names this node."""
        layer = self.layer_ids.get(graph.provenance(node).name, "") if places else ""
        return covers(places, graph.module_of(node), layer)

    def kept(self, node: Node) -> bool:
        """Whether the recipe keeps this node in float."""
        return self.names(self.recipe.keep_float, node)

    def partitioners(self) -> list[Any]:
        partitioners = self.backend.partitioners()
        if not self.recipe.keep_portable:
            return partitioners
        is_kept = partial(self.names, self.recipe.keep_portable)
        return [self.backend.keep_portable(each, is_kept) for each in partitioners]

    def export(self, module: GraphModule) -> ExportedProgram:
        """Export the changed graph, for the same inputs as the float one."""
        return self.subject.export(module, self.subject.tracing_example)
