"""Errors from a debug buffer, which holds what each instruction returned on the device."""

from collections.abc import Iterator, Mapping
from typing import Any

from etprof.analysis.attribution import kernel_owners
from etprof.errors import stage
from etprof.formats import etdump
from etprof.lowering import corrections
from etprof.lowering.built_program import Built, Plan
from etprof.measure.error.layer_errors import LayerErrors
from etprof.measure.error.output_errors import Outputs
from etprof.measure.error.probe_graph import Tap
from etprof.measure.error.probe_runner import add_layer_errors
from etprof.model import graph
from etprof.model.class_scores import ClassScores
from etprof.model.export import Subject
from etprof.model.joined_outputs import Joins
from etprof.records.graph import Call
from etprof.records.measurement import Measurement

_ADVICE = "pass the reference and args that the dump was recorded with"
_NOTE = (
    "Errors come from the debug buffer, and assume that it was recorded with these args. It sees "
    "only the outputs of a delegate; without it, etprof runs the .pte here and sees inside."
)
_CORRECTED_NOTE = (
    "There are no per-layer errors, because the recipe's corrections changed the tensors inside "
    "the program."
)


def add_errors(subject: Subject, built: Built, plan: Plan) -> Built:
    """Compare a logged tensor only if it is certain which layer produced it."""
    assert built.artifacts.etdump and built.artifacts.debug_buffer and built.measurement.trace
    with stage("Comparing the debug buffer", _ADVICE):
        dump, buffer = built.artifacts.etdump, built.artifacts.debug_buffer
        logged: Any = etdump.read_tensors(dump, buffer, built.measurement.trace.first_block)
        outputs = Outputs(plan.metrics, class_scores=ClassScores(plan.class_scores, subject))
        if final := logged.pop(None, None):
            expected = subject.outputs(subject.example)
            outputs.add(expected, final, joined=Joins(subject).places(subject.example, expected))

        exits = graph.exits(subject.program) if built.lowering else {}
        taps: list[Tap] = []
        values: list[Any] = []
        for call, tensor in _layer_results(built.measurement, logged):
            # An integer tensor for a float layer is quantized, and the buffer lacks its scale.
            same_kind = (tensor.dtype.kind == "f") == ("float" in call.dtype)
            if same_kind and len(exits.get(call.node, ())) == 1:
                taps.append(Tap(call.id, exits[call.node][0].name, output=len(values)))
                values.append(tensor)
        recipe = built.artifacts.recipe or built.measurement.recipe
        if corrections.that_change_floats(recipe.corrections):
            built = built.with_notes(_CORRECTED_NOTE)
        elif taps:
            errors = LayerErrors(subject, taps, None, None)
            errors.add(subject.example, values)
            built = add_layer_errors(built, errors)
    return built.with_fields(outputs=outputs.result()).with_notes(_NOTE)


def _layer_results(
    measurement: Measurement, logged: Mapping[int, list[Any]]
) -> Iterator[tuple[Call, Any]]:
    """For each group of fused layers: its last layer, and the tensor logged as its result."""
    links, method = measurement.links, measurement.method
    calls = measurement.calls_by_id()
    groups = kernel_owners.attribute(measurement).groups.values()
    group_end = {member: calls[group[-1]] for group in groups for member in group}
    last_instruction = {}
    for instruction in logged:
        for handle in links.instructions.get(instruction, ()):
            if end := group_end.get(links.calls.get(handle, "")):
                last_instruction[end.id] = instruction

    for instruction, tensors in logged.items():
        if instruction in links.delegates:  # a delegate logs its inputs first
            results = len(method.instructions[instruction].writes) if method else 1
            tensors = tensors[-results:]
        writers = kernel_owners.writers(measurement, instruction, len(tensors))
        for writer, tensor in zip(writers, tensors):
            end = group_end.get(writer)
            if end and tensor is not None and last_instruction.get(end.id) == instruction:
                yield end, tensor
