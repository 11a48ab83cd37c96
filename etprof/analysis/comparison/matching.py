"""Which call of one version of a model is which call of another.

An id holds numbers that an edit shifts: insert a layer in an `nn.Sequential`, and every later one
is renumbered. So calls are paired by what they compute, in order, as a diff pairs lines. Their ids
only decide between pairings that are otherwise equally good.
"""

import re
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from etprof.records.graph import Call

Calls = Sequence[Call]

_NUMBER = re.compile(r"(?<![^.#])\d+(?![^.:])")  # a place in a container, or the count after "#"


def pairs(old: Calls, new: Calls) -> dict[str, str]:
    """For each call of `old` that is also in `new`, its id there."""
    old_ids, new_ids = {call.id for call in old}, {call.id for call in new}
    found = {} if old_ids == new_ids else _align(old, new, _scores(old, new))
    # What kept its id and has no better partner is itself, even if it moved in the graph.
    unpaired = (old_ids - found.keys()) & (new_ids - set(found.values()))
    return found | {call: call for call in unpaired}


def is_ambiguous(old: Calls, new: Calls) -> bool:
    """Whether a layer was added or removed among others like it, so that any could be the one."""
    if {call.id for call in old} == {call.id for call in new}:
        return False
    scores = _scores(old, new, by_id=False)
    from_end = _align(old, new, scores)
    from_start = _align(old[::-1], new[::-1], scores[::-1, ::-1])
    weighted = [call.id for call in old if call.weight_bytes]
    one, other = ([each.get(call) for call in weighted] for each in (from_end, from_start))
    return one != other


def _scores(old: Calls, new: Calls, by_id: bool = True) -> np.ndarray:
    """How alike each old call is to each new one; 0 where the two cannot be one."""

    def equal(values: Iterable[Hashable]) -> np.ndarray:
        """`values` has one for each old call and then each new one. None equals nothing."""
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
    scores = np.sum(traits, axis=0, dtype=np.int32) * len(calls)  # a trait outweighs all the ids
    if by_id:
        scores += equal(call.id for call in calls)
    return np.where(equal(_NUMBER.sub("*", call.id) for call in calls), scores, 0)


def _align(old: Calls, new: Calls, scores: np.ndarray) -> dict[str, str]:
    """The pairs with the highest total score that keep the order of both."""
    best = np.zeros((len(old) + 1, len(new) + 1), int)  # of the first so many calls of each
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
    """For each version, what each of its calls is called in the last version that has calls.

    A call that is gone there keeps its id, with a mark if another call has taken that.
    """
    latest = next((calls for calls in reversed(versions) if calls), ())
    taken = {call.id for call in latest}
    found = []
    for calls in versions:
        own = {call.id: f"{call.id} (earlier)" if call.id in taken else call.id for call in calls}
        found.append(own | pairs(calls, latest))
    return found
