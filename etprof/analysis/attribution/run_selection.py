"""Selects the runs of an ETDump that make up a profile.

A dump contains every run that the process made, of any method, and does not name their methods.
Runs are told apart by their events. If runs of two methods have the same events, the user has to
choose.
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
Check = Callable[[Trace], None]  # raises if the runs cannot belong to the method it checks for

_STAGE = "Choosing the runs"
_GAP_FACTOR = 3  # two groups of runs whose times differ by this factor may be different work
_MAX_LISTED = 4


def checks_for(methods: Iterable[Method]) -> dict[str, Check]:
    return {m.name: partial(file_matching.check_dump, method=m, links=Links()) for m in methods}


def methods_in(dump: Dump, choice: RunChoice, checks: Mapping[str, Check]) -> list[str]:
    """Return the methods that match at least one of the chosen runs."""
    samples = [dump.trace(kind[:1]) for kind in dump.kinds(_chosen_runs(dump, choice))]
    return [name for name in checks if any(_fits(checks[name], each) for each in samples)]


def select(dump: Dump, choice: RunChoice, check: Check, others: Mapping[str, Check]) -> Trace:
    """Return a trace of the chosen runs that pass `check`, with notes on those left out.

    `others` has the checks for the program's other methods. If several kinds of run could belong to
    the wanted method, the kind with the most total time is used.
    """
    kinds = dump.kinds(_chosen_runs(dump, choice))
    samples = {kind: dump.trace(kind[:1]) for kind in kinds}
    fitting = [kind for kind in kinds if _fits(check, samples[kind])]
    if not fitting:
        # Let the check raise the reason. It passes only for runs with no events, which come from a
        # getter method or a runtime that does not trace operators.
        check(max(samples.values(), key=lambda sample: len(sample.events)))
        fitting = [kind for kind in kinds if not samples[kind].events]

    other_methods = {k: [name for name in others if _fits(others[name], samples[k])] for k in kinds}
    candidates = [kind for kind in fitting if not other_methods[kind]] or fitting
    runs = max(candidates, key=lambda kind: dump.totals[list(kind)].sum())
    groups = _split_by_time(dump, runs)

    # If the process loaded only one method, every run belongs to it.
    if other_methods[runs] and choice is None and len(dump.loads) != 1:
        unclear = candidates if len(candidates) > 1 else groups
        if unclear:
            listed = "; ".join(_describe(dump, each) for each in unclear[:_MAX_LISTED])
            cause = (
                f"the method has the same events as {other_methods[runs][0]!r}, and the dump "
                f"does not say which of them made {listed}"
            )
            raise EtprofError(_STAGE, cause, "dump_runs=, the numbers of this method's runs")

    trace = dump.trace(runs)
    check(trace)
    notes = list(trace.notes)
    if len(runs) < len(dump.totals):
        notes.append(_left_out(dump, runs, other_methods))
    # No note is needed for etprof's own runs, which all do the same work, or for runs that took
    # different branches.
    if groups and not dump.stamp and not _has_branched(trace):
        notes.append(
            f"{' and '.join(_describe(dump, each) for each in groups).capitalize()} have the same "
            "events, so the medians are over both. If they are different work, such as prefill "
            "and decode, rather than noise or a cold start, choose the runs with dump_runs=."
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


def _chosen_runs(dump: Dump, choice: RunChoice) -> Sequence[int]:
    """Return the run numbers that the user chose, following Python's rules for list indices."""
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
        cause = f"the dump has {_format_runs(everything)}, and {choice!r} selects none of them"
        raise EtprofError(_STAGE, cause, "set dump_runs= to a run's number, a list, or a slice")
    return sorted(picked)


def _split_by_time(dump: Dump, runs: Sequence[int]) -> list[tuple[int, ...]]:
    """Split the runs into a fast and a slow group. Return [] if there is no wide gap."""
    times = sorted(time for time in dump.totals[list(runs)] if time > 0)
    gaps = [(slow / quick, slow) for quick, slow in itertools.pairwise(times)]
    ratio, least_slow = max(gaps, default=(1, 0))
    if ratio < _GAP_FACTOR:
        return []
    slow = tuple(run for run in runs if dump.totals[run] >= least_slow)
    return sorted([slow, tuple(sorted(set(runs) - set(slow)))])


def _left_out(
    dump: Dump, runs: Sequence[int], other_methods: Mapping[tuple[int, ...], list[str]]
) -> str:
    parts = []
    for kind in dump.kinds(sorted(set(range(len(dump.totals))) - set(runs))):
        part = _describe(dump, kind)
        if not dump.trace(kind[:1]).events:
            part += ", with no operator"
        elif methods := other_methods.get(kind):
            part += f", of {' or '.join(map(repr, methods))}"
        parts.append(part)
    if len(parts) > _MAX_LISTED:
        parts[_MAX_LISTED:] = ["and others"]
    return (
        f"Times are from {_format_runs(runs)} of the dump's {len(dump.totals)}. "
        f"Left out: {'; '.join(parts)}. Pick others with method= or dump_runs=."
    )


def _describe(dump: Dump, runs: Sequence[int]) -> str:
    median = np.median(dump.totals[list(runs)])
    time = f"{median:,.0f}" if median >= 100 else f"{median:.3g}"
    return f"{_format_runs(runs)} ({time} {dump.unit})"


def _format_runs(runs: Sequence[int]) -> str:
    """Format run numbers as ranges, as in "runs 0, 4 to 9"."""
    spans = []
    for _, pairs in itertools.groupby(enumerate(runs), lambda pair: pair[1] - pair[0]):
        first, *rest = (run for _, run in pairs)
        spans.append(f"{first} to {rest[-1]}" if rest else str(first))
    if len(spans) > _MAX_LISTED:
        spans[_MAX_LISTED - 1 : -1] = ["..."]
    return f"{'run' if len(runs) == 1 else 'runs'} {', '.join(spans)}"
