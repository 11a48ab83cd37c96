"""Error between reference and actual tensors, summed sample by sample in constant memory."""

import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from etprof.analysis.accuracy import masks

Metric = Callable[..., float]  # takes (reference, actual), or (reference, actual, label)
Places = Mapping[str, np.ndarray]  # for each part of a tensor, the flat indices of its values

NEAR_ZERO = 1e-5  # the SQNR of values this small is not meaningful
TOLERANCE_MARGIN = 1.25
_TOP_K = 5
FEW_VALUES = 8
_ALL_NOISE_DB = 3


def decibels(signal: float, noise: float) -> float:
    """Return the signal-to-noise ratio in dB, which is infinite for an exact match."""
    if noise == 0:
        return math.inf
    if signal > 0 and math.isfinite(noise):
        return 10 * (math.log10(signal) - math.log10(noise))
    return -math.inf


def takes_label(metric: Metric) -> bool:
    """Whether a metric has a third positional parameter, either required or named `label`."""
    try:
        parameters = list(inspect.signature(metric).parameters.values())
    except (TypeError, ValueError):  # some built-in functions have no signature
        return False
    if len(parameters) < 3:
        return False
    third = parameters[2]
    is_positional = third.kind in (third.POSITIONAL_ONLY, third.POSITIONAL_OR_KEYWORD)
    return is_positional and (third.default is third.empty or third.name == "label")


def _flat(values: np.ndarray) -> np.ndarray:
    return np.asarray(values, np.float64).ravel()


def _finite(expected: np.ndarray, got: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Return both arrays without NaN and infinity, and how many of the dropped values disagree."""
    finite = np.isfinite(expected) & np.isfinite(got)
    if finite.all():
        return expected, got, 0
    agree = (expected == got) | (np.isnan(expected) & np.isnan(got))
    return expected[finite], got[finite], int((~finite & ~agree).sum())


def count_shared_nan(reference: np.ndarray, actual: np.ndarray) -> int:
    """Count the values that are NaN in both arrays. They do not match: neither has a result."""
    return int((np.isnan(reference) & np.isnan(actual)).sum())


def _distance(expected: np.ndarray, got: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        error = expected - got
    return np.abs(error, out=error)


def energy(values: np.ndarray) -> float:
    # Avoid `dot`: its BLAS threads keep spinning afterwards, and would disturb timings.
    return float(np.einsum("i,i", values, values))


@dataclass
class Noise:
    """The running sums for an SQNR.

    A NaN or an infinity in only one of the two tensors makes the SQNR minus infinity. Positions
    that both tensors mask count as neither signal nor noise.
    """

    signal: float = 0.0
    noise: float = 0.0
    largest: float = 0.0
    count: int = 0
    non_finite: int = 0

    def add(self, reference: np.ndarray, actual: np.ndarray, before_softmax: bool = False) -> None:
        expected, got = masks.drop(_flat(reference), _flat(actual), before_softmax)
        error = _distance(expected, got)
        largest, wrong = error.max(initial=0), 0
        if not math.isfinite(largest):  # one of the arrays has a NaN or an infinity
            expected, got, wrong = _finite(expected, got)
            error = _distance(expected, got)
            largest = error.max(initial=0)
        self.signal += energy(expected)
        self.noise += energy(error)
        self.largest = max(self.largest, largest)
        if wrong:
            self.largest = math.inf
        self.count += error.size
        self.non_finite += wrong

    @property
    def sqnr_db(self) -> float:
        if self.non_finite:
            return -math.inf
        return decibels(self.signal, self.noise) if self.count else math.nan


class PartNoise:
    """The SQNR of each part of a concatenated output."""

    def __init__(self) -> None:
        self._noises: dict[str, Noise] = defaultdict(Noise)

    def add(self, reference: np.ndarray, actual: np.ndarray, places: Places) -> None:
        for part, indices in places.items():
            self._noises[part].add(reference.flat[indices], actual.flat[indices])

    def result(self) -> dict[str, float]:
        """Return the SQNR of each part, leaving out parts that are nearly zero, such as padding.

        A part with few values can be near zero by chance, so it is reported only if the noise is
        about as large as the signal.
        """
        return {
            part: noise.sqnr_db
            for part, noise in self._noises.items()
            if noise.signal > NEAR_ZERO**2 * noise.count
            and (noise.count >= FEW_VALUES or noise.sqnr_db < _ALL_NOISE_DB)
        }


class OutputMetrics:
    """Every metric of one model output. docs/reference.md defines each."""

    def __init__(self, custom: Mapping[str, Metric], is_scores: bool = False) -> None:
        self._is_scores = is_scores  # whether the output has class scores along its last axis
        self._custom, self._noise, self._samples = custom, Noise(), 0
        self._sums: dict[str, float] = defaultdict(float)
        self._largest: dict[str, float] = defaultdict(lambda: -math.inf)
        self._scale = 0.0  # the typical size of the first sample that is not all zero
        self._custom_sums = dict.fromkeys(custom, 0.0)
        self._custom_counts: Counter[str] = Counter()
        self.items: Counter[str] = Counter()  # as in `Output.items`
        self._correct: Counter[str] = Counter()
        self._classified: Counter[str] = Counter()
        self._worst_db, self._worst_sample = math.inf, 0
        self._shared_nan = 0

    def add(
        self,
        reference: np.ndarray,
        actual: np.ndarray,
        label: np.ndarray | None = None,
        given_label: np.ndarray | None = None,
    ) -> None:
        """`label` holds class indices. `given_label` is the batch's own, for the user's metrics."""
        alone = Noise()
        alone.add(reference, actual)
        shared_nan = count_shared_nan(reference, actual)
        self._shared_nan += shared_nan
        sample_db = -math.inf if shared_nan else alone.sqnr_db
        if sample_db < self._worst_db:
            self._worst_db, self._worst_sample = sample_db, self._samples
        self._samples += 1
        self._noise.add(reference, actual)
        expected, got, _ = _finite(*masks.drop(_flat(reference), _flat(actual)))
        self._add_errors(expected, got)
        self._add_tolerance(_flat(reference), _flat(actual))
        self._add_custom(reference, actual, given_label)
        if self._is_scores and reference.size:
            rows = -1, reference.shape[-1]
            own_label = label if reference.ndim <= 2 else None  # a sequence's labels may be shifted
            names = self._classify(reference.reshape(rows), actual.reshape(rows), own_label)
            # The tokens of one sequence are not independent, so a sequence counts as one item.
            self.items.update(dict.fromkeys(names, len(reference) if reference.ndim > 1 else 1))

    def _add_custom(
        self, reference: np.ndarray, actual: np.ndarray, label: np.ndarray | None
    ) -> None:
        for name, metric in self._custom.items():
            copies = reference.copy(), actual.copy()  # a metric may write to its arguments
            if not takes_label(metric):
                value = metric(*copies)
            elif label is not None:
                value = metric(*copies, label)
            else:
                continue
            self._custom_sums[name] += float(value)
            self._custom_counts[name] += 1

    def _add_errors(self, expected: np.ndarray, got: np.ndarray) -> None:
        error = expected - got
        size, magnitude = np.abs(error), np.abs(expected)
        relative = size / np.maximum(np.maximum(magnitude, np.abs(got)), 1e-8)
        percentage = np.divide(100 * error, expected, out=np.zeros_like(error), where=expected != 0)
        sums = {"abs": size, "relative": relative, "product": expected * got, "actual": got * got}
        for name, values in sums.items():
            self._sums[name] += float(values.sum())

        peaks = {"error": error, "percentage": percentage, "relative": relative}
        for name, values in peaks.items():
            self._update_peak(name, values)
        if not self._scale and magnitude.any():
            self._scale = math.sqrt(energy(expected) / expected.size)

    def _add_tolerance(self, expected: np.ndarray, got: np.ndarray) -> None:
        """Track the worst error relative to |reference| plus the output's typical size.

        That one element sets both atol and rtol. Masked values count here, because a test compares
        them too.
        """
        expected, got, wrong = _finite(expected, got)
        size = np.abs(expected - got)
        self._update_peak("abs", np.array(math.inf) if wrong else size)
        if self._scale:
            self._update_peak("tolerance", size / (np.abs(expected) + self._scale))
        else:
            self._update_peak("unscaled", size)

    def _update_peak(self, name: str, values: np.ndarray) -> None:
        self._largest[name] = float(values.max(initial=self._largest[name]))

    def _classify(
        self, reference: np.ndarray, actual: np.ndarray, label: np.ndarray | None
    ) -> list[str]:
        """Count the hits of each top-k figure, and return the names of those figures."""
        has_top_class = ~np.isnan(actual).any(1)  # argmax would pick the first NaN
        hits = {"top1_agreement": has_top_class & (reference.argmax(1) == actual.argmax(1))}
        if label is not None and label.dtype.kind in "iu" and label.size == len(reference):
            for prefix, scores in (("", actual), ("float_", reference)):
                best = np.argsort(-scores, axis=1, kind="stable")[:, :_TOP_K]
                right = best == label.reshape(-1, 1)
                hits[f"{prefix}top1_accuracy"] = right[:, 0]
                hits[f"{prefix}top5_accuracy"] = right.any(1)
        for name, hit in hits.items():
            self._correct[name] += int(hit.sum())
            self._classified[name] += hit.size
        return list(hits)

    def result(self) -> dict[str, float]:
        noise, sums, largest = self._noise, self._sums, self._largest
        count = noise.count or math.nan
        norms = math.sqrt(noise.signal) * math.sqrt(sums["actual"])
        rtol = TOLERANCE_MARGIN * max(largest["tolerance"], 0)
        errors = {
            "cosine": sums["product"] / norms if norms else math.nan,
            "mse": noise.noise / count,
            "mean_abs_error": sums["abs"] / count,
            "max_error": largest["error"],
            "max_percentage_error": largest["percentage"],
            "mean_rel_error": sums["relative"] / count,
            "max_rel_error": largest["relative"],
            "atol": max(rtol * self._scale, TOLERANCE_MARGIN * largest["unscaled"]),
            "rtol": rtol,
        }
        if noise.non_finite or self._shared_nan or not noise.count:
            # A mean over the finite values alone would look healthy.
            errors = dict.fromkeys(errors, math.nan)
        elif largest["abs"] == math.inf:  # a mask that became infinite
            errors |= {"atol": math.nan, "rtol": math.nan}
        return {
            "sqnr_db": -math.inf if self._shared_nan else noise.sqnr_db,
            "max_abs_error": math.nan if self._shared_nan else max(largest["abs"], 0.0),
            **errors,
            "non_finite": noise.non_finite,
            "shared_nan": self._shared_nan,
            "reference_rms": math.sqrt(noise.signal / count),
            "samples": self._samples,
            "worst_sample": self._worst_sample,
            "worst_sqnr_db": self._worst_db,
            **{
                name: self._correct[name] / asked
                for name, asked in self._classified.items()
                if asked
            },
            **{
                name: self._custom_sums[name] / count for name, count in self._custom_counts.items()
            },
        }
