"""Which runs of a dump make up a profile.

A dump holds every run that the process made, of any method, and names none of them. Runs are told
apart by their events. Those with the same events can only be told apart by the user.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from etprof.analysis.attribution import file_matching
from etprof.errors import EtprofError
from etprof.formats.etdump import Dump
from etprof.records.graph import Links
from etprof.records.measurement import Trace
from etprof.records.program import Method

RunChoice = int | slice | Iterable[int] | None
Check = Callable[[Trace], None]  # raises unless the runs can be of the method that it checks for

_STAGE = "Choosing the runs"
_GAP = 3  # runs that differ by this factor, with none between, may well be different work
_LISTED = 4


def checks_for(methods: Iterable[Method]) -> dict[str, Check]:
    return {m.name: partial(file_matching.check_dump, method=m, links=Links()) for m in methods}


def methods_in(dump: Dump, choice: RunChoice, checks: Mapping[str, Check]) -> list[str]:
    """The methods that some run fits."""
    samples = [dump.trace(kind[:1]) for kind in dump.kinds(_numbers(dump, choice))]
    return [name for name in checks if any(_fits(checks[name], each) for each in samples)]


def select(dump: Dump, choice: RunChoice, check: Check, others: Mapping[str, Check]) -> Trace:
    """The runs among `choice` that pass `check` and are alike, with notes on the rest.

    `others` check for the program's other methods. Of several kinds of run that may be the wanted
    method's, the one with the most time is taken.
    """
    kinds = dump.kinds(_numbers(dump, choice))
    samples = {kind: dump.trace(kind[:1]) for kind in kinds}
    fitting = [kind for kind in kinds if _fits(check, samples[kind])]
    if not fitting:
        # Say why not. A getter, or a runtime that traces no operators, has nothing to refuse.
        check(max(samples.values(), key=lambda sample: len(sample.events)))
        fitting = [kind for kind in kinds if not samples[kind].events]

    rivals = {k: [name for name in others if _fits(others[name], samples[k])] for k in kinds}
    candidates = [kind for kind in fitting if not rivals[kind]] or fitting
    runs = max(candidates, key=lambda kind: dump.totals[list(kind)].sum())
    groups = _split_by_time(dump, runs)

    # A process that loaded one method ran no other.
    if rivals[runs] and choice is None and len(dump.loads) != 1:
        unclear = candidates if len(candidates) > 1 else groups
        if unclear:
            listed = "; ".join(_describe(dump, each) for each in unclear[:_LISTED])
            cause = (
                f"the method has the same events as {rivals[runs][0]!r}, and the dump does not say "
                f"which of them made {listed}"
            )
            raise EtprofError(_STAGE, cause, "dump_runs=, the numbers of this method's runs")

    trace = dump.trace(runs)
    check(trace)
    notes = list(trace.notes)
    if len(runs) < len(dump.totals):
        notes.append(_left_out(dump, runs, rivals))
    # etprof's own runs are all the same work, and runs that took different branches are not alike.
    if groups and not dump.stamp and not _has_branched(trace):
        notes.append(
            f"{' and '.join(_describe(dump, each) for each in groups).capitalize()} have the same "
            "events, so the medians are over both. If that is no noise or cold start but different "
            "work, such as prefill and decode, pick with dump_runs=."
        )
    return replace(trace, notes=tuple(notes))


def _has_branched(trace: Trace) -> bool:
    return any(np.isnan(event.durations).any() for event in trace.events)


def _fits(check: Check, sample: Trace) -> bool:
    try:
        check(sample)
    except EtprofError:
        return False
    return bool(sample.events)


def _numbers(dump: Dump, choice: RunChoice) -> Sequence[int]:
    """The runs that the user picked, as an index or a slice picks from a list."""
    everything = range(len(dump.totals))
    if choice is None:
        return everything
    try:
        if isinstance(choice, slice):
            picked = set(everything[choice])
        else:
            numbers = choice if isinstance(choice, Iterable) else [choice]
            picked = {everything[operator.index(number)] for number in numbers}
    except (IndexError, TypeError, ValueError):
        picked = set()
    if not picked:
        cause = f"the dump has {_name(everything)}, and {choice!r} does not pick among those"
        raise EtprofError(_STAGE, cause, "dump_runs= a run's number, several, or a slice")
    return sorted(picked)


def _split_by_time(dump: Dump, runs: Sequence[int]) -> list[tuple[int, ...]]:
    """The quick runs and the slow ones, if a wide gap parts them; else nothing."""
    times = sorted(time for time in dump.totals[list(runs)] if time > 0)
    gaps = [(slow / quick, slow) for quick, slow in itertools.pairwise(times)]
    ratio, least_slow = max(gaps, default=(1, 0))
    if ratio < _GAP:
        return []
    slow = tuple(run for run in runs if dump.totals[run] >= least_slow)
    return sorted([slow, tuple(sorted(set(runs) - set(slow)))])


def _left_out(dump: Dump, runs: Sequence[int], rivals: Mapping[tuple[int, ...], list[str]]) -> str:
    parts = []
    for kind in dump.kinds(sorted(set(range(len(dump.totals))) - set(runs))):
        part = _describe(dump, kind)
        if not dump.trace(kind[:1]).events:
            part += ", with no operator"
        elif methods := rivals.get(kind):
            part += f", of {' or '.join(map(repr, methods))}"
        parts.append(part)
    if len(parts) > _LISTED:
        parts[_LISTED:] = ["and others"]
    return (
        f"Times are from {_name(runs)} of the dump's {len(dump.totals)}. "
        f"Left out: {'; '.join(parts)}. Pick others with method= or dump_runs=."
    )


def _describe(dump: Dump, runs: Sequence[int]) -> str:
    median = np.median(dump.totals[list(runs)])
    time = f"{median:,.0f}" if median >= 100 else f"{median:.3g}"
    return f"{_name(runs)} ({time} {dump.unit})"


def _name(runs: Sequence[int]) -> str:
    """As in "runs 0, 4 to 9"."""
    spans = []
    for _, pairs in itertools.groupby(enumerate(runs), lambda pair: pair[1] - pair[0]):
        first, *rest = (run for _, run in pairs)
        spans.append(f"{first} to {rest[-1]}" if rest else str(first))
    if len(spans) > _LISTED:
        spans[_LISTED - 1 : -1] = ["..."]
    return f"{'run' if len(runs) == 1 else 'runs'} {', '.join(spans)}"
