"""Pairs the operators that the PyTorch profiler saw with the calls of the exported graph."""

import difflib
from collections import defaultdict
from collections.abc import Mapping, Sequence

from etprof.analysis import operators
from etprof.records.graph import Call

# The profiler and the export name a few operators differently.
_SPELLINGS = {
    "convolution": "conv", "conv1d": "conv", "conv2d": "conv", "conv3d": "conv", "iand": "and", "ior": "or",
    "bitwise_and": "and", "bitwise_or": "or", "lift_fresh_copy": "lift_fresh", "clip": "clamp",
    "true_divide": "div", "concat": "cat",
}  # fmt: skip


def match(
    seen: Sequence[tuple[str, str]], calls: Sequence[Call], aliases: Mapping[str, str]
) -> list[str]:
    """The call id of each (module, operator) in `seen`, or "".

    Both sides list a module's operators in the order of its `forward`, but each has some that the other lacks.
    `aliases` gives one name to a module that has several, since a hook cannot tell which was used.
    """
    expected: dict[str, list[Call]] = defaultdict(list)
    for call in calls:
        expected[aliases.get(call.module, call.module)].append(call)
    observed: dict[str, list[int]] = defaultdict(list)
    for index, (module, _) in enumerate(seen):
        observed[module].append(index)

    ids = [""] * len(seen)
    for module, indices in observed.items():
        ours = [_spelled(operators.short_name(seen[index][1])) for index in indices]
        theirs = [_spelled(call.op) for call in expected[module]]
        for left, right in _pairs(ours, theirs):
            ids[indices[left]] = expected[module][right].id
    return ids


def _spelled(op: str) -> str:
    return _SPELLINGS.get(op, op)


def _pairs(left: list[str], right: list[str]) -> list[tuple[int, int]]:
    """An operator that both sides call equally often pairs off in order. The others pair by their context."""
    places: dict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate((left, right)):
        for index, name in enumerate(names):
            places[name][side].append(index)
    pairs = [
        pair
        for ours, theirs in places.values()
        if len(ours) == len(theirs)
        for pair in zip(ours, theirs)
    ]
    uneven = {
        name
        for name, (ours, theirs) in places.items()
        if ours and theirs and len(ours) != len(theirs)
    }
    if uneven:
        # A pairing that differs when read from the end is a guess, so only what both directions give is kept.
        backward = {
            (len(left) - 1 - a, len(right) - 1 - b) for a, b in _common(left[::-1], right[::-1])
        }
        pairs += [(a, b) for a, b in _common(left, right) & backward if left[a] in uneven]
    return pairs


def _common(left: list[str], right: list[str]) -> set[tuple[int, int]]:
    blocks = difflib.SequenceMatcher(None, left, right, autojunk=False).get_matching_blocks()
    return {(a + step, b + step) for a, b, size in blocks for step in range(size)}
