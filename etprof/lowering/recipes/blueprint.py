"""The `Blueprint`: the model, recipe, backend and calibration data of one build."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from etprof.analysis.attribution import calls
from etprof.lowering import corrections, rewrites
from etprof.lowering.backends.backend import Backend
from etprof.lowering.corrections.corrected import Corrected
from etprof.lowering.recipes import embeddings, write_backs
from etprof.lowering.rewrites import editing, writes
from etprof.model import graph
from etprof.model.export import Subject
from etprof.model.inputs import Batch, Data
from etprof.records.number_format import Format
from etprof.records.places import covers
from etprof.records.recipe import EMBEDDING_BITS, Recipe


@dataclass(frozen=True)
class Blueprint:
    subject: Subject
    recipe: Recipe
    backend: Backend
    calibration: Iterable[Batch]
    reference: Subject | None = None  # the float model to compare with, if not the subject
    is_tied: bool = False  # whether the subject's nodes were matched with the reference's layers
    own_text: Iterable[Batch] | None = None  # a language model's data for the corrections
    # `dataclasses.replace` passes this on, so a search does not repeat the corrections' work.
    corrected_models: dict[Any, Corrected] = field(default_factory=dict, compare=False, repr=False)
    # The parts of the recipe that really changed the graph. `module()` fills this in.
    _applied: dict[str, Any] = field(default_factory=dict, init=False, compare=False)

    def __post_init__(self) -> None:
        """Corrections read the calibration data, and the quantizer then reads it again."""
        if self.recipe.corrections and isinstance(self.calibration, Data):
            self.calibration.make_repeatable()
        elif self.recipe.corrections and isinstance(self.calibration, Iterator):
            object.__setattr__(self, "calibration", [batch.copy() for batch in self.calibration])

    @property
    def title(self) -> str:
        return (self.reference or self.subject).title

    @property
    def source(self) -> Subject:
        """The model whose calls are the layers."""
        return self.reference if self.reference and self.is_tied else self.subject

    @property
    def corrected(self) -> Corrected:
        """The model after the recipe's corrections to its float weights."""
        names = corrections.that_change_floats(self.recipe.corrections)
        is_text = self.own_text is not None
        batches = self.calibration if self.own_text is None else self.own_text
        key = id(self.subject), id(batches), names
        if key not in self.corrected_models:
            self.corrected_models[key] = Corrected(self.subject, names, batches, is_text)
        return self.corrected_models[key]

    @property
    def changes_float_weights(self) -> bool:
        """Whether the tensors inside `float_program` differ from the model's own."""
        asked = corrections.that_change_floats(self.recipe.corrections)
        return bool(asked and self.corrected.applied)

    @property
    def float_program(self) -> ExportedProgram:
        """The float graph that is quantized. It has the model's function, and its node names."""
        return self.corrected.program if self.changes_float_weights else self.subject.program

    @property
    def uses_gptq(self) -> bool:
        return corrections.GPTQ in self.recipe.corrections

    def record_gptq(self) -> None:
        """A number format calls this once GPTQ has rounded one of its weights."""
        self._applied[corrections.GPTQ] = True

    def applied_corrections(self) -> tuple[str, ...]:
        """The recipe's corrections that changed something. Valid after a build."""
        changed = list(self.corrected.applied) if self.changes_float_weights else []
        if self._applied.get(corrections.GPTQ):
            changed.append(corrections.GPTQ)
        return tuple(name for name in self.recipe.corrections if name in changed)

    def module(self) -> GraphModule:
        """A copy of the float graph for a recipe to change, with rewrites and embeddings applied.

        The copy shares its weights with the model.
        """
        if self.is_made_functional:
            module = write_backs.functional_module(self.float_program)
        else:
            module = self.float_program.module(check_guards=False)
        given_bits = embeddings.quantize(module.graph, self.embedding_bits)
        # `applied_recipe` reports on the option alone, and not on tables that `formats` names.
        by_option = [
            bits for node, bits in given_bits.items() if not self.names(self.recipe.formats, node)
        ]
        self._applied["bits"] = min(by_option, default=None)
        if self.changes_graph:
            self._applied["rewrites"] = rewrites.apply(module, self.recipe.rewrites)
        return module

    @cached_property
    def is_made_functional(self) -> bool:
        """Whether the build could otherwise lose an in-place write. See write_backs.py."""
        if write_backs.has_delay_line(self.float_program.graph):
            return True
        if not self.applies_format:
            return False
        written = writes.written_indirectly(self.float_program.graph)
        has_casts = self.recipe.base_format.is_float16 and len(self.formats) > 1
        if self.calibrates or has_casts:
            return bool(written)
        # Only a weighted layer's input gets a dynamic scale, so a language model's cache is safe.
        readers = [reader for node in written for reader in node.users]
        has_quantizer = any(number_format.has_quantizer for number_format in self.formats)
        return has_quantizer and any(map(editing.weights, readers))

    def applied_recipe(self) -> Recipe:
        """The recipe without the rewrites and options that changed nothing. Valid after a build."""
        options = dict(self.recipe.options)
        if bits := self._applied.get("bits"):
            options[EMBEDDING_BITS] = bits
        else:
            options.pop(EMBEDDING_BITS, None)
        changed = self._applied.get("rewrites", ())
        applied = tuple(name for name in self.recipe.rewrites if name in changed)
        corrected = self.applied_corrections()
        return replace(self.recipe, options=options, rewrites=applied, corrections=corrected)

    @property
    def changes_graph(self) -> bool:
        """Whether `module` gives a graph that differs from the model's."""
        if self.changes_float_weights or self.is_made_functional:
            return True
        recipe = self.recipe
        return bool(recipe.rewrites or recipe.formats or recipe.options.get(EMBEDDING_BITS))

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
        return any(number_format.module for number_format in self.formats)

    @cached_property
    def formats(self) -> list[Format]:
        """The base's format, and then each other format that the recipe gives to some layer."""
        found = [self.recipe.base_format]
        if self.recipe.layer_formats:
            for node in self.subject.program.graph.nodes:
                if node.op == "call_function" and graph.op(node) != "embedding":
                    found.append(self.format_of(node))
        return list(dict.fromkeys(found))

    @property
    def calibrates(self) -> bool:
        """Whether any layer has static scales."""
        return any(number_format.calibrates for number_format in self.formats)

    def unquantized(self) -> ExportedProgram:
        """The graph with the recipe's rewrites and embeddings, but without its number format."""
        return self.export(self.module()) if self.changes_graph else self.subject.program

    @cached_property
    def layer_ids(self) -> dict[str, str]:
        """The id of each call, by the name of its provenance."""
        return {call.node: call.id for call in calls.calls_of(self.source.nodes)}

    def names(self, places: Collection[str], node: Node) -> bool:
        """Whether one of a recipe's lists of modules and layers names this node."""
        return bool(places) and covers(places, *self.place_of(node))

    def place_of(self, node: Node) -> tuple[str, str]:
        """The node's module, and the id of its layer."""
        return graph.module_of(node), self.layer_ids.get(graph.provenance(node).name, "")

    def format_of(self, node: Node) -> Format:
        if not self.recipe.layer_formats:
            return self.recipe.base_format
        return self.recipe.format_of(*self.place_of(node))

    def takes(self, number_format: Format, node: Node) -> bool:
        """Whether the recipe gives this format to this node."""
        # XNNPACK's quantizer also asks about a convolution's weight and bias, which have no module.
        if node.op == "get_attr":
            return any(self.format_of(user) == number_format for user in node.users)
        return self.format_of(node) == number_format

    def embedding_bits(self, node: Node) -> int | None:
        return self.recipe.embedding_bits_of(*self.place_of(node))

    def partitioners(self) -> list[Any]:
        partitioners = self.backend.partitioners()
        if not self.recipe.keep_portable:
            return partitioners
        is_kept = partial(self.names, self.recipe.keep_portable)
        return [self.backend.keep_portable(each, is_kept) for each in partitioners]

    def export(self, module: GraphModule) -> ExportedProgram:
        """Export the changed graph, for the same inputs as the float one."""
        return self.subject.export(module, self.subject.tracing_example)
