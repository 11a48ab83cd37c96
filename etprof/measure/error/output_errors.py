"""The error of a program's outputs, over any number of samples."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from etprof.analysis.accuracy.metrics import Metric, OutputMetrics, PartNoise, Places
from etprof.analysis.accuracy.sample_noise import SampleNoise, held_to_target
from etprof.errors import EtprofError, stage
from etprof.model.class_scores import ClassScores, Scores
from etprof.model.inputs import to_numpy
from etprof.records.measurement import Output

_ADVICE = "pass as reference= the model that the program was exported from"
_METRICS_ADVICE = "give metrics= functions of (reference, actual) arrays that return a number"
LABELS_ADVICE = "pass samples= as (input, label) pairs, or as dicts with the key 'label'"

Named = Sequence[tuple[str, Any]]


class Outputs:
    """Accumulates each output's error. `in_order` means successive calls of a stateful model."""

    def __init__(
        self,
        metrics: Mapping[str, Metric],
        in_order: bool = False,
        class_scores: ClassScores | None = None,
    ) -> None:
        self._class_scores = class_scores or ClassScores()
        self._scores: Scores = {}
        self._metrics, self._in_order = metrics, in_order
        self._sums: dict[str, OutputMetrics] = {}
        self._first: dict[str, np.ndarray] = {}
        self._parts: dict[str, PartNoise] = defaultdict(PartNoise)
        self._samples: dict[str, SampleNoise] = defaultdict(SampleNoise)

    def add(
        self,
        expected: Named,
        actual: Sequence[Any],
        label: Any = None,
        joined: Mapping[int, Places] | None = None,
    ) -> None:
        """Add one sample. `joined` locates the parts of each concatenated output, by position."""
        places = {expected[position][0]: parts for position, parts in (joined or {}).items()}
        pairs = _pair(expected, actual)
        if not self._sums:
            references = {name: reference for name, reference, _ in pairs}
            has_labels = any(_are_labels_for(label, each) for each in references.values())
            self._scores = self._class_scores.among(references, has_labels)
        for name, reference, got in pairs:
            if reference.shape != got.shape and not reference.size == got.size == 1:
                cause = (
                    f"output {name} is {list(reference.shape)} in the reference, "
                    f"and {list(got.shape)} as run"
                )
                raise EtprofError("Comparing the outputs", cause, _ADVICE)
            if name not in self._sums:
                self._sums[name] = OutputMetrics(self._metrics, name in self._scores)
                self._first[name] = got
            with stage("Computing the metrics", _METRICS_ADVICE):
                classes = _class_indices(label, reference)
                self._sums[name].add(reference, got.reshape(reference.shape), classes, label)
            self._parts[name].add(reference, got, places.get(name, {}))
            self._samples[name].add(reference, got)

    def result(self) -> tuple[Output, ...]:
        outputs = []
        for name, first in self._first.items():
            metrics = {key: float(value) for key, value in self._sums[name].result().items()}
            if unused := [each for each in self._metrics if each not in metrics]:
                cause = f"the metric {unused[0]!r} takes a label, and no batch has one"
                raise EtprofError("Computing the metrics", cause, LABELS_ADVICE)
            parts = self._parts[name].result()
            by_sample = self._samples[name].result()
            if self._in_order:
                # The calls with the largest values dominate the sums, and would hide the others.
                metrics["sqnr_db"] = held_to_target(metrics["sqnr_db"], by_sample, in_order=True)
            form = first.shape, str(first.dtype)
            output = Output(name, *form, metrics, parts, by_sample, self._in_order)
            is_known = self._scores.get(name, False) and "top1_agreement" in metrics
            outputs.append(
                replace(output, class_scores=is_known, items=dict(self._sums[name].items))
            )
        return tuple(outputs)


def _are_labels_for(label: np.ndarray | None, output: np.ndarray) -> bool:
    """Whether `label` gives one of the columns of `output` for each of its rows."""
    classes = _class_indices(label, output) if output.ndim == 2 else None
    if classes is None or classes.dtype.kind not in "iu" or classes.size != len(output):
        return False
    return bool((classes < output.shape[1]).all())


def _class_indices(label: np.ndarray | None, scores: np.ndarray) -> np.ndarray | None:
    """Turn one-hot labels, smoothed or not, into class indices. Other labels stay as they are."""
    if label is None or label.dtype.kind not in "biuf":
        return None
    rows = np.atleast_2d(label)
    if rows.shape != scores.shape:
        return label
    is_one_hot = (rows >= 0).all() and np.allclose(rows.sum(1), 1, atol=0.01)
    return rows.argmax(1) if is_one_hot and (rows.max(1) > 0.5).all() else None


def _pair(expected: Named, actual: Sequence[Any]) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """A program that writes to its inputs returns them first, so outputs pair from the end."""
    if len(actual) < len(expected):  # some exports drop an output that is None
        expected = [(name, value) for name, value in expected if value is not None]
    if len(actual) < len(expected):
        cause = f"the reference has {len(expected)} outputs, and the program has {len(actual)}"
        raise EtprofError("Comparing the outputs", cause, _ADVICE)
    return [
        (name, np.asarray(to_numpy(value)), np.asarray(got))
        for (name, value), got in zip(expected, actual[len(actual) - len(expected) :])
        if value is not None and not isinstance(value, str)
    ]
