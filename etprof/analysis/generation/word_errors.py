"""The word error rate of the runtime's texts against the float model's."""

import math
from collections.abc import Sequence


def word_error_rate(expected: Sequence[str], actual: Sequence[str]) -> float:
    """The words that were changed, dropped or added, as a share of all the expected words.

    Words are split at white space, so case and punctuation count. The rate can be above 1.
    """
    pairs = [(ours.split(), theirs.split()) for ours, theirs in zip(expected, actual, strict=True)]
    if not pairs:
        return math.nan
    errors = sum(_edit_distance(*pair) for pair in pairs)
    return errors / max(sum(len(words) for words, _ in pairs), 1)


def _edit_distance(expected: Sequence[str], actual: Sequence[str]) -> int:
    previous = list(range(len(actual) + 1))
    for row, word in enumerate(expected, 1):
        current = [row]
        for column, other in enumerate(actual):
            changed = previous[column] + (word != other)
            current.append(min(changed, previous[column + 1] + 1, current[column] + 1))
        previous = current
    return previous[-1]
