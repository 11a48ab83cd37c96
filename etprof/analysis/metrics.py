"""Error between reference and actual tensors, accumulated sample by sample in constant memory."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

Metric = Callable[[np.ndarray, np.ndarray], float]

TOLERANCE_MARGIN = 1.25
_TOP = 5


def decibels(signal: float, noise: float) -> float:
    """Infinite where there is no noise: an exact match."""
    if noise == 0:
        return math.inf
    return (
        10 * (math.log10(signal) - math.log10(noise))
        if signal > 0 and math.isfinite(noise)
        else -math.inf
    )


def comparable(reference: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Both as flat doubles without their NaNs and infinities, and the number of places where those disagree."""
    expected, got = (
        np.asarray(reference, np.float64).ravel(),
        np.asarray(actual, np.float64).ravel(),
    )
    finite = np.isfinite(expected) & np.isfinite(got)
    if finite.all():
        return expected, got, 0
    agree = (expected == got) | (np.isnan(expected) & np.isnan(got))
    return expected[finite], got[finite], int((~finite & ~agree).sum())


def energy(values: np.ndarray) -> float:
    return float(
        np.einsum("i,i", values, values)
    )  # not `dot`, whose BLAS threads would spin beside a timing


@dataclass
class Noise:
    """The sums behind an SQNR. A NaN or an infinity that only one side has makes it minus infinity."""

    signal: float = 0.0
    noise: float = 0.0
    largest: float = 0.0
    count: int = 0
    non_finite: int = 0

    def add(self, reference: np.ndarray, actual: np.ndarray) -> None:
        expected, got, wrong = comparable(reference, actual)
        error = expected - got
        self.signal += energy(expected)
        self.noise += energy(error)
        self.largest = max(
            self.largest, math.inf if wrong else 0.0, error.max(initial=0), -error.min(initial=0)
        )
        self.count += error.size
        self.non_finite += wrong

    @property
    def sqnr_db(self) -> float:
        if self.non_finite:
            return -math.inf
        return decibels(self.signal, self.noise) if self.count else math.nan


class OutputMetrics:
    """Every metric of one model output. With d = reference - actual, docs/reference.md defines each."""

    def __init__(self, custom: Mapping[str, Metric]) -> None:
        self._custom, self._noise, self._samples = custom, Noise(), 0
        self._sums: dict[str, float] = dict.fromkeys(("abs", "relative", "product", "actual"), 0.0)
        self._custom_sums = dict.fromkeys(custom, 0.0)
        self._largest: dict[str, float] = {}
        self._hits: dict[str, tuple[int, int]] = {}
        self._worst = (math.inf, 0)

    def add(
        self, reference: np.ndarray, actual: np.ndarray, label: np.ndarray | None = None
    ) -> None:
        alone = Noise()
        alone.add(reference, actual)
        self._noise.add(reference, actual)
        self._worst = min(self._worst, (alone.sqnr_db, self._samples))
        self._samples += 1

        expected, got, _ = comparable(reference, actual)
        error = expected - got
        size, magnitude = np.abs(error), np.abs(expected)
        relative = size / np.maximum(np.maximum(magnitude, np.abs(got)), 1e-8)
        percentage = np.divide(100 * error, expected, out=np.zeros_like(error), where=expected != 0)
        sums = {
            "abs": size.sum(),
            "relative": relative.sum(),
            "product": (expected * got).sum(),
            "actual": energy(got),
        }
        for name, value in sums.items():
            self._sums[name] += float(value)
        # Both tolerances are set by one worst element, against |reference| plus the first sample's typical size.
        if "scale" not in self._largest and magnitude.any():
            self._largest["scale"] = math.sqrt(energy(expected) / expected.size)
        peaks = {
            "error": error,
            "percentage": percentage,
            "relative": relative,
            "magnitude": magnitude,
        }
        peaks["tolerance"] = (
            size / (magnitude + self._largest["scale"]) if "scale" in self._largest else 0 * size
        )
        peaks["unscaled"] = 0 * size if "scale" in self._largest else size
        for name, values in peaks.items():
            self._largest[name] = max(
                self._largest.get(name, -math.inf), float(values.max(initial=-math.inf))
            )
        for name, metric in self._custom.items():
            self._custom_sums[name] += float(metric(reference, actual))
        if reference.ndim == 2 and reference.shape[1] > 1 and reference.dtype.kind == "f":
            self._classify(reference, actual, label)

    def _classify(
        self, reference: np.ndarray, actual: np.ndarray, label: np.ndarray | None
    ) -> None:
        hits = {"top1_agreement": reference.argmax(1) == actual.argmax(1)}
        if label is not None and label.dtype.kind in "iu" and label.size == len(reference):
            for prefix, scores in (("", actual), ("float_", reference)):
                ranked = np.argsort(-scores, axis=1, kind="stable")[:, :_TOP] == label.reshape(
                    -1, 1
                )
                hits |= {
                    f"{prefix}top1_accuracy": ranked[:, 0],
                    f"{prefix}top5_accuracy": ranked.any(1),
                }
        for name, hit in hits.items():
            right, total = self._hits.get(name, (0, 0))
            self._hits[name] = right + int(hit.sum()), total + hit.size

    def result(self) -> dict[str, float]:
        noise, sums, largest = self._noise, self._sums, self._largest
        count, norms = noise.count or math.nan, math.sqrt(noise.signal) * math.sqrt(sums["actual"])
        rtol = TOLERANCE_MARGIN * max(largest["tolerance"], 0)
        errors = {
            "cosine": sums["product"] / norms if norms else math.nan,
            "mse": noise.noise / count,
            "mean_abs_error": sums["abs"] / count,
            "max_error": largest["error"],
            "max_percentage_error": largest["percentage"],
            "mean_rel_error": sums["relative"] / count,
            "max_rel_error": largest["relative"],
            "atol": max(rtol * largest.get("scale", 0), TOLERANCE_MARGIN * largest["unscaled"]),
            "rtol": rtol,
        }
        if (
            noise.non_finite or not noise.count
        ):  # a mean over the finite values alone would look healthy
            errors = dict.fromkeys(errors, math.nan)
        return (
            {"sqnr_db": noise.sqnr_db, "max_abs_error": float(noise.largest)}
            | errors
            | {"non_finite": noise.non_finite, "reference_rms": math.sqrt(noise.signal / count)}
            | {
                "samples": self._samples,
                "worst_sample": self._worst[1],
                "worst_sqnr_db": self._worst[0],
            }
            | {name: right / total for name, (right, total) in self._hits.items() if total}
            | {name: total / self._samples for name, total in self._custom_sums.items()}
        )
