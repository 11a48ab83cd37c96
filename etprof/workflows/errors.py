"""The error columns of one program. If the probe fails, only the per-layer ones are lost."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from etprof.analysis.attribution import attribute
from etprof.analysis.metrics import Metric
from etprof.capture import accuracy, lowering, probe, rebuild
from etprof.capture.export import Subject
from etprof.capture.inputs import Batch
from etprof.capture.layer_errors import LayerErrors
from etprof.capture.ranges import Ranges
from etprof.delegates import programs
from etprof.errors import EtprofError, stage
from etprof.formats import tensors
from etprof.formats.folder import Folder
from etprof.workflows.target import Target


def measure(
    subject: Subject,
    target: Target,
    samples: Iterable[Batch],
    metrics: Mapping[str, Metric],
    threads: int,
) -> None:
    tapped, ranges, failure = None, None, ""
    with ExitStack() as stack:
        shipped: Iterable[Any] = accuracy.run(
            subject, samples, stack.enter_context(target.runner(threads))
        )
        if isinstance(
            samples, list
        ):  # the default few: the shipped program can be done before the probe takes memory
            shipped = list(shipped)
            stack.close()
        if target.probed and (target.build or target.lowering):
            try:
                with stage("Building the probe", ""):
                    tapped, ranges = _start_probe(subject, target, threads, stack)
            except EtprofError as error:
                failure = f"{error.stage.lower()} failed: {error.cause}"
        outputs = accuracy.measure(subject, shipped, tapped, metrics)

    measurement = replace(target.measurement, outputs=outputs)
    if tapped and ranges and not tapped.failure:
        measurement = replace(
            measurement, errors=tapped.errors.result(), quantization=ranges.result()
        )
        keep_tensors(target, tapped.errors)
        identical = not tapped.agreement.noise
        measurement = replace(measurement, facts=measurement.facts | {"probe_identical": identical})
    elif failure or tapped:
        note = f"There are no per-layer errors, because {(tapped.failure if tapped else failure).rstrip('.')}."
        if not target.build:
            note += " If it was made with a quantizer or partitioners of your own, pass them as recipe=."
        measurement = replace(measurement, notes=(*measurement.notes, note))
    target.measurement = measurement


def keep_tensors(target: Target, errors: LayerErrors) -> None:
    with target.folder.create(".tensors.npz") as path:
        tensors.write(path, errors.first)
    target.artifacts = replace(target.artifacts, tensors=target.folder.file(".tensors.npz"))


def _start_probe(
    subject: Subject, target: Target, threads: int, stack: ExitStack
) -> tuple[accuracy.Probe, Ranges]:
    made = target.build
    if made is None:
        assert target.lowering
        made = rebuild.build(subject, target.lowering, target.artifacts.recipe)
        made.release()
    calls = {call.id: call for call in target.measurement.calls}
    groups = [
        [calls[member] for member in group]
        for group in attribute(target.measurement).groups.values()
    ]
    taps = probe.add_taps(made.edge, subject.program, made.built, groups)
    manager = lowering.relower(made.edge, made.blueprint.backend)
    scratch = Folder()
    stack.callback(scratch.discard)
    file = lowering.write_pte(manager, scratch)
    if made.blueprint.backend.runs_here:
        manager = None
        lowering.free_memory()
    runner = stack.enter_context(
        made.blueprint.backend.runner(manager, file, programs.read(file), threads)
    )
    ranges = Ranges(made.built, target.measurement.calls)
    return accuracy.Probe(runner, LayerErrors(subject, taps, made.built, ranges)), ranges
