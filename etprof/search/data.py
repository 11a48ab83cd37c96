"""Divides the user's data between a search's simulations and its checks on the runtime."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from etprof.analysis.accuracy.metrics import Metric, takes_label
from etprof.errors import EtprofError
from etprof.lowering.built_program import Plan
from etprof.measure.error.output_errors import LABELS_ADVICE, Outputs
from etprof.model.class_scores import ClassScores
from etprof.model.export import Subject
from etprof.model.inputs import Batch, Data, to_numpy
from etprof.model.joined_outputs import Joins
from etprof.model.workload import Workload, are_blank, arrays_of, example_batches, read_data
from etprof.records.goal import SQNR, Goal
from etprof.records.measurement import CALIBRATION, EXAMPLE, SAMPLES, Output
from etprof.records.recipe import Recipe
from etprof.search import goal as goals
from etprof.search.goal_arguments import STAGE

# How many batches a search uses. A share of right answers needs many more than an error does.
_SEARCH_SAMPLES, _SEARCH_SAMPLES_FOR_HITS = 8, 64
BLANK_DATA = (
    "an input holds one value throughout, as torch.zeros does, so it cannot be used to calibrate "
    "scales or to measure quantization error"
)


@dataclass(frozen=True)
class _Unseen:
    """The batches of `data` that the search does not use. A `DataLoader` may shuffle them."""

    data: Data
    seen: frozenset[bytes]  # the checksums of the others

    def __iter__(self) -> Iterator[Batch]:
        return (batch for batch in self.data if _checksum(batch) not in self.seen)


def split_data(
    subject: Subject, calibration: Any, samples: Any, goal: Goal, metrics: Mapping[str, Metric]
) -> tuple[Workload, list[Batch]]:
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
    needs_labels = len(data) == 2 and goals.needs_labels(goal, metrics)
    if needs_labels and data[CALIBRATION].first(1)[0].label is None:
        source = SAMPLES  # the search takes some of the samples, since it needs labels too
    count = _SEARCH_SAMPLES_FOR_HITS if goals.counts_hits(goal, metrics) else _SEARCH_SAMPLES
    first = itertools.islice(data.get(source, for_calibration), 2 * count)
    pool = [batch.copy() for batch in first]
    has_unseen = bool(set(map(_checksum, pool[1::2])) - set(map(_checksum, pool[::2])))
    limits_only_sqnr = set(goals.on_accuracy(goal).names) <= {SQNR}

    confirmed: Iterable[Batch]
    if len(data) == 2 and source == CALIBRATION:
        searched, confirmed, source = pool[:count], data[SAMPLES], SAMPLES
        note = f"The search used {len(searched)} calibration batches, and did not see the samples."
    elif not data or len(pool) == 1:
        searched = confirmed = pool
        note = (
            "With one batch, errors were measured on the batch that the search used. "
            "Pass more as calibration=."
        )
    elif (samples is not None and limits_only_sqnr) or subject.stateful or not has_unseen:
        # One bad sample can decide an SQNR, so measure on every sample that the user gave. A
        # stateful model cannot skip calls either.
        searched, confirmed = pool[:count], data[source]
        note = (
            f"The search used the first {len(searched)} of the batches used to measure errors. "
            "Pass both calibration= and samples= to keep the two apart."
        )
    elif limits_only_sqnr:
        searched, confirmed = pool[::2], pool[1::2]
        note = (
            f"The search used {len(searched)} batches, and did not see the {len(pool) // 2} used "
            "to measure errors."
        )
    else:
        searched = pool[::2]
        confirmed = _Unseen(data[source], frozenset(map(_checksum, searched)))
        note = (
            f"The search used {len(searched)} batches of {source}, and did not see the others, "
            "which were used to measure errors."
        )
    is_blank = are_blank(confirmed, is_given=bool(data))
    workload = Workload(
        subject.example, subject, for_calibration, confirmed, (note,), source, is_blank
    )
    return workload, searched


def count_held_out(workload: Workload, searched: Iterable[Batch]) -> int:
    """Count the distinct samples that the search does not use, even under another argument."""
    return len(set(map(_checksum, workload.samples)) - set(map(_checksum, searched)))


def _checksum(batch: Batch) -> bytes:
    checksum = hashlib.sha256()
    for value in arrays_of(batch):
        checksum.update(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())
    return checksum.digest()


def check_metrics(workload: Workload, searched: Sequence[Batch], goal: Goal, plan: Plan) -> None:
    """Compute the metrics on the float model, so that a bad goal fails before any build."""
    subject = workload.subject
    assert subject
    # The search's own batches need labels only for the metrics that the goal limits.
    of_search = {
        name: metric
        for name, metric in plan.metrics.items()
        if name in goal.names or not takes_label(metric)
    }
    for batches, metrics in ((workload.samples, plan.metrics), (searched, of_search)):
        batch = next(iter(batches))
        expected = subject.outputs(batch)
        outputs = Outputs(metrics, class_scores=ClassScores(plan.class_scores, subject))
        actual = [_slightly_off(to_numpy(value)) for _, value in expected]
        outputs.add(expected, actual, batch.label, Joins(subject).places(batch, expected))
        results = outputs.result()
        for name in goals.on_accuracy(goal).names:
            has_parts = name == goals.PART_SQNR and any(each.parts for each in results)
            if not has_parts and not any(name in each.metrics for each in results):
                raise _missing_figure(name, results)


def _slightly_off(value: Any) -> Any:
    """A metric may divide by the error, so it is not tried on two equal arrays."""
    is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return value * value.dtype.type(0.999) if is_float else value


def _missing_figure(name: str, outputs: Sequence[Output]) -> EtprofError:
    if name not in goals.TOP_K:
        return EtprofError(STAGE, f"no output has a {name}", "a column of a profile's `outputs`")
    if not any("top1_agreement" in each.metrics for each in outputs):
        cause = f"{name} needs class scores, and no output is known to hold them"
        return EtprofError(STAGE, cause, "class_scores=True, or the name of that output")
    return EtprofError(STAGE, f"{name} needs labels, and the data has none", LABELS_ADVICE)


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
