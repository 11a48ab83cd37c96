"""What programs are run on, and what they are compared with."""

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
from etprof.records.recipe import Recipe

_DEFAULT_SAMPLES = 4
# The error of a model with state can build up from call to call, so it gets more calls.
_DEFAULT_CALLS, _EXAMPLE_CALLS = 16, 8


@dataclass(frozen=True)
class Workload:
    example: Batch  # it is what is timed
    subject: Subject | None = None  # the float model
    calibration: Iterable[Batch] = ()
    samples: Iterable[Batch] = ()  # errors are measured on these
    notes: tuple[str, ...] = ()
    source: str = EXAMPLE  # the argument that `samples` are from
    is_blank: bool = False  # whether `samples` are only placeholders, such as zeros


def arrays_of(batch: Batch) -> list[Any]:
    """A batch as a program takes it."""
    return [to_numpy(leaf) for leaf in batch.flat()]


def wants_channels_last(recipe: Recipe) -> bool:
    return bool(recipe.options.get("channels_last"))


def open_subject(
    model: Any, example: Batch | None, dynamic_shapes: Any, recipe: Recipe
) -> AbstractContextManager[Subject]:
    """`model` may also be the path of a .pt2."""
    title = ""
    if isinstance(model, str | os.PathLike):
        file, title = files.expect(model, "pt2"), Path(model).stem
        advice = "save it again with torch.export.save, in this version of torch"
        with files.reading(file, advice), file.open("rb") as stream:
            model = torch.export.load(stream)
    channels_last = wants_channels_last(recipe)
    return export.subject(
        model, example, title, dynamic_shapes=dynamic_shapes, channels_last=channels_last
    )


def read_data(subject: Subject, name: str, source: Any, dynamic: bool = False) -> Data:
    """The user's argument `name`. A model with state takes its batches as one sequence."""
    data = subject.data(name, source, dynamic)
    if subject.stateful:
        data.make_repeatable()
        data.continuing = _find_continuing(subject, data)
    return data


def example_batches(subject: Subject) -> list[Batch]:
    """What stands in where no data was given: the example, repeated for a model with state."""
    if not subject.stateful:
        return [subject.example]
    continuing = _find_continuing(subject, [subject.example] * _EXAMPLE_CALLS)
    return [replace(subject.example, continues=n in continuing) for n in range(_EXAMPLE_CALLS)]


def _find_continuing(subject: Subject, batches: Iterable[Batch]) -> set[int]:
    """The numbers of the batches that the model can take after the one before.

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
    """From the user's arguments. The data will be read once for each of `builds`."""
    for_ranges: Iterable[Batch]
    for_errors: Iterable[Batch]
    if calibration is None:
        for_ranges = example_batches(subject)
    else:
        for_ranges = read_data(subject, CALIBRATION, calibration, dynamic)

    notes = []
    if samples is not None and samples is calibration:
        source, for_errors = CALIBRATION, for_ranges
    elif samples is not None:
        source, for_errors = SAMPLES, read_data(subject, SAMPLES, samples, dynamic)
    elif isinstance(for_ranges, Data):
        first = for_ranges.first(_DEFAULT_CALLS if subject.stateful else _DEFAULT_SAMPLES)
        source, for_errors = CALIBRATION, first
        noun = "batch" if len(first) == 1 else "batches"
        notes.append(
            f"Errors were measured on the first {len(first)} calibration {noun}. "
            "Pass samples= for other data."
        )
    else:
        source, for_errors = EXAMPLE, for_ranges
        notes.append(
            "Errors were measured on the example input alone. Pass samples= for more data."
        )

    for data in (for_ranges, for_errors):
        if isinstance(data, Data) and (builds > 1 or for_ranges is for_errors):
            data.make_repeatable()
        elif isinstance(data, Data) and data.is_one_shot:
            data.first(_DEFAULT_SAMPLES)  # they are kept, to try the findings' recipes on
    is_blank = isinstance(for_errors, list) and are_blank(for_errors, source != EXAMPLE)
    return Workload(
        subject.example, subject, for_ranges, for_errors, tuple(notes), source, is_blank
    )


def are_blank(batches: Iterable[Batch], is_given: bool) -> bool:
    """Whether the batches are placeholders, such as `torch.zeros`, that say nothing of real data.

    Data that the user gave is taken for real if any input varies. The example must pass a stricter
    test, since a float input of zeros beside a real one, such as a first state, gets a wrong scale.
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
