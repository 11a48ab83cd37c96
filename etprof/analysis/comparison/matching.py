"""Matches the calls of two versions of a model.

Ids contain numbers that an edit can shift: insert a layer in an `nn.Sequential`, and every later
one is renumbered. So calls are paired by what they compute, in order, as a diff pairs lines. Ids
only break ties.
"""

import re
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from etprof.records.graph import Call

Calls = Sequence[Call]

_NUMBER = re.compile(r"(?<![^.#])\d+(?![^.:])")  # an index in a container, or the count after "#"


def pairs(old: Calls, new: Calls) -> dict[str, str]:
    """Map the id of each call in `old` to its id in `new`, if it is still there."""
    old_ids, new_ids = {call.id for call in old}, {call.id for call in new}
    found = {} if old_ids == new_ids else _align(old, new, _scores(old, new))
    # An unpaired call that kept its id matches itself, even if it moved in the graph.
    unpaired = (old_ids - found.keys()) & (new_ids - set(found.values()))
    return found | {call: call for call in unpaired}


def is_ambiguous(old: Calls, new: Calls) -> bool:
    """Whether a layer was added or removed among identical ones, so it is unclear which."""
    if {call.id for call in old} == {call.id for call in new}:
        return False
    scores = _scores(old, new, by_id=False)
    from_end = _align(old, new, scores)
    from_start = _align(old[::-1], new[::-1], scores[::-1, ::-1])
    weighted = [call.id for call in old if call.weight_bytes]
    one, other = ([each.get(call) for call in weighted] for each in (from_end, from_start))
    return one != other


def _scores(old: Calls, new: Calls, by_id: bool = True) -> np.ndarray:
    """Score how similar each old call is to each new one. A score of 0 rules out a match."""

    def equal(values: Iterable[Hashable]) -> np.ndarray:
        """Compare all old values with all new ones.

        `values` lists the old ones first. None never matches.
        """
        codes: dict[Hashable, int] = {None: 0}
        coded = np.array([codes.setdefault(value, len(codes)) for value in values])
        olds, news = coded[: len(old), None], coded[len(old) :]
        return (olds == news) & (news > 0)

    calls = [*old, *new]
    traits = [
        equal(call.shape for call in calls),
        equal(call.weight_bytes or None for call in calls),
        equal(call.weights_checksum for call in calls),
        equal(call.macs if call.macs > 0 else None for call in calls),
    ]
    scores = np.sum(traits, axis=0, dtype=np.int32) * len(calls)  # ids only break ties
    if by_id:
        scores += equal(call.id for call in calls)
    return np.where(equal(_NUMBER.sub("*", call.id) for call in calls), scores, 0)


def _align(old: Calls, new: Calls, scores: np.ndarray) -> dict[str, str]:
    """Return the pairs with the highest total score that keep the order of both lists."""
    # `best[i, j]` is the score for old[:i] and new[:j].
    best = np.zeros((len(old) + 1, len(new) + 1), int)
    for row, own in enumerate(scores):
        best[row + 1, 1:] = np.maximum.accumulate(np.maximum(best[row, 1:], best[row, :-1] + own))
    found = {}
    row, column = len(old), len(new)
    while row and column:
        score = scores[row - 1, column - 1]
        if score and best[row, column] == best[row - 1, column - 1] + score:
            row, column = row - 1, column - 1
            found[old[row].id] = new[column].id
        elif best[row, column] == best[row - 1, column]:
            row -= 1
        else:
            column -= 1
    return found


def common_ids(versions: Sequence[Calls]) -> list[dict[str, str]]:
    """For each version, map its call ids to the ids in the last version that has calls.

    A call that no longer exists keeps its id, marked "(earlier)" if another call now uses that id.
    """
    latest = next((calls for calls in reversed(versions) if calls), ())
    taken = {call.id for call in latest}
    found = []
    for calls in versions:
        own = {call.id: f"{call.id} (earlier)" if call.id in taken else call.id for call in calls}
        found.append(own | pairs(calls, latest))
    return found
