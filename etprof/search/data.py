"""Divides the user's data between a search's simulations and its checks on the runtime."""

import itertools
from collections.abc import Iterable
from typing import Any

from etprof.errors import EtprofError
from etprof.model.export import Subject
from etprof.model.inputs import Batch, Data
from etprof.model.workload import Workload, are_blank, example_batches, read_data
from etprof.records.measurement import CALIBRATION, EXAMPLE, SAMPLES
from etprof.records.recipe import Recipe

_SEARCH_SAMPLES = 8
BLANK_DATA = (
    "an input holds one value throughout, as torch.zeros does, so it cannot be used to calibrate "
    "scales or to measure quantization error"
)


def split_data(subject: Subject, calibration: Any, samples: Any) -> tuple[Workload, list[Batch]]:
    """Return the workload that confirms candidates, and the batches that simulations run on."""
    given = {CALIBRATION: calibration, SAMPLES: None if samples is calibration else samples}
    data = {
        name: read_data(subject, name, each, keeps_all_rows=name == SAMPLES)
        for name, each in given.items()
        if each is not None
    }
    for each in data.values():
        each.make_repeatable()
    for_calibration: Iterable[Batch] = data.get(CALIBRATION) or example_batches(subject)
    source = next(iter(data), EXAMPLE)
    first = itertools.islice(data.get(source, for_calibration), 2 * _SEARCH_SAMPLES)
    pool = [batch.copy() for batch in first]

    confirmed: Iterable[Batch]
    if len(data) == 2:
        searched, confirmed, source = pool[:_SEARCH_SAMPLES], data[SAMPLES], SAMPLES
        note = f"The search used {len(searched)} calibration batches, and did not see the samples."
    elif not data or len(pool) == 1:
        searched = confirmed = pool
        note = (
            "With one batch, errors were measured on the batch that the search used. "
            "Pass more as calibration=."
        )
    elif samples is not None or subject.stateful:
        # Measure on every sample that the user gave. A stateful model cannot skip calls either.
        searched, confirmed = pool[:_SEARCH_SAMPLES], data[source]
        note = (
            f"The search used the first {len(searched)} of the batches used to measure errors. "
            "Pass both calibration= and samples= to keep the two apart."
        )
    else:
        searched, confirmed = pool[::2], pool[1::2]
        note = (
            f"The search used {len(searched)} batches, and did not see the {len(pool) // 2} used "
            "to measure errors."
        )
    is_blank = are_blank(confirmed, is_given=bool(data))
    workload = Workload(
        subject.example, subject, for_calibration, confirmed, (note,), source, is_blank
    )
    return workload, searched


def lacks_real_data(recipe: Recipe, workload: Workload) -> bool:
    """Return whether the recipe needs real data, and has only placeholders such as zeros.

    On placeholders, any number format looks accurate, and static scales fit no real input.
    """
    if recipe.format.is_float32:
        return False
    if workload.is_blank:
        return True
    is_given = isinstance(workload.calibration, Data)
    return recipe.format.calibrates and are_blank(workload.calibration, is_given)


def require_real_data(recipe: Recipe, workload: Workload) -> None:
    if lacks_real_data(recipe, workload):
        raise EtprofError("Reading the inputs", BLANK_DATA, "pass real data as calibration=")
