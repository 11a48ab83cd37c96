"""Tells a mask from the values around it.

Attention hides a score by adding a huge negative number to it. Counted as signal, that number would
make any error in the other scores look like nothing.
"""

import numpy as np

_SHALLOWEST = -5e3  # the mildest mask in common use is -1e4, and a score is added to it
_CERTAIN = -1e8  # one such value is a mask. A milder one could be a measurement
_GAP = 20  # times the largest of the other values
_FLOAT16_END = -6e4
_NO_WEIGHT = -60  # before a softmax. Swin's mask is only -100


def find(values: np.ndarray, before_softmax: bool = False) -> np.ndarray | None:
    """Where `values` are masked; None if nowhere.

    A mask lies far below all other values, at one depth, or at its multiples where masks were
    added up.
    """
    masked = values <= (_NO_WEIGHT if before_softmax else _SHALLOWEST)
    if not masked.any() or masked.all():
        return None
    if before_softmax:
        return masked
    depths = values[masked & np.isfinite(values)]
    if not depths.size:
        return masked
    top = depths.max()
    others = np.abs(values[~masked & np.isfinite(values)])
    if top > -_GAP * others.max(initial=0) or (depths.size == 1 and top > _CERTAIN):
        return None
    multiples = depths / top
    return masked if np.allclose(multiples, multiples.round(), rtol=0.05) else None


def drop(
    expected: np.ndarray, got: np.ndarray, before_softmax: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Both without the places that both mask. A mask that `got` has lost stays, as an error."""
    masked = find(expected, before_softmax)
    if masked is None:
        return expected, got
    kept = ~(masked & (got <= np.maximum(expected / 2, _FLOAT16_END)))
    return expected[kept], got[kept]
