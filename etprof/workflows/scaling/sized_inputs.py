"""Reads the `inputs=` of a comparison, and makes a variant of each."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from etprof.errors import EtprofError
from etprof.lowering import resizing
from etprof.lowering.built_program import Built
from etprof.measure.scaling import Variant
from etprof.model import inputs as batches
from etprof.model.inputs import Batch, Data
from etprof.model.workload import Workload, are_blank, read_data
from etprof.records.measurement import EXAMPLE
from etprof.workflows.setup.request import Request

_CALLS_WITH_STATE = 8  # the error of a model with state can build up from call to call
_NO_PROBE = (
    "There are no per-layer errors, because the reference was exported for one size. "
    "Pass dynamic_shapes= to add them."
)


def with_example(request: Request, inputs: Mapping[str, Any]) -> Request:
    """If no example was given, use the largest input: with `Dim.AUTO` it sets the upper bound."""
    if request.args is not None or request.kwargs:
        return request
    given = []
    for name, item in inputs.items():
        with _naming(name):
            args, kwargs = (None, item) if isinstance(item, Mapping) else (item, None)
            given.append(batches.example(args, kwargs) or Batch(()))
    largest = max(given, key=lambda batch: sum(tensor.numel() for tensor in batch.tensors()))
    return replace(request, args=largest.args, kwargs=largest.kwargs)


def refuse_static_model(model: Any, request: Request) -> None:
    if isinstance(model, torch.nn.Module) and not request.dynamic_shapes:
        cause = "inputs= times one build at several sizes, and the model has no dynamic axes"
        advice = "pass dynamic_shapes=, with Dim(name, max=...) on each axis that varies"
        raise EtprofError("Reading the arguments", cause, advice)


def variants(
    inputs: Mapping[str, Any], workload: Workload, built: Built, threads: int
) -> dict[str, Variant]:
    """Check every input against the program's bounds, and describe the program at its size."""
    if built.lowering and workload.subject and not workload.subject.dynamic:
        built = replace(built, probed=False).with_notes(_NO_PROBE)
    found = {}
    for number, (name, item) in enumerate(inputs.items(), 1):
        with _naming(name):
            own = _workload_for(item, workload, built)
        resized = resizing.at_size(built, workload, own.example.shapes())
        found[name] = Variant(resized, own, threads, f"input-{number}")
    shapes = {tuple(each.workload.example.shapes()) for each in found.values()}
    if len(found) > 1 and len(shapes) == 1:
        cause = "all the inputs have the same shape"
        advice = "inputs of different sizes. For errors on more data, pass samples= to a profile"
        raise EtprofError("Reading the arguments", cause, advice)
    return found


def _workload_for(item: Any, workload: Workload, built: Built) -> Workload:
    subject = workload.subject
    if subject:
        (batch,) = subject.data("inputs", [item], dynamic=True).first(1)
    else:
        (batch,) = Data("inputs", [item], workload.example, names=(), dynamic=True).first(1)
    if not all(tensor.numel() for tensor in batch.tensors()) and all(
        tensor.numel() for tensor in workload.example.tensors()
    ):
        raise EtprofError("Reading the inputs", "it is empty", "an input with at least one value")
    resizing.check_fits(built, batch)
    if subject is None:
        return Workload(batch)

    subject.outputs(batch)  # raises if the float model cannot take it
    samples = [batch]
    if subject.stateful:
        samples = list(read_data(subject, "inputs", [item] * _CALLS_WITH_STATE, dynamic=True))
    return replace(
        workload,
        example=batch,
        samples=samples,
        notes=("The errors at each size were measured on that input alone.",),
        source=EXAMPLE,
        is_blank=are_blank(samples, is_given=False),
    )


@contextmanager
def _naming(name: str) -> Iterator[None]:
    """Say which of the inputs an error is about."""
    try:
        yield
    except EtprofError as error:
        cause = error.cause.replace("batch 0 ", "it ", 1)
        raise EtprofError(f"Reading the input {name!r}", cause, error.advice) from error
