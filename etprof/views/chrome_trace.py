"""A typical run in the Trace Event format, which Perfetto opens."""

import json
from typing import Any

from etprof.analysis.tables import Tables
from etprof.views import sources
from etprof.views.charts import timing
from etprof.views.wording import pathless

SIGNATURE = r'\A\{"otherData": \{"generator": "etprof"'


def render(tables: Tables) -> str:
    runtime, eager = timing.spans(tables)
    cycles = tables.unit == "cycles"
    about = {
        "generator": "etprof",
        "model": tables.title,
        "source": sources.per_layer_source(tables),
    }
    about = {
        key: pathless(text)
        for key, text in (about | {"placement": timing.placement(tables)}).items()
    }
    # Perfetto tucks `otherData` away, so the track's name carries the caveats too.
    caveats = ["XNNPACK start times laid end to end"] * (timing.END_TO_END in about["placement"])
    caveats += ["1 µs stands for 1 cycle"] * cycles
    tracks = [
        (
            sources.runtime_label(tables),
            "; ".join(["kernels", *caveats]),
            runtime,
            1 if cycles else 1000,
        ),
        (sources.torch_label(tables), "operators", eager, 1000),
    ]
    events: list[dict[str, Any]] = []
    for number, (process, thread, spans, microseconds) in enumerate(tracks, 1):
        track = {"pid": number, "tid": number}
        if spans:
            names = {"process_name": process, "thread_name": thread}
            events += [
                track | {"ph": "M", "name": key, "args": {"name": name}}
                for key, name in names.items()
            ]
        for span in spans:
            # Perfetto counts whole nanoseconds, and drops a slice that rounding makes overlap the one before.
            start, end = (
                round(1000 * microseconds * time) for time in (span.start, span.start + span.length)
            )
            name = (
                span.name if not span.layer or span.layer.startswith("(unmatched)") else span.layer
            )
            details = {"name": span.name, "layer": span.layer, "source": about["source"]}
            timed = {"ph": "X", "ts": start / 1000, "dur": (end - start) / 1000}
            events.append(track | timed | {"name": name, "cat": span.part, "args": details})
    return json.dumps({"otherData": about, "displayTimeUnit": "ms", "traceEvents": events})
