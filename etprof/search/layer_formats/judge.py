"""Judges simulated assignments of formats by the goal's own limits on accuracy."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from etprof.analysis.accuracy.metrics import takes_label
from etprof.measure.error.output_errors import Outputs
from etprof.model.class_scores import ClassScores
from etprof.model.inputs import to_numpy
from etprof.records.goal import SQNR, Goal
from etprof.records.number_format import FORMATS
from etprof.search import goal as goals
from etprof.search.candidates import Search
from etprof.search.chooser import Assignment, Outcome
from etprof.search.layer_formats import groups as grouping
from etprof.search.layer_formats.simulation import FormatSimulation

# Simulated errors are multiplied by a margin before they are judged, since other samples will fare
# a little differently. A count of hits varies much more between samples than an SQNR does.
_MARGIN, _MARGIN_FOR_HITS = 1.12, 1.5
_FEWEST_BATCHES, _MOST_ESTIMATE_BATCHES = 2, 8
_FEWEST_GROUPS = 12
_AGREEMENT = "top1_agreement"
# To estimate the agreement, errors are enlarged until about this share of the rows may change their
# class, but by no more than this factor.
_COUNTABLE_SHARE, _MOST_ENLARGED = 0.05, 5


class Judge:
    """Simulates assignments, and remembers each result. It fits its work to `patience_s`."""

    def __init__(self, search: Search, simulation: FormatSimulation, patience_s: float) -> None:
        self._search, self._simulation = search, simulation
        self._outcomes: dict[object, Outcome] = {}
        self._errors: dict[object, float] = {}
        self._sqnrs: dict[object, float] = {}

        batch_s = _seconds(lambda: simulation.run_samples(1))
        affordable = int(patience_s / batch_s)  # how many times the model can run
        most_groups = max(affordable // len(simulation.formats), _FEWEST_GROUPS)
        self.groups = grouping.merged(grouping.by_weighted_layer(simulation.layers()), most_groups)
        options = sum(len(grouping.formats_of(group)) for group in self.groups.values())
        self._estimate_batches = min(max(affordable // (options or 1), 1), _MOST_ESTIMATE_BATCHES)

        self._batches = list(simulation.samples)
        counts_hits = goals.counts_hits(search.goal, search.plan.metrics)
        self.margin = _MARGIN_FOR_HITS if counts_hits else _MARGIN
        subject = search.blueprint.subject
        if subject.stateful:  # an error may show only in the later calls
            self._estimate_batches = len(self._batches)
        elif not counts_hits:
            self._batches = self._batches[: max(affordable // 10, _FEWEST_BATCHES)]
        self._expected = simulation.float_outputs[: len(self._batches)]
        self._joined = simulation.joined[: len(self._batches)]
        self._goal = self._within_reach(goals.on_accuracy(search.goal))

    def simulate(self, assignment: Assignment) -> Outcome:
        key = frozenset(assignment.items()), self.margin
        if key not in self._outcomes:
            figures = self._figures(assignment, self.margin)
            self._sqnrs[key[0]] = figures[SQNR] + 20 * math.log10(self.margin)
            is_within = not self._goal.missed(figures)
            self._outcomes[key] = Outcome(_noise_power(figures[SQNR]), is_within)
        return self._outcomes[key]

    def estimate(self, assignment: Assignment) -> float:
        key = frozenset(assignment.items())
        if key not in self._errors:
            self._assign(assignment)
            self._errors[key] = _noise_power(self._simulation.worst_db(self._estimate_batches))
        return self._errors[key]

    def sqnr_db(self, assignment: Assignment) -> float:
        """The simulated SQNR, without the margin."""
        self.simulate(assignment)
        return self._sqnrs[frozenset(assignment.items())]

    def _assign(self, assignment: Assignment) -> None:
        self._search.check_time()
        names = grouping.by_place(self.groups, assignment)
        self._simulation.assign({place: FORMATS[name] for place, name in names.items()})

    def _figures(self, assignment: Assignment, margin: float) -> dict[str, float]:
        search, subject = self._search, self._search.blueprint.subject
        metrics = {
            name: metric
            for name, metric in search.plan.metrics.items()
            if name in search.goal.names
        }
        outputs = Outputs(metrics, subject.stateful, ClassScores(search.plan.class_scores, subject))
        self._assign(assignment)
        simulated = self._simulation.run_samples(len(self._batches))
        for batch, expected, tensors, joined in zip(
            self._batches, self._expected, simulated, self._joined
        ):
            actual = [
                _magnify_error(to_numpy(value), tensors[position], margin)
                if position in tensors
                else value
                for position, (_, value) in enumerate(expected)
            ]
            outputs.add(expected, actual, batch.label, joined)
        results = outputs.result()
        figures = goals.output_figures(results, search.goal)
        if _AGREEMENT in search.goal.at_least and figures[SQNR] > -math.inf:
            scores = [each.name for each in results if _AGREEMENT in each.metrics]
            figures[_AGREEMENT] = min(self._agreement(name, simulated, margin) for name in scores)
        return figures

    def _agreement(self, output: str, simulated: list[dict[int, Any]], margin: float) -> float:
        """Estimate the top-1 agreement more finely than by counting the few rows that change.

        In a few dozen rows, whether one changes its class is mostly luck. While changes are rare,
        their number grows in proportion to the error. So enlarge the error until they are common
        enough to count, apply it in both directions, and scale the count back.
        """
        allowed = 1 - self._search.goal.at_least[_AGREEMENT]
        factor = max(_COUNTABLE_SHARE / max(allowed, _COUNTABLE_SHARE / _MOST_ENLARGED), 1)
        changed = rows = 0
        for expected, tensors in zip(self._expected, simulated):
            position = [name for name, _ in expected].index(output)
            reference = to_numpy(expected[position][1])
            with np.errstate(invalid="ignore"):  # both may have the same infinite mask
                error = np.nan_to_num(tensors[position] - reference) * (factor * margin)
            for scores in (reference + error, reference - error):
                is_changed = scores.argmax(-1) != reference.argmax(-1)
                changed, rows = changed + np.sum(is_changed), rows + np.size(is_changed)
        return float(1 - changed / max(rows, 1) / factor)

    def _within_reach(self, goal: Goal) -> Goal:
        """Loosen any limit that needs labels to what the float model reaches on these few batches.

        Otherwise an unlucky draw of batches would rule out every format.
        """
        metrics = self._search.plan.metrics
        if not goals.needs_labels(goal, metrics):
            return goal
        in_float = self._figures({}, 1.0)
        at_least, at_most = dict(goal.at_least), dict(goal.at_most)
        for limit in goal.missed(in_float):
            if limit.name not in metrics or takes_label(metrics[limit.name]):
                bounds = at_least if limit.is_lower else at_most
                bounds[limit.name] = in_float.get(limit.name, limit.bound)
        return replace(goal, at_least=at_least, at_most=at_most)


def _magnify_error(reference: Any, actual: np.ndarray, factor: float) -> np.ndarray:
    """Move `actual` further from `reference`. This gives a margin under any metric at all."""
    if actual.dtype.kind != "f" or np.shape(reference) != actual.shape or not actual.size:
        return actual
    with np.errstate(invalid="ignore", over="ignore"):
        magnified = reference + factor * (actual - reference)
    magnified = np.where(np.isfinite(magnified), magnified, actual)
    # Keep probabilities within their range, since a user's metric may take their logarithm.
    if min(reference.min(), actual.min()) >= 0:
        magnified = np.maximum(magnified, np.minimum(reference, actual) / factor)
        if max(reference.max(), actual.max()) <= 1:
            magnified = np.minimum(magnified, 1)
    return np.asarray(magnified, actual.dtype)


def _noise_power(sqnr_db: float) -> float:
    return 10 ** (-max(sqnr_db, -200) / 10)


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return max(time.perf_counter() - began, 1e-6)
