"""How far the runtime's next-token distribution is from the float model's."""

import math

import numpy as np


def score(reference: np.ndarray, actual: np.ndarray, token: int) -> tuple[float, float, float]:
    """Return KL(reference ‖ actual), and `token`'s negative log-likelihood under each model.

    The order is KL, `actual`, `reference`, all in nats. NaN logits make the first two infinite.
    """
    with np.errstate(invalid="ignore"):
        expected, got = _log_softmax(reference), _log_softmax(actual)
        possible = expected > -math.inf
        kl = float((np.exp(expected) * (expected - got))[possible].sum())
    if np.isnan(got).any():
        return math.inf, math.inf, -float(expected[token])
    return max(kl, 0.0), -float(got[token]), -float(expected[token])


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - float(logits.max())
    return shifted - np.log(np.exp(shifted).sum())
