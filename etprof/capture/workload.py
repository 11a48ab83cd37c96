"""What programs are run on, and what they are compared with."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from etprof.capture import export
from etprof.capture.export import Subject
from etprof.capture.inputs import Batch, Data, to_numpy
from etprof.formats import files
from etprof.records.recipe import Recipe


@dataclass(frozen=True)
class Workload:
    example: Batch  # it is what is timed
    subject: Subject | None = None  # the float model
    calibration: Iterable[Batch] = ()
    samples: Iterable[Batch] = ()  # errors are measured on these
    notes: tuple[str, ...] = ()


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


def choose_workload(
    subject: Subject, calibration: Any, samples: Any, builds: int = 1, dynamic: bool = False
) -> Workload:
    """From the user's arguments. The data will be read once for each of `builds`."""
    for_ranges = None if calibration is None else subject.data("calibration", calibration, dynamic)
    for_errors: Iterable[Batch]
    notes = []
    if for_ranges and samples is calibration:
        for_errors = for_ranges
    elif samples is not None:
        for_errors = subject.data("samples", samples, dynamic)
    elif for_ranges:
        for_errors = first = for_ranges.first()
        noun = "batch" if len(first) == 1 else "batches"
        notes.append(
            f"Errors were measured on the first {len(first)} calibration {noun}. "
            "Pass samples= for other data."
        )
    else:
        for_errors = [subject.example]
        notes.append(
            "Errors were measured on the example input alone. Pass samples= for more data."
        )

    if builds > 1 or for_ranges is for_errors:
        for data in (for_ranges, for_errors):
            if isinstance(data, Data):
                data.make_repeatable()
    example = subject.example
    return Workload(example, subject, for_ranges or [example], for_errors, tuple(notes))
