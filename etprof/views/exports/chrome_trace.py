"""A typical run in the Trace Event format, which Perfetto opens."""

import json
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from etprof.analysis.tables import Tables
from etprof.views import sources
from etprof.views.charts import timing
from etprof.views.wording import pathless

SIGNATURE = r'\A\{"otherData": \{"generator": "etprof"'

_NANOSECONDS = {"ms": 1_000_000, "cycles": 1000}


def render(tables: Tables) -> str:
    source = pathless(sources.per_layer_source(tables))
    about = {
        "generator": "etprof",
        "model": pathless(tables.title),
        "source": source,
        "placement": timing.placement(tables),
    }
    # Perfetto hides `otherData` on an info page, so the track's name repeats the caveats.
    kernels = "kernels"
    for name in sources.without_starts(tables):
        kernels += f"; {name} start times laid end to end"
    if tables.unit == "cycles":
        kernels += "; 1 µs stands for 1 cycle"
    tracks = {  # keyed by (process name, thread name)
        (sources.runtime_label(tables), kernels): (timing.runtime_spans(tables), tables.unit),
    }
    if sources.side_by_side(tables):
        tracks[sources.torch_label(tables), "operators"] = timing.torch_spans(tables), "ms"
    events = []
    for number, (names, (spans, unit)) in enumerate(tracks.items(), 1):
        if spans:
            own = [*_headings(*names), *_slices(spans, unit, source)]
            events += [{"pid": number, "tid": number} | event for event in own]
    if not events:
        about["empty"] = f"The trace is empty. {timing.why_untimed(tables)}"
        warnings.warn(about["empty"], stacklevel=3)
    return json.dumps({"otherData": about, "displayTimeUnit": "ms", "traceEvents": events})


def _headings(process: str, thread: str) -> list[dict[str, Any]]:
    names = {"process_name": process, "thread_name": thread}
    return [{"ph": "M", "name": key, "args": {"name": name}} for key, name in names.items()]


def _slices(spans: Sequence[timing.Span], unit: str, source: str) -> Iterator[dict[str, Any]]:
    for span in spans:
        # Perfetto counts whole nanoseconds, and drops a slice that rounding makes overlap another.
        start = round(_NANOSECONDS[unit] * span.start)
        end = round(_NANOSECONDS[unit] * (span.start + span.length))
        has_layer = span.layer and not span.layer.startswith("(unmatched)")
        yield {
            "ph": "X",
            "ts": start / 1000,
            "dur": (end - start) / 1000,
            "name": span.layer if has_layer else span.name,
            "cat": span.part,
            "args": {"name": span.name, "layer": span.layer, "source": source},
        }
