"""Detects attention masks in a tensor, so that error metrics can leave them out.

Attention hides a score by adding a huge negative number to it. Counted as signal, that number would
make any error in the other scores look like nothing.
"""

import numpy as np

_MASK_THRESHOLD = -5e3  # the mildest mask in common use is -1e4, and a score is added to it
_CERTAIN_MASK = -1e8  # a single value this low is a mask; a milder one could be real data
_GAP_FACTOR = 20  # a mask is at least this many times as large as any other value
_FLOAT16_LOWEST = -6e4
_SOFTMAX_THRESHOLD = -60  # softmax gives a lower score no weight; Swin's mask is only -100


def find(values: np.ndarray, before_softmax: bool = False) -> np.ndarray | None:
    """Return a boolean array of the masked positions, or None if there are none.

    Masked values lie far below all the others. They are all about equal, or multiples of one value
    where several masks were added together.
    """
    masked = values <= (_SOFTMAX_THRESHOLD if before_softmax else _MASK_THRESHOLD)
    if not masked.any() or masked.all():
        return None
    if before_softmax:
        return masked
    depths = values[masked & np.isfinite(values)]
    if not depths.size:
        return masked
    top = depths.max()
    others = np.abs(values[~masked & np.isfinite(values)])
    if top > -_GAP_FACTOR * others.max(initial=0) or (depths.size == 1 and top > _CERTAIN_MASK):
        return None
    multiples = depths / top
    return masked if np.allclose(multiples, multiples.round(), rtol=0.05) else None


def drop(
    expected: np.ndarray, got: np.ndarray, before_softmax: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Remove the positions that both arrays mask. A mask missing from `got` counts as an error."""
    masked = find(expected, before_softmax)
    if masked is None:
        return expected, got
    kept = ~(masked & (got <= np.maximum(expected / 2, _FLOAT16_LOWEST)))
    return expected[kept], got[kept]
