"""`Workload` holds the data that programs run on, and the float model to compare them with."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from etprof.errors import EtprofError
from etprof.formats import files
from etprof.model import export
from etprof.model.export import Subject
from etprof.model.inputs import Batch, Data, to_numpy
from etprof.records.measurement import CALIBRATION, EXAMPLE, SAMPLES
from etprof.records.program import DEFAULT_METHOD
from etprof.records.recipe import Recipe

_DEFAULT_SAMPLES = 4
# The error of a model with state can build up from call to call, so it gets more calls.
_DEFAULT_CALLS, _EXAMPLE_CALLS = 16, 8


@dataclass(frozen=True)
class Workload:
    example: Batch  # the input that is used for timing
    subject: Subject | None = None  # the float model
    calibration: Iterable[Batch] = ()
    samples: Iterable[Batch] = ()  # errors are measured on these
    notes: tuple[str, ...] = ()
    source: str = EXAMPLE  # the argument that `samples` are from
    is_blank: bool = False  # whether `samples` are only placeholders, such as zeros


def arrays_of(batch: Batch) -> list[Any]:
    """Flatten a batch into the numpy arrays and scalars that a program takes."""
    return [to_numpy(leaf) for leaf in batch.flat()]


def wants_channels_last(recipe: Recipe) -> bool:
    return bool(recipe.options.get("channels_last"))


def open_subject(
    model: Any,
    example: Batch | None,
    dynamic_shapes: Any,
    recipe: Recipe,
    method: str = DEFAULT_METHOD,
) -> AbstractContextManager[Subject]:
    """Return a context manager for the model's `Subject`. `model` may be the path of a .pt2."""
    title = ""
    if isinstance(model, str | os.PathLike):
        file, title = files.expect(model, "pt2"), Path(model).stem
        advice = "save it again with torch.export.save, in this version of torch"
        with files.reading(file, advice), file.open("rb") as stream:
            model = torch.export.load(stream)
    channels_last = wants_channels_last(recipe)
    return export.subject(
        model, example, title, method, dynamic_shapes=dynamic_shapes, channels_last=channels_last
    )


def read_data(
    subject: Subject, name: str, source: Any, dynamic: bool = False, keeps_all_rows: bool = False
) -> Data:
    """Read the user's argument `name`. A stateful model takes the batches as one sequence."""
    data = subject.data(name, source, dynamic)
    data.keeps_all_rows = keeps_all_rows
    if subject.stateful:
        data.make_repeatable()
        data.continuing = _find_continuing(subject, data)
    return data


def example_batches(subject: Subject) -> list[Batch]:
    """Return the default data: the example, repeated several times for a stateful model."""
    if not subject.stateful:
        return [subject.example]
    continuing = _find_continuing(subject, [subject.example] * _EXAMPLE_CALLS)
    return [replace(subject.example, continues=n in continuing) for n in range(_EXAMPLE_CALLS)]


def _find_continuing(subject: Subject, batches: Iterable[Batch]) -> set[int]:
    """Return the indices of the batches that can continue from the previous batch's state.

    That is all but the first, unless the model fails, as it does once a cache is full. Then the
    sequence starts again from the initial state.
    """
    continuing = set()
    for number, batch in enumerate(batches):
        try:
            subject.outputs(replace(batch, continues=number > 0))
            continuing.add(number)
        except EtprofError:
            subject.outputs(batch)
    return continuing - {0}


def choose_workload(
    subject: Subject, calibration: Any, samples: Any, builds: int = 1, dynamic: bool = False
) -> Workload:
    """Build the workload from the user's arguments. The data is read once for each of `builds`."""
    for_calibration: Iterable[Batch]
    for_errors: Iterable[Batch]
    if calibration is None:
        for_calibration = example_batches(subject)
    else:
        for_calibration = read_data(subject, CALIBRATION, calibration, dynamic)

    notes = []
    if samples is not None and samples is calibration:
        source, for_errors = CALIBRATION, for_calibration
    elif samples is not None:
        source, for_errors = SAMPLES, read_data(subject, SAMPLES, samples, dynamic)
    elif isinstance(for_calibration, Data):
        first = for_calibration.first(_DEFAULT_CALLS if subject.stateful else _DEFAULT_SAMPLES)
        source, for_errors = CALIBRATION, first
        noun = "batch" if len(first) == 1 else "batches"
        notes.append(
            f"Errors were measured on the first {len(first)} calibration {noun}. "
            "Pass samples= for other data."
        )
    else:
        source, for_errors = EXAMPLE, for_calibration
        notes.append(
            "Errors were measured on the example input alone. Pass samples= for more data."
        )

    for data in (for_calibration, for_errors):
        if isinstance(data, Data) and (builds > 1 or for_calibration is for_errors):
            data.make_repeatable()
        elif isinstance(data, Data) and data.is_one_shot:
            data.first(_DEFAULT_SAMPLES)  # cache these for simulating the findings' recipes later
    is_blank = isinstance(for_errors, list) and are_blank(for_errors, source != EXAMPLE)
    return Workload(
        subject.example, subject, for_calibration, for_errors, tuple(notes), source, is_blank
    )


def are_blank(batches: Iterable[Batch], is_given: bool) -> bool:
    """Whether the batches are placeholders, such as `torch.zeros`, that say nothing of real data.

    Data that the user gave counts as real if any input varies. For the example, every float input
    must vary, because an all-zero one (such as an initial state) would get a wrong quantization
    scale.
    """
    first_values: dict[int, torch.Tensor] = {}
    varying: set[int] = set()
    floats: set[int] = set()
    for batch in batches:
        for position, tensor in enumerate(batch.tensors()):
            if tensor.numel() < 2:  # one value, such as a position, cannot show whether it varies
                continue
            if tensor.is_floating_point():
                floats.add(position)
            first = first_values.setdefault(position, tensor.flatten()[0].clone())
            if (tensor != first).any():
                varying.add(position)
        if is_given and varying:
            return False
    if not first_values:
        return False
    return not varying or not floats <= varying
