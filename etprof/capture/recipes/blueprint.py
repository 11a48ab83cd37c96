"""Everything that one build is made from."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from etprof.capture import graph
from etprof.capture.backends.backend import Backend
from etprof.capture.export import Subject
from etprof.capture.inputs import Batch
from etprof.records.recipe import Recipe


@dataclass(frozen=True)
class Blueprint:
    subject: Subject
    recipe: Recipe
    backend: Backend
    calibration: Iterable[Batch]
    reference: Subject | None = None  # the model that it is compared with, if not the subject
    is_tied: bool = False  # whether the subject's nodes descend from the reference's

    @property
    def title(self) -> str:
        return (self.reference or self.subject).title

    @property
    def source(self) -> Subject:
        """The model whose calls are the layers."""
        return self.reference if self.reference and self.is_tied else self.subject

    def module(self) -> GraphModule:
        """A copy of the float graph for a recipe to change. It shares the model's weights."""
        return self.subject.program.module(check_guards=False)

    def kept(self, node: Node) -> bool:
        """Whether the recipe keeps this node in float."""
        return self.recipe.keeps(graph.module_of(node))

    def export(self, module: GraphModule) -> ExportedProgram:
        """Export the changed graph, for the same inputs as the float one."""
        return self.subject.export(module, self.subject.tracing_example)
