"""Works out from timestamps which delegate events are nested, so that no time is counted twice."""

from collections.abc import Container, Sequence

from etprof.delegates.partition import middle
from etprof.records.measurement import Event


def starts_within(outer: Event, event: Event) -> bool:
    """Return whether `event` starts during `outer`. An unknown start time counts as inside.

    An event that starts outside its delegate call was timed on the delegate's own clock.
    """
    longest = max((each for each in outer.durations if each >= 0), default=0)
    return not (event.start < outer.start or event.start > outer.start + longest)


def innermost(events: Sequence[Event], mapped: Container[str] = ()) -> list[Event]:
    """Return the events that contain no other event, in their original order.

    An event whose name is in `mapped` stands for a layer, so it is kept in place of any unmapped
    ones inside it.
    """
    lengths = [middle(event) for event in events]
    # Of two equal spans, the outer one ends last, and so is logged last.
    order = sorted(range(len(events)), key=lambda at: (events[at].start, -lengths[at], -at))
    dropped = set()
    around: list[int] = []
    for at in order:
        # Starts and lengths are separate medians, so neighbours may seem to overlap a little.
        midpoint = events[at].start + lengths[at] / 2
        while around and not midpoint < events[around[-1]].start + lengths[around[-1]]:
            around.pop()
        if around and events[around[-1]].name in mapped and events[at].name not in mapped:
            dropped.add(at)
        elif lengths[at] > 0:
            dropped.update(around[-1:])
            around.append(at)
    return [event for at, event in enumerate(events) if at not in dropped]
