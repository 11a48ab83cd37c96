"""Adds the float model's side to a profile that was read from files."""

from dataclasses import replace
from typing import Any

from etprof.analysis import attribution
from etprof.capture import accuracy, graph, inputs, toolchain
from etprof.capture.export import Subject
from etprof.capture.layer_errors import LayerErrors
from etprof.capture.probe import Tap
from etprof.errors import stage
from etprof.formats import etdump
from etprof.formats.folder import Artifacts, Folder
from etprof.records.graph import Lowering
from etprof.records.measurement import HOST, Measurement
from etprof.results.profile import Profile
from etprof.workflows import errors, from_model, from_program, measure
from etprof.workflows.target import Target


def profile(
    measurement: Measurement,
    artifacts: Artifacts,
    lowered: Lowering | None,
    reference: Any,
    request: from_model.Request,
) -> Profile:
    if request.recipe is not None:
        artifacts = replace(artifacts, recipe=request.resolved(request.recipe)[0])
    if request.example is None and measurement.method and not artifacts.debug_buffer:
        request.example = inputs.made_up(measurement.method)
        measurement = replace(
            measurement, notes=(from_program.MADE_UP,), facts={"inputs_made_up": True}
        )
    if request.example and measurement.method:
        request.example = inputs.ordered(request.example, measurement.method)
    with (
        from_model.subject_of(reference, request) as subject,
        Folder(request.out, measurement.title).discarded_on_failure() as folder,
    ):
        target = from_program.linked(
            replace(measurement, title=subject.title), artifacts, folder, lowered, subject
        )
        settings = request.settings(subject.example)
        if artifacts.debug_buffer:
            with stage(
                "Comparing the debug buffer",
                "pass the reference and args that the dump was recorded with",
            ):
                _compare_buffer(subject, target, request)
        elif artifacts.pte:
            dynamic = (
                any(value.dynamic for value in measurement.method.inputs)
                if measurement.method
                else False
            )
            measure.choose_data(subject, settings, None, request.samples, dynamic=dynamic)
        else:
            settings.notes.append(
                "Pass pte= to run the program here, or debug_buffer=, to add the errors."
            )
        target.runs = bool(artifacts.pte and not artifacts.debug_buffer)
        trace, here = measurement.trace, f"{toolchain.cpu()}, threads={request.threads}"
        if (
            target.runs
            and trace
            and trace.unit == "ms"
            and artifacts.etdump
            and etdump.stamp(artifacts.etdump) == here
        ):
            # `generate_etdump` made it on this machine, so untraced runs here belong beside it.
            target.measurement = replace(target.measurement, trace=replace(trace, origin=HOST))
            settings.runs = settings.runs or len(trace.totals)
        return measure.only(measure.measure(subject, {"": target}, settings))


def _compare_buffer(subject: Subject, target: Target, request: from_model.Request) -> None:
    """The buffer has what instructions returned. A tensor is compared only if it is certain whose result it is."""
    assert target.artifacts.etdump and target.artifacts.debug_buffer
    measurement, logged = (
        target.measurement,
        etdump.read_tensors(target.artifacts.etdump, target.artifacts.debug_buffer),
    )
    outputs = accuracy.Outputs(request.metrics)
    if final := logged.pop(None, None):
        outputs.add(subject.outputs(subject.example), final)

    calls, groups = (
        {call.id: call for call in measurement.calls},
        attribution.attribute(measurement).groups,
    )
    ends = {member: calls[group[-1]] for group in groups.values() for member in group}
    last_step = {
        ends[call].id: step
        for step in logged
        if step is not None
        for call in _covered(measurement, step)
        if call in ends
    }
    exits = graph.exits(subject.program) if target.lowering else {}
    taps: list[Tap] = []
    values: list[Any] = []
    for step, tensors in logged.items():
        assert step is not None
        if step in measurement.links.delegates:  # a delegate logs its inputs first
            tensors = tensors[
                -(len(measurement.method.instructions[step].writes) if measurement.method else 1) :
            ]
        for call, tensor in zip(attribution.writers(measurement, step, len(tensors)), tensors):
            end = ends.get(call)
            results = exits.get(end.node, []) if end and last_step.get(end.id) == step else []
            # An integer tensor for a float layer is quantized, and the buffer does not hold its scale.
            if (
                end
                and tensor is not None
                and len(results) == 1
                and (tensor.dtype.kind == "f") == ("float" in end.dtype)
            ):
                taps.append(Tap(end.id, results[0].name, output=len(values)))
                values.append(tensor)
    layers = LayerErrors(subject, taps, None, None)
    if taps:
        layers.add(subject.example, values)
        errors.keep_tensors(target, layers)
    note = (
        "Errors come from the debug buffer, and assume that it was recorded with these args. "
        "It sees only the outputs of a delegate; without it, etprof runs the .pte here and sees inside."
    )
    target.measurement = replace(
        measurement,
        errors=layers.result(),
        outputs=outputs.result(),
        notes=(*measurement.notes, note),
    )


def _covered(measurement: Measurement, step: int) -> list[str]:
    links = measurement.links
    return [
        links.calls[handle] for handle in links.instructions.get(step, ()) if handle in links.calls
    ]
